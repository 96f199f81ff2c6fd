"""Checks on the arguments that the training functions and the callbacks share."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection
from numbers import Integral
from typing import ParamSpec, TypeVar

from torch import nn

from ..shapes.errors import unknown_name

P = ParamSpec("P")
T = TypeVar("T")

# Other libraries' arguments, with what takes their place.
_FOREIGN = {
    "x": "pass the data as one argument, (x, y)",
    "y": "pass the data as one argument, (x, y)",
    "validation_data": "pass validation=(inputs, targets)",
    "validation_split": "split the data yourself, and pass validation=(inputs, targets)",
    "verbose": "fit takes progress=True or False",
    "lr": "the optimizer holds it, as in optimizer=optimizers.adamw(1e-3)",
    "learning_rate": "the optimizer holds it, as in optimizer=optimizers.adamw(1e-3)",
    "class_weight": "the loss holds it, as in loss=functools.partial(F.cross_entropy, weight=...)",
    "criterion": "pass loss=",
}


def explains_misuse(function: Callable[P, T]) -> Callable[P, T]:
    """Raise a `TypeError` with a hint if `function` is given another library's arguments."""
    name, known = function.__name__, inspect.signature(function).parameters

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if len(args) > 2:
            data = "(x, y)" if "loss" in known else "(a, b)"
            raise TypeError(
                f"{name} takes the model and the data by position, but got {len(args)} arguments\n"
                f"  hint: group the data, as in {name}(model, {data}), and name the options"
            )
        for key in kwargs:
            if key in _FOREIGN:
                raise TypeError(f"{name} has no argument {key!r}\n  hint: {_FOREIGN[key]}")
            if key not in known:
                raise TypeError(f"{name}: {unknown_name('argument', key, known)}")
        return function(*args, **kwargs)

    return checked


def require_count(name: str, value: object, *, least: int = 1) -> None:
    """Refuse anything but an integer of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")


def require_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Refuse anything but one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise unknown_name(name, value, choices)


def require_module(model: object) -> None:
    """Refuse a model that is not an `nn.Module`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected the model to be an nn.Module, got {type(model).__name__}")
