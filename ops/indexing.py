"""Indexing and slicing."""

from typing import Any

import torch

from ..shapes.broadcasting import broadcast
from ..shapes.dims import Dim, evaluate, names_in
from ..shapes.errors import ShapeError, format_shape
from ..shapes.requirements import agree, at_least
from ..shapes.spec import Spec
from .selection import total_of
from .signature import New, Removal, Role, Signature, as_sizes, axis_of, replacing, unary
from .table import operators


@operators("getitem", "input index", dtype="same")
def getitem(input: Any, index: Any) -> Spec | None:
    x = input
    items = list(index) if isinstance(index, tuple) else [index]
    if not all(map(_is_known, items)):
        return None
    used = sum(map(_axes_indexed_by, items))
    gaps = [at for at, item in enumerate(items) if item is ...] or [len(items)]
    if used > x.ndim or len(gaps) > 1:
        raise ShapeError(f"too many indices for shape {format_shape(x.shape)}")
    items[gaps[0] : gaps[0] + 1] = [slice(None)] * (x.ndim - used)

    shape: list[Any] = []
    indices, places = [], []  # the index tensors or their shapes, and where in `shape` each stood
    axis = 0
    for item in items:
        if item is None:
            shape.append(1)
        elif isinstance(item, slice):
            shape.append(_slice_length(item, x.shape[axis]))
        elif not isinstance(item, Spec | torch.Tensor):
            select(x, axis, item)
        elif item.ndim:
            indices.append(_selected(x, axis, item) if item.dtype == torch.bool else item)
            places.append(len(shape))
        axis += _axes_indexed_by(item)
    at = places[0] if len(set(places)) == 1 else 0  # those that stand apart go to the front
    shape[at:at] = broadcast(*indices)
    return Spec(shape, x.dtype)


def _is_known(item: Any) -> bool:
    if isinstance(item, Spec | torch.Tensor):
        is_mask = item.dtype == torch.bool and item.ndim > 0
        return is_mask or item.dtype in (torch.int64, torch.int32)
    return item is None or item is ... or type(item) is int or isinstance(item, Dim | slice)


def _axes_indexed_by(item: Any) -> int:
    if isinstance(item, Spec | torch.Tensor) and item.dtype == torch.bool:
        return item.ndim
    return item is not None and item is not ...


def _selected(x: Any, axis: int, mask: Any) -> tuple[Any]:
    """The shape that `mask` leaves of the axes of `x` from `axis`."""
    for own, size in enumerate(mask.shape):
        if not agree(size, x.shape[axis + own]):
            raise ShapeError(
                f"a mask of shape {format_shape(mask.shape)} has {size} where axis {axis + own} of "
                f"{format_shape(x.shape)} is {x.shape[axis + own]}",
                blame=[(x, axis + own), (mask, own)],
            )
    return (total_of(mask, "count_nonzero"),)


@operators("select", "input dim index", dtype="same", removal=Removal.PICKED)
def select(input: Any, dim: int, index: Any) -> Signature:
    axis = axis_of(dim, input)
    if not (
        input.ndim and at_least(input.shape[axis], -index if _is_negative(index) else index + 1)
    ):
        raise ShapeError(
            f"index {index} is out of range for axis {axis} of {format_shape(input.shape)}",
            blame=[(input, axis)] * bool(input.ndim),
        )
    return unary(input, replacing(input, axis))


@operators("gather", "input dim index")
@operators("take_along_dim", "input index|indices dim broadcasts=True")
def gather(input: Any, index: Any, dim: int, broadcasts: bool = False) -> Signature | None:
    """Other than along `dim`, the result has the input's axis where the index covers all of it."""
    if dim is None or not input.ndim or index.ndim != input.ndim:
        return None
    axis, labels = axis_of(dim, input), [("index", each) for each in range(index.ndim)]
    covered = [
        n == input.shape[each] or (broadcasts and n == 1) for each, n in enumerate(index.shape)
    ]
    result: list[Any] = [each if covered[each] else labels[each] for each in range(index.ndim)]
    result[axis] = New(1, Role.KEPT) if index.shape[axis] == 1 else labels[axis]
    return Signature([(input, range(input.ndim)), (index, labels)], result)


@operators("index_select", "input dim index")
def index_select(input: Any, dim: int, index: Any) -> Signature | None:
    if not (input.ndim and index.ndim):
        return None
    result = replacing(input, axis_of(dim, input), "index")
    return Signature([(input, range(input.ndim)), (index, ["index"])], result)


def _slice_length(item: slice, size: Any) -> Any:
    """Python clips a slice to fit. With named sizes that has no formula, so the slice must fit."""
    start, stop, step = map(_as_index, (item.start, item.stop, item.step))
    item, step = slice(start, stop, step), 1 if step is None else step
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


def _as_index(part: Any) -> Any:
    return part if part is None or isinstance(part, Dim) else as_sizes([part], least=None)[0]


def _is_negative(size: Any) -> bool:
    """For a formula, whether it is negative at large sizes. At others a requirement refuses it."""
    return bool(evaluate(size, dict.fromkeys(names_in([size]), 2**20)) < 0)
