"""Evaluates postponed annotations in the scope where they were written."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import typing
from collections.abc import Iterable
from types import FrameType, SimpleNamespace
from typing import Any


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


def scope_of(target: Any, frames: list[FrameType]) -> dict[str, Any]:
    """Every name that `target`'s annotations can see."""
    target = inspect.unwrap(target)
    module = getattr(sys.modules.get(target.__module__), "__dict__", {})
    scope = dict(getattr(target, "__globals__", module))
    for frame in frames:
        # A method called `list` or `float` must not hide the type from its class's annotations.
        for name, value in frame.f_locals.items():
            is_method = (
                inspect.isfunction(value)
                and value.__qualname__ == f"{frame.f_code.co_qualname}.{name}"
            )
            if not is_method and not isinstance(value, property):
                scope[name] = value
    if isinstance(target, type):
        scope[target.__name__] = target
    scope.update(
        {variable.__name__: variable for variable in getattr(target, "__type_params__", ())}
    )
    return scope


def hints_of(target: Any, scope: dict[str, Any], who: str) -> dict[str, Any]:
    """The annotations of a function, or of a dataclass's fields.

    Raises:
        NameError: If one uses a name that does not exist, or does not exist yet.
    """
    hints: dict[str, Any] = {}
    for name, annotation in _written(target).items():
        holder = SimpleNamespace(__annotations__={name: annotation})
        try:
            hints |= typing.get_type_hints(holder, _home(target, name), scope, include_extras=True)
        except (NameError, AttributeError) as error:
            raise NameError(
                f"{who}: cannot resolve the annotation of {name}, {annotation!r}: {error}. "
                "A checked annotation needs its names at run time, not only under TYPE_CHECKING."
            ) from error
    return hints


def is_postponed(target: Any) -> bool:
    """Whether any of `target`'s annotations holds text that is yet to be evaluated."""
    return _holds_text(_written(target).values())


def _holds_text(parts: Iterable[Any]) -> bool:
    return any(
        isinstance(part, str | typing.ForwardRef) or _holds_text(typing.get_args(part))
        for part in parts
    )


def _written(target: Any) -> dict[str, Any]:
    if isinstance(target, type):
        return {field.name: field.type for field in dataclasses.fields(target)}
    return dict(target.__annotations__)


def _home(target: Any, name: str) -> dict[str, Any]:
    """The globals of the module in which a dataclass's field, perhaps inherited, was declared."""
    for base in getattr(target, "__mro__", ()):
        if name in inspect.get_annotations(base):
            return getattr(sys.modules.get(base.__module__), "__dict__", {})
    return {}
