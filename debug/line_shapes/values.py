"""Writes out the shapes in a value, without keeping the value or running any of its code."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from collections import UserDict
from collections.abc import Iterable, Sequence
from types import FrameType, MemberDescriptorType
from typing import Any, TypeAlias

from torch import Tensor, nn

from ...shapes.eager import is_tracing
from ...shapes.torch_internals import no_torch_function
from ..watcher.axes import Axis
from ..watcher.records import Table

# Text, with each axis left as an object, since it may get its name after the line has run.
Pieces: TypeAlias = list[str | Axis]

_SCALARS = frozenset({int, float, bool, str, bytes, type(None)})
_DEEPEST = 3
_MOST_ITEMS = 4
_MOST_SEARCHED = 16


def read(frame: FrameType, variable: str) -> Any:
    """The value of `x` or `self.x` in a frame, or None if only a property could tell."""
    name, *attributes = variable.split(".")
    names = frame.f_locals
    value = names[name] if name in names else frame.f_globals.get(name)
    for attribute in attributes:
        value = _attribute(value, attribute)
    return value


def _attribute(owner: Any, name: str) -> Any:
    found = inspect.getattr_static(owner, name, None)
    try:
        if type(found) is MemberDescriptorType:  # a slot
            return found.__get__(owner)
        if found is None and issubclass(type(owner), nn.Module):
            return nn.Module.__getattr__(owner, name)
    except AttributeError:
        return None
    return found


def describe(value: Any, table: Table, depth: int = 0) -> Pieces:
    """The shape of a tensor, or the shapes in a container. It is empty if there is no tensor."""
    kind = type(value)  # `isinstance` would ask a lazy proxy for its class
    if kind in _SCALARS:
        return []
    if issubclass(kind, Tensor):
        return [] if is_tracing() else _shape(value, table)  # `jit.trace` makes sizes tensors
    if depth == _DEEPEST:
        return []
    if issubclass(kind, tuple | list):
        return _sequence(value, table, depth + 1)
    if issubclass(kind, UserDict):
        return describe(_attribute(value, "data"), table, depth)
    if issubclass(kind, dict):
        entries: Iterable[tuple[Any, Any]] = dict.items(value)
    elif dataclasses.is_dataclass(kind):
        entries = ((each.name, _attribute(value, each.name)) for each in dataclasses.fields(kind))
    else:
        return []
    items: list[Pieces] = [
        [f"{key if type(key) in _SCALARS else '_'}: ", *pieces]
        for key, item in itertools.islice(entries, _MOST_SEARCHED)
        if (pieces := describe(item, table, depth + 1))
    ]
    if len(items) > _MOST_ITEMS:
        items[2:] = [["..."]]
    return ["{", *joined(items, ", "), "}"] if items else []


def _sequence(value: Sequence[Any], table: Table, depth: int) -> Pieces:
    base: Any = list if issubclass(type(value), list) else tuple
    count = base.__len__(value)
    first = list(itertools.islice(base.__iter__(value), _MOST_ITEMS))
    items = [describe(item, table, depth) for item in first]
    if not any(items):
        return []
    items = [
        each or ["None" if item is None else "_"] for each, item in zip(items, first, strict=True)
    ]
    if count > _MOST_ITEMS:
        items[2:] = [[f"and {count - 2} more"]]
    return ["[", *joined(items, ", "), "]"] if base is list else _tuple(items)


def _shape(tensor: Tensor, table: Table) -> Pieces:
    with no_torch_function():
        if tensor.is_nested or nn.parameter.is_lazy(tensor):
            return ["nested" if tensor.is_nested else "uninitialized"]
        if type(tensor) is Tensor:
            return _tuple([[axis] for axis in table[tensor].axes])
        return _tuple([[str(size)] for size in tensor.shape])


def _tuple(items: Sequence[Pieces]) -> Pieces:
    return ["(", *joined(items, ", "), ",)" if len(items) == 1 else ")"]


def joined(items: Iterable[Pieces], separator: str) -> Pieces:
    return [piece for item in items for piece in (separator, *item)][1:]
