"""Follows the operators that move, select, copy or join axes without computing anything."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ....ops.signature import Removal, Role
from ..axes import ALWAYS, Axes, Axis, broadcast, distinct, fresh, strongest
from ..records import Kind, Record
from ..stack import module_name
from ..step import Step
from .signature import follows, lose, result_axes


@follows("permute t transpose movedim")
def _permute(step: Step) -> None:
    step.viewed(result_axes(step)[0]).arranged |= len(step.first.axes) > 1


@follows("unsqueeze expand repeat repeat_interleave")
def _view(step: Step) -> None:
    step.viewed(result_axes(step)[0])


@follows("unfold")
def _unfold(step: Step) -> None:
    (axes,) = result_axes(step)
    if len(axes) > len(step.first.axes):
        step.viewed(axes).kind = None
    else:
        step.computed(axes, ())


@follows("getitem")
def _getitem(step: Step) -> None:
    record, index = step.first, step.args[1]
    items = [_as_index(item) for item in (index if isinstance(index, tuple) else [index])]
    if any(item is NotImplemented for item in items):
        return
    spare = len(record.axes) - sum(map(_width, items))
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * spare

    axes: list[Axis] = []
    lost: list[tuple[Axis, Removal]] = []
    lookups: list[tuple[int, Axes | None]] = []
    remaining, one_each = list(record.axes), False
    for item in items:
        if item is None:
            axes.append(step.new(1, Role.INSERTED))
        elif isinstance(item, slice):
            axis = remaining.pop(0)
            axes.append(axis.resized(len(range(*item.indices(axis.size))), step.event))
            if axes[-1].size == 1 < axis.size:
                lost.append((_picked(axis, item.start or 0), Removal.PICKED))
            elif item != slice(None) and (axes[-1] is not axis or axis.size == 1):
                lost.append((axis, Removal.SELECTED))
                step.slices.append((axis, axes[-1], item))
        elif isinstance(item, int):
            lost.append((_picked(remaining.pop(0), item), Removal.PICKED))
        elif _counts_along(step, item, remaining[0]):
            lookups.append((len(axes), (remaining.pop(0),)))
            one_each = True
        else:
            removal = Removal.REDUCED if one_each else Removal.SELECTED
            lost += [(remaining.pop(0), removal) for _ in range(_width(item))]
            lookups.append((len(axes), _index_axes(step, item)))
    if lookups:
        _insert_looked_up(step, axes, lookups)
    result = step.viewed(axes)
    for axis, removal in lost:
        lose(step, result, axis, removal)
    is_leading = lookups and all(place == 0 for place, _ in lookups)
    step.removed = record.axes[: len(lookups)] if is_leading else ()


def _as_index(item: Any) -> Any:
    """`item` as None, an ellipsis, an integer, a slice, a list, an array or a tensor."""
    if isinstance(item, bool):
        return NotImplemented
    if isinstance(item, Tensor):
        # Reading a tensor's value would wait for its device, so its position stays unknown.
        return item if item.ndim else NotImplemented if _is_mask(item) else 1
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        return NotImplemented if any(isinstance(each, Tensor) for each in bounds) else item
    if isinstance(item, list | range):
        return item if all(isinstance(each, int) for each in item) else NotImplemented
    if isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind in "iu":
        return item
    if item is None or item is ...:
        return item
    is_integer = hasattr(item, "__index__") and not getattr(item, "ndim", 0)
    return operator.index(item) if is_integer else NotImplemented


def _counts_along(step: Step, item: Any, axis: Axis) -> bool:
    """Whether an index is the `arange(n)` of `x[arange(n), chosen]`, which keeps its axis."""
    if not isinstance(item, Tensor):
        return isinstance(item, range) and item == range(axis.size)
    return step.of(item).kind is Kind.RANGE and item.shape == (axis.size,)


def _index_axes(step: Step, item: Any) -> Axes | None:
    """The axes of an index, if it gives them to the result. Equal arrays in a row share one."""
    if isinstance(item, np.ndarray):
        table, values = step.table, item.tobytes()
        if table.listed is None or table.listed[0] != values:
            table.listed = values, step.new(len(item))
        return (table.listed[1],)
    return step.of(item).axes if isinstance(item, Tensor) and not _is_mask(item) else None


def _is_mask(item: Tensor) -> bool:
    return item.dtype in (torch.bool, torch.uint8)


def _width(item: Any) -> int:
    """How many axes an index stands for."""
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, Tensor) and _is_mask(item) else 1


def _insert_looked_up(step: Step, axes: list[Axis], lookups: list[tuple[int, Axes | None]]) -> None:
    """Insert the index tensors' axes as torch does: in place if adjacent, otherwise in front."""
    places = {place for place, _ in lookups}
    at = places.pop() if len(places) == 1 else 0
    sizes = step.event.after[at : at + len(step.event.after) - len(axes)]
    known = [each for _, each in lookups if each is not None]
    found = broadcast(known) if len(known) == len(lookups) else fresh(sizes, step.event)
    axes[at:at] = found
    axes[:] = distinct(axes)


