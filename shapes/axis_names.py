"""Passes the axis names from a matched pattern to listeners, such as the watcher."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from .patterns import Pattern

listeners: list[Callable[[torch.Tensor, Sequence[str | None]], None]] = []


def announce(value: Any, pattern: Pattern) -> None:
    """Give each listener one name, or None, for each axis of a tensor that matched `pattern`."""
    if not isinstance(value, torch.Tensor) or torch.compiler.is_compiling():
        return
    names = [axis.name for axis in pattern.axes]
    if pattern.run is not None:
        names[pattern.run : pattern.run + 1] = [None] * (value.ndim - len(names) + 1)
    for listener in listeners:
        listener(value, names)
