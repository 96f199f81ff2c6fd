"""Norms that are right for any finite values.

In float32 a square overflows above 1e19 and vanishes below 1e-19. So each tensor is first divided
by its magnitude, and the magnitude is kept apart for as long as the product could overflow.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .leaves import Scalar, root


def magnitude(x: Tensor) -> Tensor:
    """A divisor that brings the largest element of `x` near enough to 1 to be squared."""
    # Unlike a maximum, a sum exists for an empty tensor, and for an empty shard of one.
    tiny = torch.finfo(x.dtype).tiny
    return x.detach().abs().sum().clamp(tiny, 1 / tiny)


def norm(x: Tensor) -> Tensor:
    """The Euclidean norm, whose derivative at 0 is 0."""
    scale = magnitude(x)
    return scale * _length((x / scale).square().sum())


def root_mean_square(x: Tensor) -> Tensor:
    scale = magnitude(x)
    return scale * _length((x / scale).square().mean())


def joint_norm(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The norm of several tensors taken together, as a magnitude and the norm in units of that."""
    scales = [magnitude(x) for x in tensors]
    sums = [(x / scale).square().sum() for x, scale in zip(tensors, scales, strict=True)]
    each = _stacked(scales)
    largest = each.max()
    return largest, _length((_stacked(sums) * (each / largest).square()).sum())


def clipping_divisors(scale: Tensor, size: Tensor, limit: Scalar) -> tuple[Tensor, Tensor]:
    """Two divisors that, applied in turn, bring a norm of `scale * size` down to `limit`."""
    within = scale * size <= limit
    return torch.where(within, 1.0, scale), torch.where(within, 1.0, size / limit)


def _length(squares: Tensor) -> Tensor:
    return root(squares) * (squares != 0)


def _stacked(scalars: Sequence[Tensor]) -> Tensor:
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])
