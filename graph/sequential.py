"""The short way to write a model that is one chain."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ..shapes.patterns import PatternLike
from .errors.misuse import require_callable
from .inputs import Input
from .layer import Layer
from .model import Model
from .recording import record
from .symbol import Symbol
from .wrap import Wrap


def Sequential(
    input: PatternLike,
    /,
    *layers: Callable[[Any], Any],
    seed: int | None = None,
    device: Any = None,
    dtype: torch.dtype | None = None,
    name: str | None = None,
) -> Model:
    """A model that passes one input through `layers` in turn. Torch modules are wrapped for you.

    This is a function, so test for `rv.Model` with `isinstance`. The options are `Model`'s.

    Examples:
        >>> model = rv.Sequential("batch 4", L.Dense(8), nn.GELU(), L.Dense(2))
        >>> model(torch.ones(3, 4)).shape
        torch.Size([3, 2])
    """
    if isinstance(input, nn.Module):
        raise TypeError(
            'Sequential takes the input\'s shape first: rv.Sequential("batch 784", ...)'
        )
    start = x = input if isinstance(input, Symbol) else Input(input)
    wrapped: dict[nn.Module, Wrap] = {}
    for position, layer in enumerate(layers):
        require_callable(layer, f"item {position} of Sequential")
        if isinstance(layer, nn.Module) and not isinstance(layer, Layer):
            layer = wrapped.setdefault(layer, Wrap(layer))
        # All these calls share one source line, so errors cite the line that made each layer.
        x = record(layer, (x,), {}, layer._site) if isinstance(layer, Layer) else layer(x)
    return Model(start, x, seed=seed, device=device, dtype=dtype, name=name)
