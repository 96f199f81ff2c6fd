"""Sums a function of a large tensor block by block, to avoid a full-size temporary."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..shapes.eager import is_constant, is_eager_on_cpu

# Elements in a block. A much larger buffer would cause page faults at every call.
_BLOCK = 2**20
_STRIPES = 16  # at least one for each thread


def sum_of(
    terms: Callable[..., Tensor],
    axes: list[int],
    keepdim: bool,
    x: Tensor,
    *others: Tensor,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`terms(x, *others).sum(axes, keepdim, dtype=dtype)`.

    `others` have the rank of `x`, and broadcast. `terms` takes the keyword `out`, as torch does.
    """
    if not is_eager_on_cpu(x) or x.numel() < _BLOCK // 4 or not is_constant(x):
        return terms(x, *others).sum(axes, keepdim, dtype=dtype)
    if x.numel() <= _BLOCK:
        return _sum(terms(x, *others), axes, keepdim, dtype)
    rows = max(_BLOCK * len(x) // x.numel(), 1)
    blocks = [tensor.expand(len(x), *tensor.shape[1:]).split(rows) for tensor in (x, *others)]
    buffer = torch.empty_like(blocks[0][0])
    sums = [
        _sum(terms(*block, out=buffer[: len(block[0])]), axes, True, dtype)
        for block in zip(*blocks, strict=True)
    ]
    return torch.cat(sums).sum(axes, keepdim)


def _sum(x: Tensor, axes: list[int], keepdim: bool, dtype: torch.dtype | None) -> Tensor:
    """Sum over axis 0 in groups of rows first, so that each thread reads the rows it wrote."""
    if 0 in axes and x.ndim - 1 not in axes and x.shape[0] >= 8 * _STRIPES:
        x = x.reshape(math.gcd(x.shape[0], _STRIPES), -1, *x.shape[1:]).sum(1, dtype=dtype)
    return x.sum(axes, keepdim, dtype=dtype)
