"""Sums a function of a large tensor without ever holding all its terms."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .eager import is_eager_on_cpu

# Terms in a block. The allocator reuses this much, and would ask the system afresh for much more.
_BLOCK = 2**20
_STRIPES = 16  # at least one for each thread


def sum_of(terms: Callable[..., Tensor], axes: list[int], x: Tensor, *others: Tensor) -> Tensor:
    """`terms(x, *others).sum(axes, keepdim=True)`. `others` have the rank of `x`, and broadcast."""
    if not is_eager_on_cpu(x) or x.numel() < _BLOCK // 4 or x.requires_grad:
        return terms(x, *others).sum(axes, keepdim=True)
    rows = max(_BLOCK * len(x) // x.numel(), 1)
    if rows >= len(x):
        return _sum(terms(x, *others), axes)
    blocks = [tensor.expand(len(x), *tensor.shape[1:]).split(rows) for tensor in (x, *others)]
    sums = torch.cat([_sum(terms(*block), axes) for block in zip(*blocks, strict=True)])
    return sums.sum(0, keepdim=True) if 0 in axes else sums


def _sum(x: Tensor, axes: list[int]) -> Tensor:
    """Columns are first summed in stripes of rows, so that each thread reads what it wrote."""
    if 0 in axes and x.ndim - 1 not in axes and len(x) >= 8 * _STRIPES:
        x = x.unflatten(0, (math.gcd(len(x), _STRIPES), -1)).sum(1)
    return x.sum(axes, keepdim=True)
