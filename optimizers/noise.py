"""Gradient noise that is computed from the optimizer's state, with no random generator."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.creation.conversion import plain
from ..functional.trees.nodes import Path
from ..functional.trees.paths import map_with_paths
from .arguments import recorded
from .base import GradientTransformation
from .leaves import Scalar, as_tensor, widen, zero_count
from .sharding import placed_like

_WORD = 2**32 - 1


class AddNoiseState(NamedTuple):
    count: Any
    rng_key: Any


@recorded
def add_noise(
    eta: Scalar, gamma: Scalar, key: int | Tensor | None = None, *, seed: int | None = None
) -> GradientTransformation:
    """Add Gaussian noise of variance `eta / t ** gamma` at step `t`, from 1.

    The noise depends only on the key, the step and the leaf's path, and no generator is touched.

    Args:
        eta: The variance at the first step.
        gamma: How fast the variance falls.
        key: An integer seed. The default is 0.
        seed: Optax's other name for `key`.
    """
    if key is not None and seed is not None:
        raise ValueError("add_noise: give key or seed, not both")
    chosen = plain(key if seed is None else seed)
    if not isinstance(chosen, int | Tensor | None):
        raise TypeError(f"add_noise: key must be an integer, got {type(chosen).__name__}")

    def init(params: Any) -> AddNoiseState:
        return AddNoiseState(zero_count(), zero_count() + (0 if chosen is None else chosen))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, AddNoiseState]:
        count = state.count + 1
        deviation = (eta / count.double() ** gamma).sqrt()
        stream = _mix(_mix(_mix(state.rng_key) ^ (state.rng_key >> 32)) + count)

        def add_to_leaf(path: Path, leaf: Any) -> Tensor:
            gradient, place = as_tensor(leaf), 0
            for character in "/".join([f"{part}" for part in path]):
                place = _mix(place + ord(character))
            noise = placed_like(_normal(_mix(stream ^ place), widen(gradient)), gradient)
            noisy: Tensor = gradient + deviation * noise
            return noisy.to(gradient.dtype)

        return map_with_paths(add_to_leaf, updates), AddNoiseState(count, state.rng_key)

    return GradientTransformation(init, update)


def _normal(stream: Tensor, like: Tensor) -> Tensor:
    """Hash each element's index: a `torch.Generator` is mutable, and cannot be compiled."""
    bits = _mix(_mix(torch.arange(like.numel(), device=like.device) + stream) ^ _mix(stream + 1))
    # Odd multiples of 2**-24 are exact in float32, symmetric, and strictly inside (-1, 1).
    uniform = (((bits >> 7) | 1) - 2**24).to(like.dtype) * 2.0**-24
    return math.sqrt(2) * torch.erfinv(uniform).reshape(like.shape)


def _mix(x: Any) -> Any:
    """A 32-bit hash with Wellons's constants, whose products cannot overflow int64."""
    x = x & _WORD
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) & _WORD
    x = ((x ^ (x >> 15)) * 0x735A2D97) & _WORD
    return x ^ (x >> 15)
