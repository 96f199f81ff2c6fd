"""Checks calls against a function's annotations, and caches the calls that passed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from inspect import Parameter
from types import FrameType
from typing import Any, NamedTuple, Unpack, get_args, get_origin

from ..axis_names import listeners
from ..errors import unknown_name
from ..signatures import signature_of
from .bindings import Binding, require_all_bound
from .expectations import UNCACHED, Call, Expectation
from .expressions import Expression
from .forward_references import defining_frames, hints_of, is_postponed, names_own_class, scope_of
from .type_hints import Translator

_CACHE_SIZE = 1024
_NO_POSITION = 1 << 30
_ABSENT: Any = Parameter.empty  # torch 2.11 cannot compile a comparison with an `object()`

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Slot(NamedTuple):
    """A parameter, and where a call puts its value. `stars` is 1 for `*args`, 2 for `**kwargs`."""

    name: str
    position: int = _NO_POSITION
    keyword: str | None = None
    default: Any = _ABSENT
    stars: int = 0


# Expressions, each with the parameters that it reads.
Inputs = list[tuple[Expression, list[Slot]]]


class PassedCall(NamedTuple):
    """The sizes bound by arguments that passed, and the cache keys of results that passed too."""

    bindings: list[Binding]
    references: dict[str, Any]
    results: set[Any]


class Contract:
    """Checks the calls of a function, or the instances of a dataclass, given as `self, **fields`.

    `torch.compile` traces `check_arguments` and `check_result`. Eager code calls their `_cached`
    forms.
    """

    def __init__(self, target: Any, owner: type | None = None) -> None:
        self.target, self.owner = target, owner
        self.who = target.__qualname__.rpartition("<locals>.")[2]
        self.frames = defining_frames(target)
        self.resolved = False
        self.passed: dict[Any, PassedCall] = {}
        # Parse now, to report a bad pattern where it is written. Names in postponed annotations are
        # looked up again at the first call: they may come later, or a notebook may redefine them.
        with contextlib.suppress(NameError):
            if not names_own_class(target) and self._read(self.frames) and not is_postponed(target):
                self.resolved, self.frames = True, []

    def resolve(self) -> None:
        """Read the annotations a final time, and release the frames that define their names."""
        frames = self.frames
        if not self.resolved:
            self._read(frames)
            self.resolved, self.frames = True, []

    def _read(self, frames: list[FrameType]) -> bool:
        """Read the annotations, and say whether every name in them was found."""
        scope = scope_of(self.target, frames, self.owner)
        hints = hints_of(self.target, scope, self.who)
        slots = {slot.name: slot for slot in _slots(self.target, hints)}
        translator = Translator(scope, self.target, jaxtyping=True)

        self.keywords = frozenset(slot.keyword for slot in slots.values())
        self.expected = [
            (slot, translator.expect(_gathered(hints[name], slot.stars)))
            for name, slot in slots.items()
            if name in hints
        ]
        self.keyed = [
            (_NO_POSITION if slot.stars else slot.position, slot, expectation.key)
            for slot, expectation in self.expected
        ]
        # jaxtyping evaluates the braces of a result after the call, which may have changed them.
        self.expressions, translator.expressions = self._inputs(translator.expressions, slots), []
        self.result: Expectation = translator.expect(hints.get("return", Any))
        self.result_expressions = self._inputs(translator.expressions, slots)
        self.references = [self._path(name, slots) for name in translator.references]
        translator.finish()
        return not translator.unresolved

    def check_arguments_cached(self, args: Arguments, kwargs: Keywords) -> PassedCall:
        """Check the arguments, unless some with the same types and shapes have passed."""
        if not self.resolved:
            self.resolve()
        if listeners:
            return self.check_arguments(args, kwargs)
        count, keys = len(args), []
        try:
            for position, slot, key_of in self.keyed:
                if position < count:
                    keys.append(key_of(args[position]))
                else:
                    value = self._value(slot, args, kwargs)
                    keys.append(value if value is _ABSENT else key_of(value))
            if self.references or self.expressions:
                keys += _keys_of_sizes(self._follow_references(args, kwargs).values())
            key = tuple(keys)
            passed = self.passed.get(key)
        except TypeError:  # a key that cannot be hashed: see UNCACHED
            passed = key = None
        if passed is None:
            passed = self.check_arguments(args, kwargs)
            if len(self.passed) >= _CACHE_SIZE:
                self.passed.clear()
            if key is not None:
                self.passed[key] = passed
        return passed

    def check_result_cached(
        self, passed: PassedCall, args: Arguments, kwargs: Keywords, result: Any
    ) -> None:
        """Check the result, unless one of the same types and shapes passed with these arguments."""
        try:
            key = self.result.key(result)
            if self.result_expressions:
                sizes = self._evaluate(self.result_expressions, args, kwargs).values()
                key = key, *_keys_of_sizes(sizes)
            if key in passed.results:
                return
        except TypeError:
            key = UNCACHED
        self.check_result(passed, args, kwargs, result)
        if key is not UNCACHED and len(passed.results) < 64:
            passed.results.add(key)

    def check_arguments(self, args: Arguments, kwargs: Keywords) -> PassedCall:
        references = self._follow_references(args, kwargs)
        call = Call(self.who, references, _owner(args))
        bindings = [Binding((), {})]
        for slot, expectation in self.expected:
            value = self._value(slot, args, kwargs)
            if value is not _ABSENT:
                bindings = expectation.check(value, slot.name, bindings, call)
        return PassedCall(bindings, references, set())

    def check_result(
        self, passed: PassedCall, args: Arguments, kwargs: Keywords, result: Any
    ) -> None:
        if result is not NotImplemented:
            values = self._evaluate(self.result_expressions, args, kwargs)
            call = Call(self.who, {**passed.references, **values}, _owner(args))
            require_all_bound(self.result.check(result, "the result", passed.bindings, call)[0])

    def _value(self, slot: Slot, args: Arguments, kwargs: Keywords) -> Any:
        if slot.stars == 1:
            return args[slot.position :]
        if slot.stars == 2:
            return {name: value for name, value in kwargs.items() if name not in self.keywords}
        if slot.position < len(args):
            return args[slot.position]
        return _ABSENT if slot.keyword is None else kwargs.get(slot.keyword, _ABSENT)

    def _path(self, reference: str, slots: dict[str, Slot]) -> tuple[str, Slot, list[str]]:
        root, *attributes = reference[1:-1].split(".")
        return reference, self._slot(root, reference, slots), attributes

    def _inputs(self, expressions: list[Expression], slots: dict[str, Slot]) -> Inputs:
        return [
            (each, [self._slot(name, f"{{{each.text}}}", slots) for name in each.names])
            for each in dict.fromkeys(expressions)
        ]

    def _slot(self, name: str, reference: str, slots: dict[str, Slot]) -> Slot:
        if name not in slots:
            problem = unknown_name("argument", name, slots)
            raise ValueError(f"{self.who}: a shape refers to {reference}: {problem}")
        return slots[name]

    def _value_or_default(self, slot: Slot, args: Arguments, kwargs: Keywords) -> Any:
        value = self._value(slot, args, kwargs)
        value = slot.default if value is _ABSENT else value
        if value is _ABSENT:
            raise TypeError(f"{self.who}() is missing the argument {slot.name!r}")
        return value

    def _evaluate(self, inputs: Inputs, args: Arguments, kwargs: Keywords) -> dict[str, Any]:
        return {
            each.text: each.evaluate([self._value_or_default(slot, args, kwargs) for slot in slots])
            for each, slots in inputs
        }

    def _follow_references(self, args: Arguments, kwargs: Keywords) -> dict[str, Any]:
        found = self._evaluate(self.expressions, args, kwargs) if self.expressions else {}
        for reference, slot, attributes in self.references:
            value = self._value_or_default(slot, args, kwargs)
            for attribute in attributes:
                owner, value = value, getattr(value, attribute, _ABSENT)
                if value is _ABSENT:
                    raise AttributeError(
                        f"{self.who}: a shape refers to {reference}, but "
                        f"{type(owner).__name__} has no attribute {attribute!r}"
                    )
            found[reference] = value
        return found


def _keys_of_sizes(sizes: Iterable[Any]) -> list[Any]:
    return [size if type(size) is int or size is None else UNCACHED for size in sizes]


def _slots(target: Any, hints: dict[str, Any]) -> list[Slot]:
    if isinstance(target, type):
        return [Slot("self", 0), *[Slot(name, keyword=name) for name in hints]]
    slots = []
    for index, (name, parameter) in enumerate(signature_of(target).parameters.items()):
        kind = parameter.kind
        stars = (kind is Parameter.VAR_POSITIONAL) + 2 * (kind is Parameter.VAR_KEYWORD)
        position = _NO_POSITION if kind is Parameter.KEYWORD_ONLY else index
        keyword = None if stars or kind is Parameter.POSITIONAL_ONLY else name
        slots.append(Slot(name, position, keyword, parameter.default, stars))
    return slots


def _gathered(hint: Any, stars: int) -> Any:
    """The annotation of `*args` or `**kwargs` is that of each item, unless it is unpacked."""
    if not stars:
        return hint
    if get_origin(hint) is Unpack:
        return get_args(hint)[0]
    return tuple[hint, ...] if stars == 1 else dict[str, hint]


def _owner(args: Arguments) -> type | None:
    """What `Self` stands for."""
    if not args:
        return None
    return args[0] if isinstance(args[0], type) else type(args[0])
