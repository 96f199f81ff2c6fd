"""Turns type annotations into expectations."""

from __future__ import annotations

import abc
import collections
import enum
import typing
from collections import abc as containers
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import torch

from .annotating import Shape
from .dims import Dim
from .expectations import Each, Expectation, Fixed, OneOf, Record, Shaped, Typed
from .spec import Spec

# Python's numeric tower, and what takes a value's place while a model is composed or traced.
_ALSO_ACCEPTED: dict[type, tuple[type, ...]] = {
    torch.Tensor: (Spec,),
    bool: (torch.SymBool,),
    int: (Dim, torch.SymInt),
    float: (int, Dim, torch.SymInt, torch.SymFloat),
    complex: (int, float),
}
_COLLECTIONS = (
    *(list, set, frozenset, collections.deque, containers.Set),
    *(containers.Sequence, containers.MutableSequence, containers.Collection, containers.Iterable),
)
_MAPPINGS = (
    *(dict, collections.OrderedDict, collections.defaultdict),
    *(containers.Mapping, containers.MutableMapping),
)


class Translator:
    """Reads annotations, and notes the `{references}` that their shapes make."""

    def __init__(self, scope: dict[str, Any]) -> None:
        self.scope = scope
        self.references: dict[str, None] = {}
        self._open: list[Any] = []

    def expect(self, hint: Any, shapes: tuple[Shape, ...] = ()) -> Expectation:
        """`shapes` come from an `Annotated` around `hint`, and apply to each tensor inside it."""
        origin, args = get_origin(hint), get_args(hint)
        if origin is Annotated:
            found = tuple(extra for extra in args[1:] if isinstance(extra, Shape))
            return self.expect(args[0], found + shapes)
        if origin in (typing.Required, typing.NotRequired, typing.Final):
            return self.expect(args[0], shapes)
        if origin in (Union, UnionType):
            return OneOf([self.expect(arm, shapes) for arm in args])
        if hint is None or hint is NoneType:
            return self._typed(NoneType)
        if args and (origin in _COLLECTIONS or (origin is tuple and args[-1] is ...)):
            return Each(self._typed(origin), self.expect(args[0], shapes))
        if args and origin in _MAPPINGS:
            return Each(self._typed(origin), self.expect(args[1], shapes), self.expect(args[0]))
        if args and origin is tuple and not any(map(_is_unpacked, args)):
            items = [self.expect(arg, shapes) for arg in args]
            return Fixed(self._typed(tuple), items, [f"[{i}]" for i in range(len(args))])
        if hint not in self._open and (definition := self._definition(hint, shapes)):
            return definition

        expectation = Expectation() if hint is Any else self._typed(hint)
        for shape in shapes:
            self.references.update(dict.fromkeys(shape._references))
            expectation = Shaped(expectation, shape)
        return expectation

    def _definition(self, hint: Any, shapes: tuple[Shape, ...]) -> Expectation | None:
        """Look inside an alias, `NamedTuple` or `TypedDict`. Where one recurs, typeguard does."""
        self._open.append(hint)
        try:
            if type(hint).__name__ == "TypeAliasType":
                return self.expect(hint.__value__, shapes)
            if not has_fields(hint):
                return None
            hints = typing.get_type_hints(hint, localns=self.scope, include_extras=True)
            if issubclass(hint, dict):
                fields = {name: self.expect(field, shapes) for name, field in hints.items()}
                return Record(fields, [name for name in fields if _is_required(hint, name, hints)])
            items = [self.expect(hints.get(name, Any), shapes) for name in hint._fields]
            kind = Typed(hint, (hint,), self.scope)
            return Fixed(kind, items, [f".{name}" for name in hint._fields])
        finally:
            self._open.pop()

    def _typed(self, hint: Any) -> Typed:
        # Other metaclasses may answer `isinstance` from more than the value's type.
        plain = hint is torch.Tensor or type(hint) in (type, abc.ABCMeta, enum.EnumType)
        if not plain or has_fields(hint) or issubclass(hint, typing.IO):
            return Typed(hint, (), self.scope)
        return Typed(hint, (hint, *_ALSO_ACCEPTED.get(hint, ())), self.scope)


def has_fields(hint: Any) -> bool:
    """Whether `hint` is a `NamedTuple` or a `TypedDict`."""
    if not isinstance(hint, type):
        return False
    if issubclass(hint, dict):
        return hasattr(hint, "__required_keys__")
    return issubclass(hint, tuple) and hasattr(hint, "_fields")


def _is_required(record: Any, name: str, hints: dict[str, Any]) -> bool:
    # With postponed annotations, `__required_keys__` cannot see these two markers.
    marker = get_origin(hints[name])
    if marker in (typing.Required, typing.NotRequired):
        return marker is typing.Required
    return name in record.__required_keys__


def _is_unpacked(hint: Any) -> bool:
    return get_origin(hint) is typing.Unpack or getattr(hint, "__unpacked__", False)
