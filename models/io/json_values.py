"""Converts arguments to and from JSON. A type that JSON lacks becomes `{type: value}`."""

from __future__ import annotations

import dataclasses
import math
import numbers
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ... import initializers
from ...functional.trees.nodes import Node
from ...graph.constants import MODEL_DTYPE
from ...graph.steps import Slot, Step
from ...graph.symbol import INPUT_DEVICE
from ...initializers.base import Initializer, Request
from ...initializers.lookup import BUILT_IN
from ...shapes.dims import Dim, name_of
from ...shapes.dtypes import DTYPES, KINDS
from ...shapes.errors import format_dtype
from ...shapes.expressions import ARITHMETIC, Expression, combine
from ...shapes.patterns import compute, names_of, parse
from . import allowlist, limits

_MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")
_OPERATIONS = 100  # in one float, such as `seq ** -0.5`


class UnsavableError(Exception):
    """The file format cannot describe a value."""


class MissingClassError(Exception):
    """A file names a class of the user's that the caller has not passed."""


@dataclasses.dataclass(frozen=True, repr=False)
class unsaved(Initializer):
    """Replaces, in a loaded model, an initializer that was the user's own code."""

    def _draw(self, request: Request) -> Tensor:
        raise ValueError("a loaded layer cannot be drawn again by its custom initializer")


class Encoder:
    """Turns a value into JSON. `refer` returns the JSON for a slot or a module."""

    def __init__(self, refer: Callable[[Any], Any]) -> None:
        self._refer = refer
        self.classes: dict[str, type] = {}

    def __call__(self, value: Any) -> Any:
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if isinstance(value, np.bool_ | numbers.Integral):
            return bool(value) if isinstance(value, np.bool_) else int(value)
        if isinstance(value, numbers.Real):
            return float(value) if math.isfinite(value) else {"float": str(float(value))}
        if isinstance(value, Slot | nn.Module):
            return self._refer(value)
        if kind is list:
            return [self(item) for item in value]
        tag, body = self._tagged(value)
        return {tag: body}

    def _tagged(self, value: Any) -> tuple[str, Any]:
        kind = type(value)
        if kind in (tuple, torch.Size):
            return "tuple", self([*value])
        if kind is dict:
            return "dict", self([[*item] for item in value.items()])
        if kind is slice:
            return "slice", self([value.start, value.stop, value.step])
        if kind is complex:
            return "complex", self([value.real, value.imag])
        if value is ...:
            return "ellipsis", None
        if kind is Dim:  # patterns have no unary minus
            return "size", re.sub(r"(^|\()-", r"\g<1>0-", str(value))
        if kind is Expression:
            return "arithmetic", self([value.left, value.sign, value.right])
        if kind in (torch.dtype, torch.device, torch.memory_format):
            return kind.__name__, format_dtype(value)
        if isinstance(value, Initializer):
            is_built_in = kind in BUILT_IN.values()
            return "initializer", [value.name, self.each(value.arguments)] if is_built_in else None
        if name := allowlist.name_of(value, allowlist.activations()):
            return "function", name
        if name := allowlist.name_of(kind, allowlist.containers()):
            items = value.items() if isinstance(value, Mapping) else enumerate(value)
            return "container", [name, self([[*item] for item in items])]
        if fields := _fields(kind):
            pairs = [[field, getattr(value, field)] for field in fields]
            return "container", [self.class_name(kind), self(pairs)]
        if callable(value):
            name = getattr(value, "__name__", kind.__name__)
            raise UnsavableError(f"it holds the function {name}, and a file holds no code")
        raise UnsavableError(f"it holds a {kind.__name__}, which a file cannot describe")

    def each(self, values: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self(value) for name, value in values.items()}

    def class_name(self, cls: type) -> str:
        """The name by which `load` will find one of the user's classes."""
        if self.classes.setdefault(cls.__name__, cls) is not cls:
            raise UnsavableError(f"two different classes are named {cls.__name__}")
        return cls.__name__


