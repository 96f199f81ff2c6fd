"""Checks and records the arguments of built-in transformations and schedules.

The recorded call, a `Recipe`, is used to print and pickle a transformation, to rebuild it with
another learning rate, and to tell whether one of torch's fused kernels can replace it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, wraps
from numbers import Real
from typing import Any, ParamSpec, TypeVar

from torch import Tensor

from .base import GradientTransformation, Recipe, with_own_cache

P = ParamSpec("P")
Made = TypeVar("Made")

_Range = tuple[str, Callable[[Any], bool]]
_DECAY: _Range = ("at least 0 and below 1", lambda x: 0 <= x < 1)
_FRACTION: _Range = ("from 0 to 1", lambda x: 0 <= x <= 1)
_NOT_NEGATIVE: _Range = ("at least 0", lambda x: x >= 0)
_POSITIVE: _Range = ("above 0", lambda x: x > 0)
_FINITE: _Range = ("finite", lambda x: abs(x) < float("inf"))

# An argument's name means the same in every function that has it.
_RANGES: dict[str, _Range] = {
    name: bounds
    for bounds, names in [
        (_DECAY, "b1 b2 beta adam_b1 adam_b2"),
        (_FRACTION, "decay rho momentum pct_start pct_final"),
        (_NOT_NEGATIVE, "eps epsilon eps_root eta max_delta min_norm min_scale decay_rate"),
        (_NOT_NEGATIVE, "initial_scale initial_accumulator_value max_consecutive_errors"),
        (_NOT_NEGATIVE, "transition_steps transition_begin warmup_steps ns_steps"),
        (_POSITIVE, "max_norm threshold clipping_threshold decay_steps"),
        (_POSITIVE, "div_factor final_div_factor"),
        (_FINITE, "learning_rate weight_decay step_size init_value peak_value end_value value"),
    ]
    for name in names.split()
}
_MAY_BE_SCHEDULED = ("learning_rate", "weight_decay")


def recorded(factory: Callable[P, Made]) -> Callable[P, Made]:
    """Make `factory` check its numeric arguments, and record the call in its result's `_recipe`."""
    # `inspect.signature` here would take a fifth of the time that importing the package does.
    names = factory.__code__.co_varnames[: factory.__code__.co_argcount]
    who = factory.__name__

    @wraps(factory)
    def make(*args: P.args, **kwargs: P.kwargs) -> Made:
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        for name, value in given.items():
            if name in _RANGES:
                _check(who, name, value)
        made: Any = factory(*args, **kwargs)
        parts = made._recipe.parts if made._recipe else None
        if isinstance(made, GradientTransformation):
            made = type(made)(made.init, with_own_cache(made.update))
        made._recipe = Recipe(make, given, parts)
        return made  # type: ignore[no-any-return]

    return make


def _check(who: str, name: str, value: Any) -> None:
    # Reading a tensor would synchronize with its device, and cannot be compiled.
    if value is None or isinstance(value, Tensor):
        return
    wording, holds = _RANGES[name]
    if isinstance(value, Real):
        if not holds(value):
            raise ValueError(f"{who}: {name} must be {wording}, got {value}")
    elif name not in _MAY_BE_SCHEDULED or not callable(value) or hasattr(value, "parameters"):
        hint = "; parameters go to as_optimizer" if name == "learning_rate" else ""
        raise TypeError(f"{who}: {name} must be a number, got {type(value).__name__}{hint}")


def factory_of(tx: GradientTransformation) -> Callable[..., Any] | None:
    """The built-in function that made `tx`, if one did."""
    return tx._recipe.factory if tx._recipe else None


def arguments(tx: GradientTransformation) -> dict[str, Any]:
    """The arguments that `tx` was made with, defaults included."""
    if tx._recipe is None or tx._recipe.given is None:
        return {}
    return {**_defaults(tx._recipe.factory), **tx._recipe.given}


@cache
def _defaults(factory: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters.values()
    return {p.name: p.default for p in parameters if p.default is not p.empty}


def remake(tx: GradientTransformation, changes: dict[str, Any]) -> GradientTransformation:
    """Make `tx` again with some arguments changed."""
    if not (tx._recipe and changes):
        return tx
    remade: GradientTransformation = tx._recipe.factory(**{**arguments(tx), **changes})
    return remade


def steps(tx: GradientTransformation, *, named: bool = False) -> list[GradientTransformation]:
    """Flatten nested chains into a list. With `named`, an optimizer such as `adam` is one step."""
    recipe = tx._recipe
    if recipe is None or recipe.parts is None or (named and recipe.given is not None):
        return [tx]
    return [step for part in recipe.parts for step in steps(part, named=named)]
