"""Turns type annotations into trees of checks: the classes in `expectations.py`."""

from __future__ import annotations

import abc
import collections
import dataclasses
import enum
import typing
from collections import abc as containers
from types import MappingProxyType, NoneType, UnionType
from typing import Annotated, Any, NewType, TypeVar, Union, get_args, get_origin

import torch

from ..dims import Dim
from ..expressions import NamedNumber
from ..spec import Spec
from .annotation import Annotation
from .expectations import Each, Expectation, Fields, Fixed, Instance, OneOf, Record, Shaped, Typed
from .expressions import Expression
from .forward_references import evaluated, field_hint, scope_for
from .jaxtyping_hints import (
    JaxtypingArray,
    JaxtypingTree,
    cannot_enforce,
    holds_array_hint,
    is_array_hint,
    is_tree_hint,
)

# Python's numeric tower, and the symbolic types that stand in for values while tracing.
_ALSO_ACCEPTED: dict[type, tuple[type, ...]] = {
    torch.Tensor: (Spec,),
    bool: (torch.SymBool,),
    int: (Dim, torch.SymInt),
    float: (int, NamedNumber, torch.SymInt, torch.SymFloat),
    complex: (int, float),
}
_COLLECTIONS = (
    *(list, set, frozenset, collections.deque, containers.Set, containers.MutableSet),
    *(containers.Sequence, containers.MutableSequence, containers.Collection, containers.Iterable),
)
_MAPPINGS = (
    *(dict, collections.OrderedDict, collections.defaultdict, collections.ChainMap),
    *(containers.Mapping, containers.MutableMapping, MappingProxyType),
)
_UNSUPPORTED = (  # a tuple gets this far only if it has an unpacked part
    *(tuple, collections.Counter, containers.Container, containers.Reversible),
    *(containers.KeysView, containers.ValuesView, containers.ItemsView),
)
# By name, because `typing_extensions` has its own where Python is too old for one.
_QUALIFIERS = ("Required", "NotRequired", "ReadOnly", "Final")
_MAX_DEPTH = 16  # A generic alias can name itself with ever longer arguments.


