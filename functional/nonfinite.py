"""Keeps NaN and infinity at masked positions out of results, where `0 * inf` would let them in."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..shapes.eager import is_eager, is_eager_on_cpu, needs_gradient


def is_known_finite(*tensors: Tensor) -> bool:
    """Whether the tensors are finite, and too small for a dot product of two to overflow.

    On an accelerator or while tracing it returns False without reading them, to avoid a
    synchronization or a graph break. So use it only to skip work that finite tensors do not need.
    """
    return all(is_eager_on_cpu(x) and math.isfinite(norm(x).tolist()) for x in tensors)  # type: ignore[arg-type]


def is_known_false(mask: Tensor) -> bool:
    """Whether `mask` is False everywhere. Like `is_known_finite`, it reads only CPU tensors."""
    return is_eager_on_cpu(mask) and not mask.any().tolist()


def norm(x: Tensor, dim: int | None = None) -> Tensor:
    """The Euclidean norm in float32 or wider, which is infinite if a square overflows."""
    dtype = torch.float32 if x.dtype.itemsize < 4 else None
    result: Tensor = torch.linalg.vector_norm(x.detach(), dim=dim, dtype=dtype)
    return result


def weighted(weight: Tensor, x: Tensor) -> Tensor:
    """`weight * x`, which is 0 wherever the weight is, even if `x` is not finite there."""
    return weight * x.masked_fill((weight == 0) & ~x.isfinite(), 0)


def detached_at(mask: Tensor, x: Tensor) -> Tensor:
    """`x`, with a gradient of 0 wherever `mask` is True, even if the incoming one is NaN."""
    if not is_eager(x):
        return torch.where(mask, x.detach(), x)
    if needs_gradient(x):  # Unlike `torch.where`, a hook copies nothing in the forward pass.
        x = x.view_as(x)
        x.register_hook(lambda grad: None if grad is None else grad.masked_fill(mask, 0))
    return x
