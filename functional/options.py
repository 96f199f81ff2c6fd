"""The arguments that layers and their functions share, such as `channels` and `dim`."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from torch import Tensor

from ..shapes.broadcasting import axis_index
from ..shapes.errors import ShapeError, format_dtype, format_shape
from ..shapes.requirements import agree, divisible
from .creation.conversion import plain

Channels: TypeAlias = Literal["first", "last"]
Dims: TypeAlias = int | Sequence[int] | None


def positive(what: str, value: Any, minimum: int = 1) -> int:
    """`value` as an integer of at least `minimum`."""
    if type(value) is int and value >= minimum:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{what} must be at least {minimum}, not {value}")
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


def to_first(x: Tensor, channels: Channels | int) -> Tensor:
    """Move the channels to axis 1, where torch's kernels expect them."""
    return x if channels == "first" else x.movedim(channel_axis(channels), 1)


def from_first(x: Tensor, channels: Channels | int) -> Tensor:
    """The inverse of `to_first`."""
    return x if channels == "first" else x.movedim(1, channel_axis(channels))


def reduced_axes(dim: Dims, shape: Sequence[Any]) -> list[int]:
    """The axes that `dim` names, counted from the front. `None` is all of them and `()` none."""
    if dim is None:
        return list(range(len(shape)))
    if type(dim) is int and -len(shape) <= dim < len(shape):
        return [dim % len(shape)]
    dims: Sequence[Any] = dim if isinstance(dim, (tuple, list, range)) else [dim]
    if len(shape) == 0 and list(dims) in ([0], [-1]):  # torch lets a scalar be reduced so.
        return []
    axes = [axis_index(plain(each), shape) for each in dims]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"dim {format_shape(dims)} names an axis of {format_shape(shape)} twice")
    return axes


def reduced_shape(shape: Sequence[Any], dim: Dims, keepdim: bool) -> tuple[Any, ...]:
    """What is left of `shape` after a reduction."""
    axes = reduced_axes(dim, shape)
    if keepdim:
        return tuple([1 if axis in axes else size for axis, size in enumerate(shape)])
    return tuple([size for axis, size in enumerate(shape) if axis not in axes])


def require_floating(x: Any) -> None:
    """Refuse integers and booleans, on which torch's kernels fail obscurely."""
    if not (x.dtype.is_floating_point or x.dtype.is_complex):
        raise ShapeError(
            f"expected a floating input, got {format_dtype(x.dtype)} {format_shape(x.shape)}",
            hint="convert it with .float(), or look up indices with an Embedding",
        )


def require_groups(x: Any, axis: int, groups: int) -> None:
    """Check that the channels on `axis` divide evenly."""
    count = x.shape[axis]
    if not divisible(count, positive("groups", groups)):
        fitting = [n for n in range(1, count + 1) if count % n == 0] if type(count) is int else []
        raise ShapeError(
            f"{count} channels do not divide into {groups} groups",
            hint=f"groups can be {', '.join(map(str, fitting))}" if fitting else None,
            blame=[(x, axis)],
        )


def require_shape(what: str, tensor: Any, shape: tuple[Any, ...]) -> None:
    """Check a weight or a statistic that may be absent."""
    if tensor is not None and tuple(tensor.shape) != shape:
        raise ShapeError(
            f"{what} has shape {format_shape(tensor.shape)}, expected {format_shape(shape)}"
        )


def require_same_shape(what: str, a: Any, b: Any, hint: str | None = None) -> None:
    """Check that two tensors have one shape, and blame the first axis that differs."""
    if a.ndim == b.ndim and a.shape == b.shape:
        return
    axes = [i for i in range(a.ndim) if a.ndim == b.ndim and not agree(a.shape[i], b.shape[i])]
    if axes or a.ndim != b.ndim:
        raise ShapeError(
            f"{what} must have one shape, got {format_shape(a.shape)} and {format_shape(b.shape)}",
            hint=hint,
            blame=[(a, axes[0]), (b, axes[0])] if axes else [],
        )


def require_tensors(tensors: Any, minimum: int = 1) -> None:
    """Check the argument of a function that joins several tensors."""
    if not isinstance(tensors, (tuple, list)):
        raise ShapeError(
            "expected a list of the tensors to join", hint="pass them together, as in ([a, b])"
        )
    if len(tensors) < minimum:
        raise ShapeError(f"expected {minimum} or more tensors to join, got {len(tensors)}")
    for x in tensors:
        if not hasattr(x, "shape"):
            raise TypeError(f"expected only tensors in the list, got a {type(x).__name__}")
