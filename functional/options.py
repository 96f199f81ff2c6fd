"""Checks on the options that layers and their functions share."""

from __future__ import annotations

import operator
from typing import Any, Literal, TypeAlias

from ..shapes.errors import ShapeError, format_dtype, format_shape

Channels: TypeAlias = Literal["first", "last"]


def positive(what: str, value: Any) -> int:
    """`value` as an integer of at least 1."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if value < 1:
        raise ValueError(f"{what} must be at least 1, not {value}")
    return operator.index(value)


def probability(what: str, value: float) -> float:
    """`value`, which must be from 0 to 1."""
    if not 0 <= value <= 1:
        raise ValueError(f"{what} must be from 0 to 1, not {value}")
    return value


def channel_axis(channels: Channels | int) -> int:
    """The axis that `channels=` means."""
    if channels == "first" or channels == "last":
        return 1 if channels == "first" else -1
    if type(channels) is not int or channels == 0:
        raise ValueError(
            f'channels is "first", "last" or an axis after the batch, not {channels!r}'
        )
    return channels


def require_floating(x: Any) -> None:
    """Refuse integers and booleans, on which torch's kernels fail obscurely."""
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise ShapeError(
            f"expected a floating input, got {format_dtype(x.dtype)} {format_shape(x.shape)}",
            hint="convert it with .float(), or look up indices with an Embedding",
        )


def require_shape(what: str, tensor: Any, shape: tuple[Any, ...]) -> None:
    """Check a weight or a statistic that may be absent."""
    if tensor is not None and tuple(tensor.shape) != shape:
        raise ShapeError(
            f"{what} has shape {format_shape(tensor.shape)}, expected {format_shape(shape)}"
        )
