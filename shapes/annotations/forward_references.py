"""Evaluates postponed annotations in the scope where they were written."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import typing
from collections.abc import Iterable
from types import FrameType, SimpleNamespace
from typing import Any

from ..signatures import annotations_of


def defining_frames(target: Any) -> list[FrameType]:
    """The running functions and class bodies around `target`, outermost first."""
    target = inspect.unwrap(target)
    frames: list[FrameType] = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        name = frame.f_code.co_qualname
        encloses = name == "<module>" or target.__qualname__.startswith(f"{name}.")
        if encloses and frame.f_globals.get("__name__", "builtins") == target.__module__:
            frames.insert(0, frame)
        frame = frame.f_back
    return frames


def scope_of(target: Any, frames: list[FrameType], owner: type | None) -> dict[str, Any]:
    """Every name that `target`'s annotations can see. `owner` is its class, once that is made."""
    target = inspect.unwrap(target)
    scope = dict(getattr(target, "__globals__", _globals_of(target)))
    for frame in frames:
        scope |= _by_name(frame.f_locals.get("__type_params__", ()))
        # A method called `list` or `float` must not hide the type from its class's annotations.
        for name, value in frame.f_locals.items():
            is_method = (
                inspect.isfunction(value)
                and value.__qualname__ == f"{frame.f_code.co_qualname}.{name}"
            )
            if not is_method and not isinstance(value, property):
                scope[name] = value
    cls = target if isinstance(target, type) else owner
    if cls is not None:
        scope |= _class_names(cls)
    return scope | _by_name(getattr(target, "__type_params__", ()))


def scope_for(definition: Any, scope: dict[str, Any]) -> dict[str, Any]:
    """The names that a class or `TypeVar` can see, given those of an annotation that uses it."""
    if definition.__module__ != scope.get("__name__"):
        scope = scope | _globals_of(definition)
    return scope | _class_names(definition) if isinstance(definition, type) else scope


def evaluated(annotation: Any, scope: dict[str, Any]) -> Any:
    """`annotation` with any strings in it evaluated."""
    holder = SimpleNamespace(__annotations__={"hint": annotation})
    return typing.get_type_hints(holder, {}, scope, include_extras=True)["hint"]


def field_hint(cls: type, field: dataclasses.Field[Any], scope: dict[str, Any]) -> Any:
    """The annotation of a dataclass's field, evaluated where it was declared."""
    home = next((base for base in cls.__mro__ if field.name in annotations_of(base)), cls)
    return evaluated(field.type, scope_for(home, scope))


def hints_of(target: Any, scope: dict[str, Any], who: str) -> dict[str, Any]:
    """The annotations of a function, or of a dataclass's fields.

    Raises:
        NameError: If one uses a name that does not exist, or does not exist yet.
    """
    hints: dict[str, Any] = {}
    fields = getattr(target, "__dataclass_fields__", {})
    for name, annotation in _written(target).items():
        try:
            if isinstance(target, type):
                hints[name] = field_hint(target, fields[name], scope)
            else:
                hints[name] = evaluated(annotation, scope)
        except (NameError, AttributeError) as error:
            raise NameError(
                f"{who}: cannot resolve the annotation of {name}, {annotation!r}: {error}. "
                "A checked annotation needs its names at run time, not only under TYPE_CHECKING."
            ) from error
    return hints


def is_postponed(target: Any) -> bool:
    """Whether any of `target`'s annotations contains a string or a `ForwardRef`."""
    return _holds_text(_written(target).values())


def names_own_class(target: Any) -> bool:
    """Whether a method's annotations, which Python 3.14 has yet to evaluate, name its class.

    Evaluated before the class is made, they could find an older class of that name in a notebook.
    """
    target = inspect.unwrap(target)
    code = getattr(getattr(target, "__annotate__", None), "__code__", None)
    classes = target.__qualname__.rpartition("<locals>.")[2].split(".")[:-1]
    return code is not None and not {*code.co_names, *code.co_freevars}.isdisjoint(classes)


def _holds_text(parts: Iterable[Any]) -> bool:
    return any(
        isinstance(part, str | typing.ForwardRef) or _holds_text(typing.get_args(part))
        for part in parts
    )


def _written(target: Any) -> dict[str, Any]:
    if isinstance(target, type):
        return {field.name: field.type for field in dataclasses.fields(target)}
    return annotations_of(target)


def _globals_of(definition: Any) -> dict[str, Any]:
    return getattr(sys.modules.get(definition.__module__), "__dict__", {})


def _class_names(cls: type) -> dict[str, Any]:
    """A class's own name, its type parameters, and the types and aliases in its body."""
    fields = annotations_of(cls).keys() if dataclasses.is_dataclass(cls) else ()
    types = {
        name: value
        for name, value in vars(cls).items()
        if name not in fields
        and (
            isinstance(value, type)
            or typing.get_origin(value)
            or type(value).__name__ == "TypeAliasType"
        )
    }
    return {cls.__name__: cls} | _by_name(getattr(cls, "__type_params__", ())) | types


def _by_name(variables: Iterable[Any]) -> dict[str, Any]:
    return {variable.__name__: variable for variable in variables}
