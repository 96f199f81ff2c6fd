"""The `dim` and `keepdim` arguments of reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..shapes.broadcasting import axis_index
from ..shapes.errors import ShapeError, format_shape
from .creation.conversion import plain

Dims = int | Sequence[int] | None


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
