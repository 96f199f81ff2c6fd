"""Runs the clipping and centring steps that begin a chain, over all the parameter groups."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...shapes.eager import is_eager, is_sharded
from ...shapes.torch_internals import foreach_div, foreach_div_, foreach_mul, foreach_norm
from ..arguments import arguments, factory_of
from ..base import GradientTransformation
from ..leaves import widen
from ..norms import clipping_divisors, magnitude
from ..sharding import allow_plain_tensors, gathered, placed_like
from ..stateless import clip_by_global_norm

# The CPU's norm kernel is off by 3% on 50 million equal values, so it is given blocks this large.
_BLOCK = 2**16

# Between these bounds, squares that underflow do not affect a norm, and its reciprocal is precise.
_SMALLEST, _LARGEST = 1e-10, 1e20


def run_clipping(steps: list[GradientTransformation], gradients: list[Tensor]) -> list[Tensor]:
    """Apply stateless `steps` to the gradients. The result is not differentiable."""
    gradients = [widen(gradient) for gradient in gradients]
    for step in steps:
        kinds = {(type(x), x.dtype, x.get_device()) for x in gradients}
        if factory_of(step) is clip_by_global_norm and len(kinds) == 1:
            gradients = _clipped(gradients, arguments(step)["max_norm"])
        else:
            with allow_plain_tensors(gradients):
                updates, _ = step.update(gradients, None)
            gradients = list(map(placed_like, updates, gradients))
    return gradients


def _clipped(gradients: list[Tensor], max_norm: Any) -> list[Tensor]:
    """`clip_by_global_norm` in a few kernel launches. It never synchronizes with a GPU."""
    sample = gradients[0]
    if sample.is_cpu and (is_eager(sample) or is_sharded(sample)) and max_norm > _SMALLEST:
        norm = _norm(gradients)
        if norm <= max_norm:
            return gradients
        if norm < _LARGEST:
            return list(foreach_mul(gradients, (max_norm / norm).to(norm.dtype)))

    scale = magnitude(gathered(torch.stack(foreach_norm(gradients, 1))))
    size = _norm(list(foreach_div(gradients, scale)))
    first, second = clipping_divisors(scale, size, max_norm)
    results = list(foreach_div(gradients, first))
    foreach_div_(results, second.to(size.dtype))
    return results


def _norm(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cpu and type(tensors[0]) is Tensor:
        tensors = [block for x in tensors for block in _blocks(x)]
    norm: Tensor = gathered(torch.linalg.vector_norm(torch.stack(foreach_norm(tensors))))
    return norm


def _blocks(x: Tensor) -> tuple[Tensor, ...]:
    if x.numel() <= _BLOCK:
        return (x,)
    longest = x.shape.index(max(x.shape))
    return x.chunk(-(x.numel() // -_BLOCK), longest)
