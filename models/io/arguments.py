"""A layer's constructor arguments, by name and with the defaults filled in."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache
from inspect import Parameter
from typing import Any

from ... import layers as L
from ...graph import Layer
from ...graph.layer import arguments_of
from ...shapes.signatures import signature_of
from . import allowlist


def named_arguments(layer: Layer) -> dict[str, Any]:
    """What `layer` was given, `**options` included, and then the defaults of the rest."""
    bound = arguments_of(layer)
    given: dict[str, Any] = {}
    for name, value in bound.arguments.items():
        is_options = bound.signature.parameters[name].kind is Parameter.VAR_KEYWORD
        given.update(value if is_options else {name: value})
    return given | {name: v for name, v in defaults(type(layer)).items() if name not in given}


def construct(cls: type, arguments: Mapping[str, Any]) -> Any:
    """Call `cls`, passing its required arguments by position, as its `repr` should show them."""
    args, rest = [], dict(arguments)
    parameters = _parameters(cls)
    takes_many = any(p.kind is Parameter.VAR_POSITIONAL and p.name in rest for p in parameters)
    for p in parameters:
        if p.kind is Parameter.VAR_POSITIONAL:
            args += rest.pop(p.name, ())
        elif p.kind is Parameter.POSITIONAL_ONLY or p.kind is Parameter.POSITIONAL_OR_KEYWORD:
            if p.default is Parameter.empty:
                args.append(rest.pop(p.name))
            elif takes_many or p.kind is Parameter.POSITIONAL_ONLY:
                args.append(rest.pop(p.name, p.default))
    return cls(*args, **rest)


def defaults(cls: type[Layer]) -> dict[str, Any]:
    """A constructor's defaults and, for a built-in layer, those that its `**options` reach."""
    found: dict[str, Any] = {}
    bases = cls.__mro__ if cls in allowlist.layers().values() else (cls,)
    for base in (cls, *L.DepthwiseConv.__mro__) if cls is L.SeparableConv else bases:
        parameters = _parameters(base)
        for p in parameters:
            if p.default is not Parameter.empty:
                found.setdefault(p.name, p.default)
        if not any(p.kind is Parameter.VAR_KEYWORD for p in parameters):
            break
    return found


@cache
def _parameters(cls: type) -> list[Parameter]:
    return [*signature_of(cls.__init__).parameters.values()][1:]  # type: ignore[misc]
