"""The clipping and centring that a chain begins with, run over the gradients of all groups."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...shapes.torch_internals import foreach_div, foreach_div_, foreach_mul, foreach_norm
from ..arguments import arguments, maker
from ..base import GradientTransformation
from ..leaves import widen
from ..norms import clipping_divisors, magnitude
from ..sharding import mixing, placed_like, whole
from ..stateless import clip_by_global_norm

# The CPU's norm kernel keeps running totals, which drift by 3% over 50 million equal values.
_BLOCK = 2**16

# Squares that vanish cannot add up to a norm this large, and its reciprocal has full precision.
_SMALLEST, _LARGEST = 1e-10, 1e20


def prepared(steps: list[GradientTransformation], gradients: list[Tensor]) -> list[Tensor]:
    """Apply stateless `steps` to gradients that need no derivative."""
    gradients = [widen(gradient) for gradient in gradients]
    for step in steps:
        kinds = {(type(x), x.dtype, x.get_device()) for x in gradients}
        if maker(step) is clip_by_global_norm and len(kinds) == 1:
            gradients = _clipped(gradients, arguments(step)["max_norm"])
        else:
            with mixing(gradients):
                updates, _ = step.update(gradients, None)
            gradients = list(map(placed_like, updates, gradients))
    return gradients


def _clipped(gradients: list[Tensor], max_norm: Any) -> list[Tensor]:
    """`clip_by_global_norm` in a few kernel launches. Only on the CPU does it read a value."""
    if gradients[0].is_cpu and max_norm > _SMALLEST:
        norm = _norm(gradients)
        if norm <= max_norm:
            return gradients
        if norm < _LARGEST:
            return list(foreach_mul(gradients, (max_norm / norm).to(norm.dtype)))

    scale = magnitude(whole(torch.stack(foreach_norm(gradients, 1))))
    size = _norm(list(foreach_div(gradients, scale)))
    first, second = clipping_divisors(scale, size, max_norm)
    results = list(foreach_div(gradients, first))
    foreach_div_(results, second.to(size.dtype))
    return results


def _norm(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cpu and type(tensors[0]) is Tensor:
        tensors = [block for x in tensors for block in _blocks(x)]
    norm: Tensor = whole(torch.linalg.vector_norm(torch.stack(foreach_norm(tensors))))
    return norm


def _blocks(x: Tensor) -> tuple[Tensor, ...]:
    if x.numel() <= _BLOCK:
        return (x,)
    longest = x.shape.index(max(x.shape))
    return x.chunk(-(x.numel() // -_BLOCK), longest)
