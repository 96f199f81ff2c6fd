"""Converts a `Wrap` or a custom layer, so that `optimize` can inline it."""

from __future__ import annotations

from typing import Any

from torch import nn

from ... import layers as L
from ...functional.trees.containers import deep_new
from ...functional.trees.leaves import leaves_of
from ...graph import Input, Model, Symbol
from ...graph.symbol import symbols_in
from ...runtime.fused import Fused
from ...shapes.dims import Dim, names_in
from ..conversion.errors import ConversionError
from ..conversion.from_torch import convert
from ..conversion.stock_layers import counterpart
from .inline import may_be_absent
from .replay import Call

_OPTIMIZED = (L.Dense, L.Conv, L.ConvTranspose, L.BatchNorm, L.Dropout)


class CustomCode:
    """Converts each layer once for each kind of call."""

    def __init__(self) -> None:
        self._models: dict[Any, Model | str] = {}

    def opened(self, call: Call) -> Call | str | None:
        """The same call of a model, or why there is none, or None if opening would gain nothing."""
        layer, arguments = call.target, (call.args, call.kwargs)
        hides_code = isinstance(layer, L.Wrap) and not _is_torchs(layer.module)
        if isinstance(layer, Fused) or not (hides_code or _holds_layers_to_optimize(layer)):
            return None
        if type(layer).__module__.startswith("ranvier.") and not isinstance(layer, L.Wrap):
            return "it is not one fixed series of calls"
        if may_be_absent(arguments) or names_in(leaves_of(arguments)):
            return "it is called with a named size, or with an input that may be left out"

        names: dict[Dim, str] = {}

        def as_input(x: Any) -> Any:
            if not isinstance(x, Symbol):
                return x
            sizes = [
                names.setdefault(n, _name(n, names)) if isinstance(n, Dim) else n for n in x.shape
            ]
            return Input(tuple(sizes), x.dtype)

        args, kwargs = deep_new(arguments, as_input)
        key = layer, repr((args, kwargs))
        if key not in self._models:
            try:
                self._models[key] = convert(layer, args, kwargs, {}, to_inline=True)
            except ConversionError as error:
                self._models[key] = f"{error.fact}, at {error.site}"
            except TypeError as error:
                self._models[key] = str(error)
        if isinstance(model := self._models[key], str):
            return model
        given = {name: value for name, value in call.kwargs.items() if symbols_in(value)}
        return call._replace(target=model, args=tuple(filter(symbols_in, call.args)), kwargs=given)


def _name(size: Dim, taken: dict[Dim, str]) -> str:
    """An input's pattern must give each name, so a formula gets a name of its own."""
    return str(size) if str(size).isidentifier() else f"size_{len(taken)}"


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules.")


def _holds_layers_to_optimize(module: nn.Module) -> bool:
    """Torch's own attention and recurrent modules are left to the kernels that they choose."""
    is_container = isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict)
    children = () if _is_torchs(module) and not is_container else module.children()
    return any(
        isinstance(child, _OPTIMIZED)
        or counterpart(child, lambda x: x) is not None
        or _holds_layers_to_optimize(child)
        for child in children
    )
