"""Sums a function of a large tensor without ever holding all its terms."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .eager import is_eager_on_cpu

# Terms in a block. Room for many more would be paged in afresh at every call.
_BLOCK = 2**20
_STRIPES = 16  # at least one for each thread


def sum_of(
    terms: Callable[..., Tensor], axes: list[int], keepdim: bool, x: Tensor, *others: Tensor
) -> Tensor:
    """`terms(x, *others).sum(axes, keepdim)`.

    `others` have the rank of `x`, and broadcast. `terms` takes the keyword `out`, as torch does.
    """
    is_by_column = 0 in axes and x.ndim - 1 not in axes
    if not is_eager_on_cpu(x) or x.numel() < _BLOCK // 4 or x.requires_grad:
        return terms(x, *others).sum(axes, keepdim)
    if x.numel() <= _BLOCK or forward_ad.unpack_dual(x).tangent is not None:
        whole = terms(x, *others)
        return (_striped(whole) if is_by_column else whole).sum(axes, keepdim)
    rows, sums = max(_BLOCK * len(x) // x.numel(), 1), []
    blocks = [tensor.expand(len(x), *tensor.shape[1:]).split(rows) for tensor in (x, *others)]
    room = torch.empty_like(blocks[0][0])
    for block in zip(*blocks, strict=True):
        part = terms(*block, out=room[: len(block[0])])
        sums.append((_striped(part) if is_by_column else part).sum(axes, keepdim=True))
    return torch.cat(sums).sum(axes, keepdim)


def _striped(x: Tensor) -> Tensor:
    """Fewer rows with the same sum, added up so that each thread reads the rows that it wrote."""
    rows = x.shape[0]
    if rows < 8 * _STRIPES:
        return x
    return x.reshape(math.gcd(rows, _STRIPES), -1, *x.shape[1:]).sum(1)
