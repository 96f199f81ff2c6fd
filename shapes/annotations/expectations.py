"""What an annotation expects of a value, as a tree of checks that `torch.compile` can trace."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from ..axis_names import announce, listeners
from ..dims import is_size
from ..dtypes import has_dtype
from ..errors import ShapeError
from ..messages import wrong_dtype
from ..patterns import Pattern, parse, renamed
from ..requirements import required_of
from ..spec import Spec
from .annotation import Annotation
from .bindings import Binding, Constraint, contradiction, distinct, extended, require_all_bound
from .expressions import Expression

# A list is unhashable, so any cache key that contains this is never stored.
UNCACHED: Any = []

_PLAIN_ARRAYS = frozenset({torch.Tensor, torch.nn.Parameter, np.ndarray})
_ITERATED = (list, tuple, set, frozenset, deque)


class Call(NamedTuple):
    """The call being checked. A `quiet` check fails by returning no bindings, not by raising.

    `references` has the value of each `{name}` of a `Shape`, and of each jaxtyping `Expression` by
    its text. Inside a dataclass they are read from its fields, and `holder` is its label.
    """

    who: str
    references: dict[str, Any]
    owner: type | None = None
    quiet: bool = False
    holder: str = ""

    def quietly(self) -> Call:
        return Call(self.who, self.references, self.owner, True, self.holder)


class Expectation:
    """The base class, which stands for `Any`."""

    def key(self, value: Any) -> Any:
        """A cache key for `value`: two values with equal keys both pass `check` or both fail."""
        return None

    def check(self, value: Any, label: str, bindings: list[Binding], call: Call) -> list[Binding]:
        """The `bindings` that `value` fits, extended with the names that it binds."""
        return bindings


class Typed(Expectation):
    """An annotation with no shape in it. Instances of `classes` pass; typeguard checks the rest."""

    def __init__(self, annotation: Any, classes: tuple[type, ...], scope: dict[str, Any]) -> None:
        self.annotation, self.classes, self.scope = annotation, classes, scope
        self.name = annotation.__name__ if isinstance(annotation, type) else str(annotation)

    def key(self, value: Any) -> Any:
        if self.classes:
            return type(value)
        return None if self._type_error(value, "", None) is None else UNCACHED

    def check(self, value: Any, label: str, bindings: list[Binding], call: Call) -> list[Binding]:
        if self.classes and isinstance(value, self.classes):
            return bindings
        if torch.compiler.is_compiling():  # which cannot trace typeguard
            return _wrong_type(value, label, self.name, call) if self.classes else bindings
        error = self._type_error(value, f"{label} ({type(value).__name__})", call.owner)
        if error is None:
            return bindings
        if call.quiet:
            return []
        raise type(error)(f"{call.who}: {error}")

    def _type_error(self, value: Any, label: str, owner: type | None) -> Exception | None:
        from .typeguard_checks import type_error

        return type_error(value, self.annotation, label, self.scope, owner)


class Instance(Expectation):
    """An `isinstance` check for a class with fields, where typeguard would call back to us."""

    def __init__(self, cls: type) -> None:
        self.cls, self.name = cls, cls.__name__

    def key(self, value: Any) -> Any:
        return type(value)

    def check(self, value: Any, label: str, bindings: list[Binding], call: Call) -> list[Binding]:
        if isinstance(value, self.cls):
            return bindings
        return _wrong_type(value, label, self.name, call)


class Shaped(Expectation):
    """`Annotated[base, Shape(...)]`. Listeners hear the names in `labelled`."""

    def __init__(self, base: Expectation, shape: Annotation) -> None:
        self.base, self.pattern, self.dtypes = base, shape._pattern, shape._dtypes
        self.labelled = self.pattern
        self.references = [(name, parse(name, references=True)) for name in shape._references]

    def key(self, value: Any) -> Any:
        cls = type(value)
        if cls in _PLAIN_ARRAYS:
            return cls, value.shape, value.dtype
        return UNCACHED if hasattr(value, "shape") else cls

    def check(self, value: Any, label: str, bindings: list[Binding], call: Call) -> list[Binding]:
        bindings = self.base.check(value, label, bindings, call)
        if not bindings:
            return []
        if not hasattr(value, "shape"):
            return _wrong_type(value, label, "a tensor or an array", call)

        constraints = self.constraints(value, label, call)
        if isinstance(value, Spec):
            with required_of([value], call.who):
                outcomes = [extended(binding, constraints) for binding in bindings]
        else:
            outcomes = [extended(binding, constraints) for binding in bindings]
        allowed = [outcome for outcome in outcomes if outcome is not None]

        if allowed and self.has_dtype(value):
            if listeners:
                announce(value, self.labelled)
            return allowed
        if call.quiet:
            return []
        error = contradiction(bindings[0], constraints) if not allowed else None
        if error is None:
            error = self.dtype_error(value, label)
        raise error.within(call.who)

    def constraints(self, value: Any, label: str, call: Call) -> list[Constraint]:
        constraints = [
            Constraint("this call", (_size(n, call),), pattern) for n, pattern in self.references
        ]
        constraints.append(Constraint(label, tuple(value.shape), self.pattern))
        if not call.holder or not self.references:
            return constraints
        own = {  # Each instance has its own value for `{field}`.
            name: f"{{{call.holder}.{name[1:].removeprefix('self.')}" for name, _ in self.references
        }
        return [Constraint(c.label, c.shape, renamed(c.pattern, own)) for c in constraints]

    def has_dtype(self, value: Any) -> bool:
        return not self.dtypes or any(has_dtype(value.dtype, name) for name in self.dtypes)

    def dtype_error(self, value: Any, label: str) -> ShapeError:
        return wrong_dtype(label, value.dtype, *self.dtypes)

    def separate_run(self) -> None:
        """Make `*batch` another name than `batch`."""
        axes = [
            axis._replace(name=f"*{axis.name}") if axis.is_run and axis.name else axis
            for axis in self.pattern.axes
        ]
        self.pattern = Pattern(tuple(axes), self.pattern.run)


class OneOf(Expectation):
    """A union. Every member that fits is kept, until other values rule it out."""

    def __init__(self, arms: list[Expectation]) -> None:
        self.arms = arms

    def key(self, value: Any) -> Any:
        return None if value is None else tuple([arm.key(value) for arm in self.arms])

    def check(self, value: Any, label: str, bindings: list[Binding], call: Call) -> list[Binding]:
        quietly = call.quietly()
        allowed = [r for arm in self.arms for r in arm.check(value, label, bindings, quietly)]
        if allowed or call.quiet:
            return distinct(allowed)

        errors = []
        for arm in self.arms:
            try:
                arm.check(value, label, bindings, call)
            except Exception as error:
                errors.append(error)
        # A member that failed only on the shape is probably the one that was meant.
        near = [error for error in errors if isinstance(error, ShapeError)]
        if len(near) == 1:
            raise near[0]
        fact = f"{label} fits no member of its union"
        if near:
            raise ShapeError(fact).within(call.who, *[error.fact for error in near])
        reasons = [str(error).removeprefix(f"{call.who}: ") for error in errors]
        raise type(errors[0])("\n  ".join([f"{call.who}: {fact}", *reasons]))


class Each(Expectation):
    """A collection, or the values of a mapping. Iterators and data loaders are not consumed."""

    def __init__(self, kind: Typed, item: Expectation, keys: Expectation | None = None) -> None:
        self.kind, self.item, self.keys = kind, item, keys

    def key(self, value: Any) -> Any:
        if self.keys is not None and isinstance(value, Mapping):
            keys = frozenset(map(self.keys.key, value))
            return type(value), keys, frozenset(map(self.item.key, value.values()))
        if isinstance(value, _ITERATED):
            return type(value), frozenset(map(self.item.key, value))
        return type(value)

    def check(self, value: Any, label: str, bindings: list[Binding], call: Call) -> list[Binding]:
        bindings = self.kind.check(value, label, bindings, call)
        if bindings and self.keys is not None:
            for key, item in value.items():
                bindings = self.keys.check(key, f"a key of {label}", bindings, call)
                bindings = self.item.check(item, f"{label}[{key!r}]", bindings, call)
        elif bindings and isinstance(value, _ITERATED):
            for index, item in enumerate(value):
                bindings = self.item.check(item, f"{label}[{index}]", bindings, call)
        return bindings


class Fixed(Expectation):
    """A tuple of a known length, plain or named. `suffixes` label its items: `[0]`, `.hidden`."""

    def __init__(
        self, kind: Expectation, items: list[Expectation], suffixes: Sequence[str]
    ) -> None:
        self.kind, self.items, self.suffixes = kind, items, suffixes

    def key(self, value: Any) -> Any:
        if not isinstance(value, tuple) or len(value) != len(self.items):
            return type(value)
        return type(value), *[item.key(part) for item, part in zip(self.items, value, strict=True)]

    def check(self, value: Any, label: str, bindings: list[Binding], call: Call) -> list[Binding]:
        bindings = self.kind.check(value, label, bindings, call)
        if not bindings:
            return []
        if len(value) != len(self.items):
            return _refuse(f"{label} has {len(value)} items, expected {len(self.items)}", call)
        for item, part, suffix in zip(self.items, value, self.suffixes, strict=True):
            bindings = item.check(part, label + suffix, bindings, call)
        return bindings


class Record(Expectation):
    """A `TypedDict`."""

    def __init__(self, fields: dict[str, Expectation], required: Sequence[str]) -> None:
        self.fields, self.required = fields, required

    def key(self, value: Any) -> Any:
        if not isinstance(value, dict) or not value.keys() <= self.fields.keys():
            return UNCACHED
        return tuple([(name, self.fields[name].key(item)) for name, item in value.items()])

    def check(self, value: Any, label: str, bindings: list[Binding], call: Call) -> list[Binding]:
        if not isinstance(value, dict):
            return _wrong_type(value, label, "dict", call)
        for name in self.required:
            if name not in value:
                return _refuse(f"{label} lacks the key {name!r}", call)
        for name, item in value.items():
            if name not in self.fields:
                return _refuse(f"{label} has the unexpected key {name!r}", call)
            bindings = self.fields[name].check(item, f"{label}[{name!r}]", bindings, call)
        return bindings


class Fields(Expectation):
    """A dataclass, of whose fields only those with a shape are checked.

    Unless `shares_names`, the fields must agree with each other, and not with the rest of the call.
    """

    def __init__(
        self,
        cls: type,
        fields: dict[str, Expectation],
        references: list[str],
        expressions: list[Expression],
        shares_names: bool,
    ) -> None:
        self.kind, self.fields = Instance(cls), fields
        self.expressions, self.shares_names = expressions, shares_names
        self.paths = {name: name[1:-1].removeprefix("self.").split(".") for name in references}

    def key(self, value: Any) -> Any:
        keys = [
            field.key(getattr(value, name)) if hasattr(value, name) else ...
            for name, field in self.fields.items()
        ]
        sizes = self._references(value).values()
        return type(value), *keys, *[size if type(size) is int else UNCACHED for size in sizes]

    def check(self, value: Any, label: str, bindings: list[Binding], call: Call) -> list[Binding]:
        bindings = self.kind.check(value, label, bindings, call)
        inside = Call(call.who, self._references(value), self.kind.cls, call.quiet, label)
        own = bindings if self.shares_names or not bindings else [Binding((), {})]
        for name, field in self.fields.items():
            if own and hasattr(value, name):
                own = field.check(getattr(value, name), f"{label}.{name}", own, inside)
        if self.shares_names or not own:
            return own
        require_all_bound(own[0])
        return bindings

    def _references(self, instance: Any) -> dict[str, Any]:
        found = {}
        for reference, path in self.paths.items():
            found[reference] = instance
            for attribute in path:
                found[reference] = getattr(found[reference], attribute, None)
        for each in self.expressions:
            values = [instance if n == "self" else getattr(instance, n, None) for n in each.names]
            found[each.text] = each.evaluate(values)
        return found


def _size(reference: str, call: Call) -> Any:
    size = call.references[reference]
    if not is_size(size):
        raise TypeError(f"{call.who}: {reference} must be an integer to be a size, not {size!r}")
    return size


def _wrong_type(value: Any, label: str, expected: str, call: Call) -> list[Binding]:
    return _refuse(f"{label} is of type {type(value).__name__}, expected {expected}", call)


def _refuse(fact: str, call: Call) -> list[Binding]:
    if call.quiet:
        return []
    if torch.compiler.is_compiling():
        raise TypeError(f"{call.who}: {fact}")
    from typeguard import TypeCheckError

    raise TypeCheckError(f"{call.who}: {fact}")
