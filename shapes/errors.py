"""The one exception for shape mistakes, and the wording that messages share."""

from __future__ import annotations

import difflib
from collections.abc import Iterable, Sequence
from typing import Any, Self, cast

import torch

from .compiler import OLD_COMPILER


class ShapeError(ValueError):
    """A tensor's shape or dtype is not what an operation needs.

    A shape rule raises it with a short message. Ranvier adds the layer and the source line.

    Args:
        fact: What was expected and what was found.
        who: The function, layer or operation to name in the message.
        hint: The likely fix.
        blame: `(tensor, axis)` pairs at fault. On symbols, the message says where each came from.

    Examples:
        >>> print(rv.ShapeError("expected 3 channels, got 1", who="stem", hint="repeat it"))
        stem: expected 3 channels, got 1
          hint: repeat it
    """

    if OLD_COMPILER:

        def __new__(cls, *args: Any, **kwargs: Any) -> Self:
            if cls is not ShapeError or not torch.compiler.is_dynamo_compiling():
                return cast(Self, TracedShapeError.__new__(cls, *args))
            error = TracedShapeError(*args)
            ShapeError.__init__(error, *args, **kwargs)
            return cast(Self, error)

    def __init__(
        self,
        fact: str,
        *,
        who: str | None = None,
        hint: str | None = None,
        blame: Sequence[tuple[Any, int]] = (),
    ) -> None:
        # No super().__init__(): __new__ has stored the fact, and torch.compile cannot trace it.
        self.fact = fact
        self.who = who
        self.hint = hint
        self.blame = blame
        self.history: list[str] = []
        self.located = False

    def within(self, who: str | None, *history: str) -> ShapeError:
        """Set the name that starts the message, add lines of context, and return this error."""
        self.who = who or self.who
        self.history += history
        return self

    def __str__(self) -> str:
        lines = [f"{self.who}: {self.fact}" if self.who else self.fact, *self.history]
        text = "\n  ".join([*lines, f"hint: {self.hint}"] if self.hint else lines)
        return "\n".join([printable(line) for line in text.split("\n")])

    def __reduce__(self) -> tuple[Any, ...]:
        # The blamed tensors stay behind when an error crosses to another process.
        return type(self), (self.fact,), {**vars(self), "blame": ()}


class TracedShapeError(ShapeError):
    """The class of a `ShapeError` raised under `torch.compile` before torch 2.13.

    That compiler reports only the arguments of a built-in `__init__`, and it can call neither of
    these two methods through `super()`.
    """

    __new__ = ValueError.__new__  # type: ignore[assignment]
    __init__ = object.__init__  # unlike ValueError's, it ignores keyword arguments


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that it is safe to print to a terminal."""
    return "".join([c if c.isprintable() else repr(c)[1:-1] for c in text])


def format_shape(shape: Iterable[Any]) -> str:
    """Print a shape as a Python tuple: `(batch, 3)`, `(6,)`."""
    sizes = [f"{size}" for size in shape]
    return f"({sizes[0]},)" if len(sizes) == 1 else f"({', '.join(sizes)})"


def format_dtype(dtype: object) -> str:
    """Print a dtype without its module: `float32`."""
    return str(dtype).removeprefix("torch.")


def move_axis_hint(rank: int, source: int, destination: int) -> str:
    """The hint for an input that has the expected size on axis `source`, not on `destination`."""
    source, destination = source % rank, destination % rank
    order = [axis for axis in range(rank) if axis != source]
    order.insert(destination, source)
    permute = f".permute{format_shape(order)}"
    if source == rank - 1:
        return f"it looks channels-last; move the channels to axis {destination} with {permute}"
    if (source, destination) == (1, rank - 1):
        return f"it looks channels-first; move the channels last with {permute}"
    return f"axis {source} has the expected size; move it to axis {destination} with {permute}"


def unknown_name(kind: str, name: object, known: Iterable[str]) -> ValueError:
    """Make the error for a name that is not among `known`, with the nearest that are."""
    names = sorted(known)
    nearest = difflib.get_close_matches(str(name).lower(), names)
    if nearest:
        return ValueError(
            f"unknown {kind} {name!r}; did you mean {' or '.join(map(repr, nearest))}?"
        )
    listed = ", ".join(names[:30]) + (", ..." if len(names) > 30 else "")
    return ValueError(f"unknown {kind} {name!r}; choose from {listed}")