def decode(data: Any, refer: Callable[[str, int], Any], classes: Mapping[str, type]) -> Any:
    """The inverse of `Encoder`. `refer` gives the `"value"` or `"layer"` at an index."""

    def one(item: Any) -> Any:
        if isinstance(item, list):
            return [one(part) for part in item]
        if not isinstance(item, dict):
            return limits.integer(item) if isinstance(item, int) else item
        ((tag, body),) = item.items()
        match tag, body:
            case (("value" | "layer"), int(index)) if index >= 0:
                return refer(tag, index)
            case "model", ("device" | "dtype"):
                return INPUT_DEVICE if body == "device" else MODEL_DTYPE
            case "float", ("inf" | "-inf" | "nan"):
                return float(body)
            case (("tuple" | "dict"), list()):
                return tuple(one(body)) if tag == "tuple" else dict(one(body))
            case (("slice" | "complex"), list()):
                return slice(*one(body)) if tag == "slice" else complex(*one(body))
            case "ellipsis", None:
                return ...
            case "size", str():
                return _size(body)
            case "arithmetic", [left, str(sign), right] if sign in ARITHMETIC:
                limits.at_most(_operations(item), _OPERATIONS, "operations in a formula")
                return _arithmetic(one(left), sign, one(right))
            case "dtype", str() if body in DTYPES and body not in KINDS:
                return DTYPES[body][0]
            case "device", str():
                return torch.device(body)
            case "memory_format", str() if body in _MEMORY_FORMATS:
                return getattr(torch, body)
            case "initializer", None:
                return unsaved()
            case "initializer", [str(name), dict(arguments)]:
                return initializers.get(name, **{k: one(v) for k, v in arguments.items()})  # type: ignore[arg-type]
            case "function", str() if body in allowlist.activations():
                return allowlist.activations()[body]
            case "container", [str(name), list(items)]:
                return _container(name, dict(one(items)), classes)
        raise ValueError(f"{str(item)[:100]} is no value that this release knows")

    return one(data)


def encode_new_sizes(step: Step) -> dict[str, Any]:
    """The part of a step's record that says where its results show data-dependent sizes."""
    if step.new_sizes is None or not step.new_sizes.places:
        return {}
    slots = [slot for slot in step.writes if slot is not None]
    places = step.new_sizes.places
    return {"new_sizes": [[name, slots.index(slot), axis] for name, slot, axis in places]}


def decode_new_sizes(step: Mapping[str, Any], results: Sequence[Any]) -> dict[str, Any]:
    """What the `results` of a step that was composed again have for the names in its record."""
    sizes = {name: results[index].shape[axis] for name, index, axis in step.get("new_sizes", ())}
    if not all(isinstance(size, int) or name_of(size) for size in sizes.values()):
        raise ValueError("a step names a formula as its new size")  # which others could multiply
    return sizes


def users_class(name: str, classes: Mapping[str, type]) -> type:
    if name not in classes:
        raise MissingClassError(name)
    return classes[name]


def _size(text: str) -> Any:
    (axis,) = limits.pattern(parse(text)).axes
    formula = axis.name if axis.size is None else axis.size
    return compute(formula, {name: Dim.named(name) for name in names_of(formula)})


def _operations(data: Any) -> int:
    if not isinstance(data, dict) or "arithmetic" not in data:
        return 0
    return 1 + sum(map(_operations, data["arithmetic"]))


def _arithmetic(left: Any, sign: str, right: Any) -> Any:
    """Nothing is computed here, and `combine` refuses an integer, which could grow without end."""
    result = combine(left, sign, right)
    if result is NotImplemented or not result.names:
        raise ValueError("a formula is not arithmetic on named sizes")
    return result


def _fields(cls: type) -> Sequence[str]:
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    return getattr(cls, "_fields", ()) if issubclass(cls, tuple) else ()


def _container(name: str, items: dict[Any, Any], classes: Mapping[str, type]) -> Any:
    if cls := allowlist.containers().get(name):
        return cls(items if issubclass(cls, Mapping) else items.values())
    cls = users_class(name, classes)
    fields = tuple(_fields(cls))
    if not fields or set(fields) != set(items):
        raise ValueError(f"{name} was saved with the fields {', '.join(map(str, items))}")
    kind: Any = "namedtuple" if issubclass(cls, tuple) else "dataclass"
    return Node(kind, cls, fields).build([items[field] for field in fields])
