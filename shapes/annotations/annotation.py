"""The base class of `Shape`, and the switch that turns annotation checks off."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..dtypes import dtype_name
from ..patterns import PatternLike, names_of, parse


class Annotation:
    """A parsed pattern and dtypes. The checks import this, since `Shape` imports them."""

    __slots__ = ("_dtypes", "_pattern", "_references")

    def __init__(self, pattern: PatternLike, *, dtype: Any = None) -> None:
        parsed = parse(pattern, references=True)
        if dtype is not None and parsed.dtype is not None:
            raise ValueError(f"{pattern!r} has a dtype already; leave out that one or dtype=")
        dtype = parsed.dtype if dtype is None else dtype
        options = dtype if isinstance(dtype, tuple | list) else [] if dtype is None else [dtype]
        names = [name for axis in parsed.axes for name in (axis.name, *names_of(axis.size)) if name]

        self._pattern = parsed._replace(dtype=None)
        self._dtypes = tuple(dtype_name(option) for option in options)
        self._references = tuple(dict.fromkeys(name for name in names if name.startswith("{")))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Annotation):
            return NotImplemented
        return (self._pattern, self._dtypes) == (other._pattern, other._dtypes)

    def __hash__(self) -> int:
        return hash((self._pattern, self._dtypes))

    def __repr__(self) -> str:
        text = " ".join(f"{axis.text or axis.size}" for axis in self._pattern.axes)
        dtype = self._dtypes[0] if len(self._dtypes) == 1 else self._dtypes
        return f"Shape({text!r}, dtype={dtype!r})" if dtype else f"Shape({text!r})"


class _Switch(threading.local):
    def __init__(self, on: bool) -> None:
        self.on = on  # torch 2.11 would compile in a class default, not the thread's value


switch = _Switch(os.environ.get("RANVIER_CHECKS", "").lower() not in ("0", "false", "no", "off"))


@contextmanager
def checks(enabled: bool) -> Iterator[None]:
    """Switch annotation checks on or off in this thread, for the length of a block.

    `RANVIER_CHECKS=0` in the environment starts every thread with them off. Assertions and a
    model's input check always run.

    Examples:
        >>> @rv.checked
        ... def double(n: int):
        ...     return 2 * n
        >>> with rv.checks(False):
        ...     double("ab")
        'abab'
    """
    if not isinstance(enabled, bool):
        raise TypeError(f"checks takes True or False, not {enabled!r}")
    before, switch.on = switch.on, enabled
    try:
        yield
    finally:
        switch.on = before
