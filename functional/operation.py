"""The decorator that gives a tensor function a shape rule and lets it run on symbols."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, cast

from torch import Tensor

from ..shapes.compiler import Function, with_own_code
from ..shapes.errors import ShapeError
from ..shapes.symbolic import Symbolic


def operation(rule: Callable[..., Any] | None = None) -> Callable[[Function], Function]:
    """Make a function of tensors one node of the graph when it is called on symbols.

    Args:
        rule: Takes the function's arguments, raises `ShapeError` if they do not fit, and returns
            the output's shape, or `rv.Spec`s. It also checks calls on tensors, so it reads only
            shapes and dtypes, and compares sizes with `agree`, `at_least` and `divisible`. Without
            a rule, the function's body is run on symbols to find the output.

    Examples:
        >>> @F.operation(lambda x: (*x.shape[:-1], 2 * x.shape[-1]))
        ... def both_signs(x):
        ...     return torch.cat([x, -x], -1)
        >>> both_signs(rv.Input("batch 4")).shape
        (batch, 8)
    """

    def decorate(function: Function) -> Function:
        name = function.__name__

        def call(*args: Any, **kwargs: Any) -> Any:
            if holds_symbolic(args) or (kwargs and holds_symbolic(kwargs.values())):
                return Symbolic.record(wrapper, args, kwargs)
            if rule is not None:
                try:
                    rule(*args, **kwargs)
                except ShapeError as error:
                    error.within(name)
                    raise
            return function(*args, **kwargs)

        wrapper = functools.wraps(function)(with_own_code(call, name))
        vars(wrapper)["shape_rule"] = rule
        return cast(Function, wrapper)

    return decorate


def holds_symbolic(values: Iterable[Any]) -> bool:
    """Whether a symbol or a named size is among `values`, or in their lists, tuples and dicts."""
    for value in values:
        if type(value) is Tensor:  # the usual case, and quicker to tell
            continue
        if isinstance(value, Symbolic):
            return True
        if isinstance(value, (list, tuple)):
            if holds_symbolic(value):
                return True
        elif isinstance(value, dict) and holds_symbolic(value.values()):
            return True
    return False