def _picked(axis: Axis, index: int) -> Axis:
    if len(axis.root.picks) < 3:
        axis.root.picks |= {index}
    return axis


@follows("select unbind")
def _select(step: Step) -> None:
    axis = step.first.axes[step.dim()]
    for i, axes in enumerate(result_axes(step)):
        index = int(step.arguments.get("index", i))
        lose(step, step.viewed(axes, i), _picked(axis, index), Removal.PICKED)


@follows("split chunk resize")
def _resize(step: Step) -> None:
    for i, axes in enumerate(result_axes(step)):
        result = step.viewed(axes, i)
        for axis in set(step.first.axes).difference(axes):
            lose(step, result, axis, Removal.SELECTED)
        if step.op in ("glu", "diff"):
            result.kind = None


@follows("gather index_select")
def _gather(step: Step) -> None:
    (axes,) = result_axes(step)
    step.removed = (step.first.axes[step.dim()],)
    removal = Removal.REDUCED if axes[step.dim()].size == 1 else Removal.SELECTED
    step.computed(axes, step.surviving(step.first, step.removed, removal))


@follows("broadcast_tensors")
def _broadcast_tensors(step: Step) -> None:
    axes = broadcast([record.axes for record in step.records])
    for i, record in enumerate(step.records):
        if record.shape != step.event.after:
            step.computed(axes, record.suspicions, i).learned = record.learned
        else:
            step.table[step.results[i]] = step.made[i] = record


@follows("cat stack")
def _join(step: Step) -> None:
    shape = step.event.after
    dim = operator.index(step.arguments.get("dim", 0)) % len(shape)
    rank = len(shape) - (step.op == "stack")
    records = [record for record in step.records if len(record.axes) == rank]
    if not records:
        return
    columns = list(zip(*(record.axes for record in records), strict=True))
    axes = [strongest(column) for column in columns]
    step.pairs += [(axis, axes[0]) for axis in columns[0]] if dim and columns else ()
    if step.op == "stack":
        axes.insert(dim, step.new(shape[dim]))
        if dim == 0 and module_name(step.frame).startswith("torch.utils.data"):
            axes[dim].batch_in = ALWAYS
    else:
        axes[dim] = axes[dim].resized(shape[dim], step.event)
        if dim == 0 and axes[0].source and _share_a_batch(records):
            axes[0].parts = (step.new(len(records)), columns[0][0])
    result = step.computed(distinct(axes))
    result.shaped = step.event
    result.stay_probabilities(records, records[0].over)
    scores = [record for record in records if record.kind is Kind.SCORES]
    if scores and step.op == "cat" and dim == rank - 1:  # more keys, such as sinks or global ones
        result.kind = Kind.SCORES


def _share_a_batch(records: list[Record]) -> bool:
    """Whether these all hold the same batch, such as its time steps or its augmented views."""
    batch = records[0].axes[0]
    if batch.size == 1 or batch.role is not Role.DATA or batch.parts:
        return False
    shapes = {record.shape for record in records}
    return len(shapes) == 1 and all(each.learned or each.axes[0].same(batch) for each in records)