class Translator:
    """Reads annotations.

    Args:
        scope: The names that postponed annotations can see.
        inside: The dataclass whose fields are being read, if they are.
        jaxtyping: Whether to check jaxtyping's annotations, or leave them to `isinstance`.

    Attributes:
        references: The `{references}` that the shapes make.
        expressions: What jaxtyping's annotations have in braces.
        shapes: The checks of the shapes that have been met.
        unresolved: Whether something was skipped because it uses a name that is not defined.
    """

    def __init__(self, scope: dict[str, Any], inside: Any = None, *, jaxtyping: bool) -> None:
        self.scope, self.jaxtyping = scope, jaxtyping
        self.references: dict[str, None] = {}
        self.expressions: list[Expression] = []
        self.shapes: list[Shaped] = []
        self.unresolved = False
        self._open: list[Any] = [inside]

    def expect(self, hint: Any, shapes: tuple[Annotation, ...] = ()) -> Expectation:
        """`shapes` come from an `Annotated` around `hint`, and apply to each tensor inside it."""
        origin, args = get_origin(hint), get_args(hint)
        if origin is Annotated:
            found = tuple(extra for extra in args[1:] if isinstance(extra, Annotation))
            return self.expect(args[0], found + shapes)
        if _qualifier(hint):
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
        if is_named(hint) and hint not in self._open and len(self._open) < _MAX_DEPTH:
            self._open.append(hint)
            try:
                return self._definition(hint, shapes)
            finally:
                self._open.pop()
        if is_named(hint) and dataclasses.is_dataclass(origin or hint):
            return self._shaped(Instance(origin or hint), shapes)
        if self.jaxtyping and (is_array_hint(hint) or is_tree_hint(hint)):
            return self._jaxtyping(hint, shapes)
        if self.jaxtyping and origin in _UNSUPPORTED and holds_array_hint(hint):
            raise cannot_enforce(hint, "use a list, a mapping, or a tuple with no unpacked part")
        return self._shaped(Expectation() if hint is Any else self._typed(hint), shapes)

    def finish(self) -> None:
        """Call this last. Beside jaxtyping's annotations, `*b` and `b` are two names, as there."""
        if any(isinstance(shape, JaxtypingArray) for shape in self.shapes):
            for shape in self.shapes:
                shape.separate_run()

    def _jaxtyping(self, hint: Any, shapes: tuple[Annotation, ...]) -> Expectation:
        if is_tree_hint(hint):
            if hint.structure is not None:
                raise cannot_enforce(hint, "a named structure is not supported")
            return JaxtypingTree(self.expect(hint.leaftype, shapes))
        base = Expectation() if hint.array_type is Any else self._typed(hint.array_type)
        array = JaxtypingArray(base, hint)
        self.shapes.append(array)
        self.expressions += array.expressions
        return self._shaped(array, shapes)

    def _shaped(self, expectation: Expectation, shapes: tuple[Annotation, ...]) -> Expectation:
        for shape in shapes:
            self.references.update(dict.fromkeys(shape._references))
            expectation = Shaped(expectation, shape)
            self.shapes.append(expectation)
        return expectation

    def _definition(self, hint: Any, shapes: tuple[Annotation, ...]) -> Expectation:
        """Expand an alias, `TypeVar` or class. A recursive use inside it does not share sizes."""
        named = get_origin(hint) or hint
        if isinstance(named, TypeVar):
            return self._variable(named, shapes)
        if isinstance(named, NewType):
            return self.expect(named.__supertype__, shapes)
        if not isinstance(named, type):
            return self.expect(_substituted(named.__value__, hint), shapes)
        if not has_fields(named):
            return self._shaped(self._dataclass(named, hint), shapes)

        written = typing.get_type_hints(named, None, scope_for(named, self.scope), True)
        hints = {name: _substituted(field, hint) for name, field in written.items()}
        if issubclass(named, dict):
            fields = {name: self.expect(field, shapes) for name, field in hints.items()}
            required = [name for name in hints if _is_required(named, name, hints[name])]
            return Record(fields, required)
        names = named._fields  # type: ignore[attr-defined]
        items = [self.expect(hints.get(name, Any), shapes) for name in names]
        return Fixed(Instance(named), items, [f".{name}" for name in names])

    def _variable(self, variable: Any, shapes: tuple[Annotation, ...]) -> Expectation:
        """A `TypeVar` stands for its bound, or for any one of its constraints."""
        try:
            scope = scope_for(variable, self.scope)
            options = variable.__constraints__ or [variable.__bound__ or Any]
            arms = [self.expect(evaluated(option, scope), shapes) for option in options]
        except NameError:
            self.unresolved = True
            return self._shaped(self._typed(variable), shapes)
        return arms[0] if len(arms) == 1 else OneOf(arms)

    def _dataclass(self, cls: type, hint: Any) -> Expectation:
        """Any library's dataclass may be an argument, so a field that cannot be read is skipped."""
        outer, first = (self.references, self.expressions), len(self.shapes)
        self.references, self.expressions = {}, []
        fields = {}
        for field in dataclasses.fields(cls):
            before = len(self.shapes)
            try:
                expectation = self.expect(_substituted(field_hint(cls, field, self.scope), hint))
            except (NameError, AttributeError, TypeError, SyntaxError):
                self.unresolved = True
                continue
            if len(self.shapes) > before:
                optional = field.default is None
                fields[field.name] = (
                    OneOf([expectation, self.expect(None)]) if optional else expectation
                )
        own = list(self.references), self.expressions
        self.references, self.expressions = outer
        # To jaxtyping, each instance of a dataclass has names of its own.
        shares_names = not all(isinstance(shape, JaxtypingArray) for shape in self.shapes[first:])
        return Fields(cls, fields, *own, shares_names) if fields else self._typed(cls)

    def _typed(self, hint: Any) -> Typed:
        # Other metaclasses may answer `isinstance` from more than the value's type.
        plain = hint is torch.Tensor or type(hint) in (type, abc.ABCMeta, enum.EnumType)
        if not plain or has_fields(hint) or issubclass(hint, typing.IO):
            return Typed(hint, (), self.scope)
        return Typed(hint, (hint, *_ALSO_ACCEPTED.get(hint, ())), self.scope)


def is_named(hint: Any) -> bool:
    """Whether `hint` is a name for other annotations, with or without type arguments."""
    named = get_origin(hint) or hint
    if isinstance(named, type):
        return dataclasses.is_dataclass(named) or has_fields(named)
    return isinstance(named, TypeVar | NewType) or type(named).__name__ == "TypeAliasType"


def has_fields(hint: Any) -> bool:
    """Whether `hint` is a `NamedTuple` or a `TypedDict`."""
    if not isinstance(hint, type):
        return False
    if issubclass(hint, dict):
        return hasattr(hint, "__required_keys__")
    return issubclass(hint, tuple) and hasattr(hint, "_fields")


def _substituted(part: Any, generic: Any) -> Any:
    """Put the arguments of `generic`, such as `Pair[Tensor]`, into a part of its definition."""
    origin = get_origin(generic)
    variables = getattr(origin, "__type_params__", ()) or getattr(origin, "__parameters__", ())
    if not variables or not all(isinstance(variable, TypeVar) for variable in variables):
        return part
    given = dict(zip(variables, get_args(generic), strict=False))
    if isinstance(part, TypeVar):
        return given.get(part, part)
    free = getattr(part, "__parameters__", ()) if get_origin(part) else ()
    return part[tuple(given.get(variable, variable) for variable in free)] if free else part


def _qualifier(hint: Any) -> str | None:
    name = getattr(get_origin(hint), "_name", None)
    return name if name in _QUALIFIERS else None


def _is_required(record: Any, name: str, hint: Any) -> bool:
    # With postponed annotations, `__required_keys__` cannot see these two markers.
    while (marker := _qualifier(hint)) or get_origin(hint) is Annotated:
        if marker in ("Required", "NotRequired"):
            return marker == "Required"
        hint = get_args(hint)[0]
    return name in record.__required_keys__


def _is_unpacked(hint: Any) -> bool:
    return get_origin(hint) is typing.Unpack or getattr(hint, "__unpacked__", False)
