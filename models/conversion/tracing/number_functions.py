"""Versions of `len`, `int`, `float` and `math.sqrt` that keep a named size named.

Python's own must return a plain number. So when one of them stops a trace, it is replaced in the
globals of the file that called it, for the traces that follow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from .sizes import PlainNumber, TracedFloat, TracedInt, TracedNumber


class _LikeItsBase(type):
    """Keeps `isinstance(x, int)` true where `int` has been replaced."""

    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, int | TracedInt if cls is _Int else float | TracedFloat)


class _Int(int, metaclass=_LikeItsBase):
    def __new__(cls, x: Any = 0, *args: Any, **kwargs: Any) -> Any:
        return math.trunc(x) if isinstance(x, TracedNumber) else int(x, *args, **kwargs)


class _Float(float, metaclass=_LikeItsBase):
    def __new__(cls, x: Any = 0.0) -> Any:
        return x * 1.0 if isinstance(x, TracedNumber) else float(x)


def _len(x: Any) -> Any:
    return x.shape[0] if isinstance(x, Tensor) and x.ndim else len(x)


def _sqrt(x: Any) -> Any:
    return x.sqrt() if isinstance(x, TracedNumber) else math.sqrt(x)


def _pow(x: Any, y: Any) -> Any:
    is_named = isinstance(x, TracedNumber) or isinstance(y, TracedNumber)
    return (x * 1.0) ** y if is_named else math.pow(x, y)


_MATH = SimpleNamespace(**vars(math) | {"sqrt": _sqrt, "pow": _pow})
# By the method through which they ask for a plain number.
_REPLACEMENTS: dict[str, list[tuple[Any, Any]]] = {
    "__len__": [(len, _len)],
    "__int__": [(int, _Int)],
    "__float__": [(float, _Float), (math, _MATH), (math.sqrt, _sqrt), (math.pow, _pow)],
}


class NumberFunctions:
    """The functions to replace, in each file."""

    def __init__(self) -> None:
        self._replaced: dict[tuple[int, str], tuple[dict[str, Any], Any]] = {}

    def add(self, error: PlainNumber) -> bool:
        """Replace those that may have raised `error`. Returns False if none is new."""
        frame, count = error.frame, len(self._replaced)
        for name in frame.f_code.co_names:
            function = frame.f_globals.get(name, frame.f_builtins.get(name))
            for original, replacement in _REPLACEMENTS.get(error.method, ()):
                if function is original:
                    self._replaced[id(frame.f_globals), name] = frame.f_globals, replacement
        return len(self._replaced) > count

    @contextmanager
    def replaced(self) -> Iterator[None]:
        before = [(names, key, names.get(key)) for (_, key), (names, _) in self._replaced.items()]
        for (_, key), (names, replacement) in self._replaced.items():
            names[key] = replacement
        try:
            yield
        finally:
            for names, key, original in before:
                if original is None:  # a builtin
                    del names[key]
                else:
                    names[key] = original
