"""Builds the layers inside a hand-written module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ..functional.trees.containers import deep_new
from ..functional.trees.nodes import split
from ..shapes.dims import Dim
from ..shapes.symbolic import Symbolic
from .allocation import allocate
from .inputs import Input
from .layer import Layer, Module, describe


class _Adapter(Layer):
    """Lets a hand-written module be called on symbols, to size the layers in it."""

    target: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__(name="module")
        self._modules.update(module._modules)
        vars(self)["target"] = module

    def output_shape(self, *args: Any, **kwargs: Any) -> tuple[()]:
        from .fake.run import TracedCall
        from .fake.trace import run_on_examples

        run_on_examples(TracedCall(self.target, args, kwargs, self.target))
        return ()

    def extra_repr(self) -> str:
        return ""


def build(
    module: Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    seed: int | None = None,
    device: Any = None,
    dtype: torch.dtype | None = None,
) -> Module:
    """Give weights to the layers inside `module`, checking its shapes on the way, and return it.

    Nothing is computed, and layers that are built already are left as they are.

    Args:
        inputs: A pattern or an example tensor for each positional argument of `forward`, or a
            container of them. Anything else is passed as it is.
        kwargs: Keyword arguments, likewise. Here text is passed as text; use `rv.Input(pattern)`.

    Raises:
        ValueError: If the call does not reach every layer that needs weights.

    Examples:
        >>> net = rv.build(nn.Sequential(L.Dense(8), nn.ReLU(), L.Dense(2)), "batch 4")
        >>> net[0].weight.shape
        torch.Size([8, 4])
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"build takes an nn.Module, not {type(module).__name__}")
    if not inputs and not kwargs:
        raise TypeError(
            'build needs a pattern or a tensor for each input: rv.build(module, "batch 3")'
        )
    args, options = symbolic_arguments(inputs, kwargs)
    # Errors name a layer by its class, so the adapter takes the name of the module's.
    adapter: type[_Adapter] = type(type(module).__name__, (_Adapter,), {})
    Symbolic.record(module if isinstance(module, Layer) else adapter(module), args, options)

    missed = [
        describe(layer, path)
        for path, layer in module.named_modules()
        if isinstance(layer, Layer) and not layer._declared
    ]
    if missed:
        raise ValueError(
            f"the call did not reach {'; '.join(missed)}. Pass arguments that take that branch, "
            "or build each of them first: rv.build(layer, pattern)."
        )
    allocate(module, seed=seed, device=device, dtype=dtype)
    return module


def symbolic_arguments(
    inputs: tuple[Any, ...], kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Put symbols in place of the patterns and example tensors among a call's arguments."""

    def of_tensor(value: Any) -> Any:
        is_example = isinstance(value, torch.Tensor | np.ndarray)
        return Input(tuple(value.shape), value.dtype) if is_example else value

    def convert(value: Any) -> Any:
        if isinstance(value, str) or _is_tuple_pattern(value):
            return Input(value)
        parts = split(value)
        return of_tensor(value) if parts is None else parts[0].build([*map(convert, parts[1])])

    return tuple(map(convert, inputs)), deep_new(dict(kwargs or {}), of_tensor)


def _is_tuple_pattern(value: Any) -> bool:
    """`("batch", 3)` is one pattern, and `("batch 3", "batch 4")` is two."""
    return isinstance(value, tuple) and all(
        item is None or isinstance(item, int | Dim) or (isinstance(item, str) and " " not in item)
        for item in value
    )
