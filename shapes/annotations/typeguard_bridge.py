"""Makes `typeguard.typechecked` check shapes. It is imported when the first `Shape` is made."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable
from types import UnionType
from typing import Annotated, Any, Union, get_args, get_origin

import typeguard
from typeguard import TypeCheckError, TypeCheckMemo

from ..errors import ShapeError
from .annotation import Annotation, switch
from .bindings import Binding
from .expectations import Call, Expectation, Typed
from .type_hints import Translator, is_named

_WHO = "typechecked"


class ShapeCheckError(ShapeError, TypeCheckError):
    """A `ShapeError` that typeguard also treats as its own, and so passes to its callbacks."""

    def append_path_element(self, element: str) -> None:
        self.who = f"{self.who} of {element}" if self.who else element


class _Locals(dict[str, Any]):
    """Holds a call's state as the `locals` of typeguard's memo, which takes no new attributes."""

    def __init__(self, variables: dict[str, Any]) -> None:
        super().__init__(variables)
        self.bindings = [Binding((), {})]
        self.seen: set[str] = set()

    def name_of(self, value: Any) -> str:
        """The argument that holds `value`. typeguard checks them in order, and does not say."""
        for name, held in self.items():
            if held is value and name not in self.seen:
                self.seen.add(name)
                return name
        return "the value"


def register() -> None:
    """Have `typeguard.typechecked` hand over every annotation that holds a `Shape`."""
    if _lookup not in typeguard.checker_lookup_functions:
        typeguard.checker_lookup_functions.insert(0, _lookup)


def _lookup(
    origin: Any, args: tuple[Any, ...], extras: tuple[Any, ...]
) -> Callable[..., None] | None:
    # Whole unions and containers are taken, because typeguard would check only a first item,
    # and would keep the names bound by a union member that then failed.
    if not switch.on or not _holds_shape((origin, *args, *extras)):
        return None
    try:
        hint = (Union if origin is UnionType else origin)[args] if args else origin
    except TypeError:
        return None
    translator = Translator({}, jaxtyping=False)
    expectation = translator.expect(Annotated[hint, *extras] if extras else hint)
    if isinstance(expectation, Typed):  # such as a `Callable`, whose shapes only document it
        return None
    return functools.partial(_check, expectation, list(translator.references), translator.scope)


def _holds_shape(parts: tuple[Any, ...]) -> bool:
    return any(
        isinstance(part, Annotation)
        or _holds_shape(get_args(part))
        or (is_named(part) and _defines_shape(get_origin(part) or part))
        for part in parts
    )


@functools.lru_cache(maxsize=1024)
def _defines_shape(named: Any) -> bool:
    """Whether an alias or a class has a shape inside. If not, typeguard checks it."""
    translator = Translator({}, jaxtyping=False)
    with contextlib.suppress(NameError, AttributeError, TypeError, SyntaxError):
        translator.expect(named)
        return bool(translator.shapes)
    return False


def _check(
    expectation: Expectation,
    references: list[str],
    scope: dict[str, Any],
    value: Any,
    origin: Any,
    args: tuple[Any, ...],
    memo: TypeCheckMemo,
) -> None:
    if not isinstance(memo.locals, _Locals):
        memo.locals = _Locals(memo.locals)
    state = memo.locals
    scope.update(memo.globals, **state)
    call = Call(_WHO, {name: _follow(name, state) for name in references}, memo.self_type)
    try:
        state.bindings = expectation.check(value, state.name_of(value), state.bindings, call)
    except ShapeError as error:
        raise ShapeCheckError(error.fact, hint=error.hint).within(None, *error.history) from None
    except TypeCheckError as error:
        raise TypeCheckError(f"is wrong: {str(error).removeprefix(f'{_WHO}: ')}") from None


def _follow(reference: str, variables: dict[str, Any]) -> Any:
    root, _, path = reference[1:-1].partition(".")
    if root not in variables:
        raise NameError(f"the shape refers to {reference}, but there is no argument {root!r}")
    return operator.attrgetter(path)(variables[root]) if path else variables[root]
