"""Norms that neither overflow nor underflow for finite values.

In float32 a square overflows above 1e19 and underflows below 1e-19. So each tensor is first divided
by a scale, its `magnitude`, which is multiplied back only where that cannot overflow.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .leaves import Scalar, root


def magnitude(x: Tensor) -> Tensor:
    """A divisor that brings the largest element of `x` near enough to 1 to be squared."""
    # Unlike `max`, `sum` works on an empty tensor, and on a DTensor with an empty shard.
    tiny = torch.finfo(x.dtype).tiny
    return x.detach().abs().sum().clamp(tiny, 1 / tiny)


def norm(x: Tensor) -> Tensor:
    """The Euclidean norm, whose derivative at 0 is 0."""
    scale = magnitude(x)
    return scale * _sqrt((x / scale).square().sum())


def root_mean_square(x: Tensor) -> Tensor:
    scale = magnitude(x)
    return scale * _sqrt((x / scale).square().mean())


def joint_norm(tensors: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The global norm of several tensors, as `(scale, norm / scale)`."""
    scales = [magnitude(x) for x in tensors]
    sums = [(x / scale).square().sum() for x, scale in zip(tensors, scales, strict=True)]
    each = _stacked(scales)
    largest = each.max()
    return largest, _sqrt((_stacked(sums) * (each / largest).square()).sum())


def clipping_divisors(scale: Tensor, size: Tensor, limit: Scalar) -> tuple[Tensor, Tensor]:
    """Two divisors that, applied in turn, bring a norm of `scale * size` down to `limit`."""
    within = scale * size <= limit
    return torch.where(within, 1.0, scale), torch.where(within, 1.0, size / limit)


def _sqrt(squares: Tensor) -> Tensor:
    return root(squares) * (squares != 0)


def _stacked(scalars: Sequence[Tensor]) -> Tensor:
    return torch.stack([scalar.to(scalars[0].device) for scalar in scalars])
