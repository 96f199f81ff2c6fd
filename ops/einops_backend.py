"""Lets einops take symbols. It turns a pattern into torch's operators, which are recorded as usual.

So a model holds no call of einops, and its saved file opens where einops is not installed.
"""

import functools
import sys
from collections.abc import Sequence
from types import FrameType
from typing import Any

from ..functional.einops_patterns import Side, check_input, input_axes
from ..functional.operation import operation
from ..shapes.errors import ShapeError
from ..shapes.spec import Spec
from ..shapes.symbolic import Symbolic


def register_with_einops() -> None:
    """Define the backend, if the program has imported einops."""
    base = getattr(sys.modules.get("einops._backends"), "TorchBackend", None)
    if base is not None:
        _subclass(base)


@functools.cache
def _subclass(base: type) -> type:
    return type("SymbolBackend", (_Backend, base), {})  # einops looks among the subclasses


class _Backend:
    """What differs from einops' backend for tensors. Einops checks only sizes that are numbers."""

    framework_name = "ranvier"

    def is_appropriate_type(self, x: Any) -> bool:
        return isinstance(x, Spec) and isinstance(x, Symbolic)

    def shape(self, x: Any) -> Sequence[Any]:
        if call := _pattern_call(sys._getframe(1), x):
            einops(x, *call)
            return list(x.shape)  # which is not hashable, so that einops' cache keeps no symbol
        return tuple(x.shape)

    def reshape(self, x: Any, shape: Sequence[Any]) -> Any:
        """Split the input an axis at a time, so that each has a requirement of its own."""
        if call := _pattern_call(sys._getframe(2), x):
            x = _split(x, *input_axes(*call, x.ndim))
        return x if x.shape == tuple(shape) else x.reshape(shape)


def _pattern_call(frame: FrameType, x: Any) -> tuple[str, dict[str, Any]] | None:
    """The pattern and the sizes, if `frame` is a `rearrange`, `reduce` or `repeat` of `x`.

    Einops does not show them to a backend. All three functions run in its `reduce`.
    """
    if frame.f_code.co_name != "reduce" or frame.f_locals.get("tensor") is not x:
        return None
    return frame.f_locals["pattern"], frame.f_locals["axes_lengths"]


def _fits(x: Any, pattern: str, sizes: dict[str, Any]) -> Any:
    try:
        left, known = input_axes(pattern, sizes, x.ndim)
    except ValueError:
        return x.shape  # einops says what is wrong with the pattern
    try:
        check_input(x, pattern, left, known)
    except ShapeError as error:
        error.within(None, *[f"in {pattern!r}"] * (pattern not in error.fact))
        raise
    return x.shape


@operation(_fits)
def einops(x: Any, pattern: str, sizes: dict[str, Any]) -> Any:
    """Checks `x` against a pattern, as a call of its own, so that a mistake gets its history."""
    return x


def _split(x: Any, left: Side, sizes: dict[str, Any]) -> Any:
    for axis, group in reversed(list(enumerate(left))):
        if len(group) > 1:
            x = x.unflatten(axis, [sizes.get(name, -1) for name in group])
    return x
