"""Indexing and slicing."""

from typing import Any

import torch

from ...shapes.broadcasting import axis_index
from ...shapes.dims import Dim, evaluate, names_in
from ...shapes.errors import ShapeError, format_shape
from ...shapes.requirements import at_least
from ...shapes.spec import Spec
from .table import Shape, replaced, rule


@rule("getitem")
def getitem(x: Any, index: Any) -> Any:
    items = list(index) if isinstance(index, tuple) else [index]
    gathers = [item for item in items if isinstance(item, Spec | torch.Tensor)]
    numbers = [item for item in items if type(item) is int or isinstance(item, Dim)]
    plain = [item for item in items if item is None or item is ... or isinstance(item, slice)]
    if len(gathers) + len(numbers) + len(plain) < len(items) or (
        gathers and len(gathers + numbers) > 1
    ):
        return NotImplemented
    if gathers and gathers[0].dtype not in (torch.int64, torch.int32):
        return NotImplemented

    used = sum(item is not None and item is not ... for item in items)
    gaps = [at for at, item in enumerate(items) if item is ...] or [len(items)]
    if used > x.ndim or len(gaps) > 1:
        raise ShapeError(f"too many indices for shape {format_shape(x.shape)}")
    items[gaps[0] : gaps[0] + 1] = [slice(None)] * (x.ndim - used)

    shape: list[Any] = []
    axis = 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        if isinstance(item, slice):
            shape.append(_slice_length(item, x.shape[axis]))
        elif isinstance(item, Spec | torch.Tensor):
            shape += item.shape
        else:
            select(x, axis, item)
        axis += 1
    return tuple(shape)


@rule("select")
def select(x: Any, dim: int, index: Any) -> Shape:
    axis = axis_index(dim, x.shape)
    if not at_least(x.shape[axis], -index if _is_negative(index) else index + 1):
        raise ShapeError(
            f"index {index} is out of range for axis {axis} of {format_shape(x.shape)}",
            blame=[(x, axis)],
        )
    return replaced(x.shape, axis)


def _slice_length(item: slice, size: Any) -> Any:
    """Python clips a slice to fit. With named sizes that has no formula, so the slice must fit."""
    step = 1 if item.step is None else item.step
    if not isinstance(step, int) or step < 1:
        raise ShapeError(f"a slice's step must be a positive integer, not {step}", hint="see .flip")
    if not any(isinstance(value, Dim) for value in (item.start, item.stop, size)):
        return len(range(*item.indices(size)))

    def position(bound: Any, default: Any) -> Any:
        if bound is None:
            return default
        if _is_negative(bound):
            at_least(-bound, 1)  # -0 would count from the front
            return size + bound if at_least(size, -bound) else 0
        at_least(bound, 0)
        return bound if at_least(size, bound) else size

    start, stop = position(item.start, 0), position(item.stop, size)
    if item.start is not None and item.stop is not None and not at_least(stop, start):
        return 0
    return (stop - start + step - 1) // step


def _is_negative(size: Any) -> bool:
    """For a formula, whether it is negative at large sizes. At others a requirement refuses it."""
    return bool(evaluate(size, dict.fromkeys(names_in([size]), 2**20)) < 0)
