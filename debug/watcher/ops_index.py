"""Operations that move, select, copy or join axes without computing anything."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from . import (
    rule_alignment,
    rule_broadcast,
    rule_layout,
    rule_pairing,
    rule_reshape,
    rule_sequence,
    rule_softmax,
)
from .axes import Axes, Axis, Role, broadcast, distinct, fresh, merge, strongest, unify
from .records import Fate, Kind, Record, pooled
from .stack import module_name
from .step import Step, family


@family("permute transpose swapaxes swapdims t T H mT mH adjoint movedim moveaxis")
def permutation(step: Step) -> None:
    axes = step.first.axes
    order = list(range(len(axes)))
    if len(axes) < 2:
        step.viewed(axes)
        return
    if step.op == "permute":
        order = step.dims(step.args[1:] if len(step.args) > 2 else step.arg(1, "dims"))
    elif step.op in ("t", "T", "H"):
        order.reverse()
    elif step.op in ("movedim", "moveaxis"):
        sources = step.dims(step.arg(1, "source"))
        order = [i for i in order if i not in sources]
        for to, source in sorted(zip(step.dims(step.arg(2, "destination")), sources, strict=True)):
            order.insert(to, source)
    else:
        i = step.dim(step.arg(1, "dim0", "axis0", default=-2))
        j = step.dim(step.arg(2, "dim1", "axis1", default=-1))
        order[i], order[j] = j, i
    step.viewed(axes[i] for i in order).arranged = True


@family("getitem")
def subscript(step: Step) -> None:
    record, index = step.first, step.args[1]
    items = [_as_index(item) for item in (index if isinstance(index, tuple) else [index])]
    if any(item is NotImplemented for item in items):
        return
    spare = len(record.axes) - sum(map(_width, items))
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * spare

    axes: list[Axis] = []
    lost: list[tuple[Axis, Fate]] = []
    lookups: list[tuple[int, Axes | None]] = []
    remaining, one_each = list(record.axes), False
    for item in items:
        if item is None:
            axes.append(step.new(1, Role.INSERTED))
        elif isinstance(item, slice):
            axis = remaining.pop(0)
            axes.append(axis.resized(len(range(*item.indices(axis.size))), step.event))
            if axes[-1].size == 1 < axis.size:
                lost.append((_picked(axis, item.start or 0), Fate.PICKED))
            elif item != slice(None) and (axes[-1] is not axis or axis.size == 1):
                lost.append((axis, Fate.SELECTED))
                rule_reshape.note_slice(axis, item)
                rule_sequence.note_slice(step, axis, axes[-1], item)
        elif isinstance(item, int):
            lost.append((_picked(remaining.pop(0), item), Fate.PICKED))
        elif _counts_along(step, item, remaining[0]):
            lookups.append((len(axes), (remaining.pop(0),)))
            one_each = True
        else:
            fate = Fate.REDUCED if one_each else Fate.SELECTED
            lost += [(remaining.pop(0), fate) for _ in range(_width(item))]
            by_position = isinstance(item, Tensor) and not _is_mask(item)
            lookups.append((len(axes), step.of(item).axes if by_position else None))
    if lookups:
        _insert_looked_up(step, axes, lookups)
    result = step.viewed(axes)
    for axis, fate in lost:
        _lose(step, result, axis, fate)
    if len(lookups) == len(record.axes) == len(step.records) - 1 == 2:
        rule_broadcast.suspect_indices(step, step.records[1], step.records[2], result)
    if len(lookups) == len(record.axes) == 2:
        rule_softmax.check_classes(step, record, record.axes[1])


def _as_index(item: Any) -> Any:
    """`item` as None, an ellipsis, an integer, a slice, a flat list or a tensor, if it is one."""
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
    if item is None or item is ...:
        return item
    is_integer = hasattr(item, "__index__") and not getattr(item, "ndim", 0)
    return operator.index(item) if is_integer else NotImplemented


def _counts_along(step: Step, item: Any, axis: Axis) -> bool:
    """Whether an index is the `arange(n)` of `x[arange(n), chosen]`, which keeps its axis."""
    if not isinstance(item, Tensor):
        return isinstance(item, range) and item == range(axis.size)
    return step.of(item).kind is Kind.RULER and item.shape == (axis.size,)


def _is_mask(item: Tensor) -> bool:
    return item.dtype in (torch.bool, torch.uint8)


def _width(item: Any) -> int:
    """How many axes an index stands for."""
    if item is None or item is ...:
        return 0
    return item.ndim if isinstance(item, Tensor) and _is_mask(item) else 1


def _insert_looked_up(step: Step, axes: list[Axis], lookups: list[tuple[int, Axes | None]]) -> None:
    """Put the axes of the index tensors where they stood if that was together, else in front."""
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


def _lose(step: Step, result: Record, axis: Axis, fate: Fate) -> None:
    """Tell a view of the first operand that it holds only part of `axis`."""
    result.suspicions = pooled(step.surviving(result, (axis,), fate))
    if result.kind in (None, Kind.LOGITS):
        result.source, result.over = step.event, None
    if result.over is axis or result.kind is Kind.SCORES:
        result.kind = None


@family("select unbind")
def selection(step: Step) -> None:
    axes = list(step.first.axes)
    axis = axes.pop(step.dim(step.arg(1, "dim", default=0)))
    for i in range(len(step.results)):
        index = step.arg(2, "index") if step.op == "select" else i
        _lose(step, step.viewed(axes, i), _picked(axis, int(index)), Fate.PICKED)


@family("split split_with_sizes chunk tensor_split hsplit vsplit narrow glu diff pad")
def resizing(step: Step) -> None:
    record = step.first
    for i, tensor in enumerate(step.results):
        pairs = zip(record.axes, tensor.shape, strict=True)
        axes = [axis.resized(size, step.event) for axis, size in pairs]
        result = step.viewed(axes, i)
        for axis in set(record.axes).difference(axes):
            _lose(step, result, axis, Fate.SELECTED)
        if step.op in ("glu", "diff"):
            result.kind = None


@family("gather take_along_dim index_select")
def gathering(step: Step) -> None:
    record = step.first
    dim = step.arg(2 if step.op == "take_along_dim" else 1, "dim")
    index = step.operand(1 if step.op == "take_along_dim" else 2, "index", "indices")
    if dim is None or index is None or not record.axes or not index.axes:
        return
    dim = step.dim(dim)
    if step.op == "index_select":
        axes = [*record.axes[:dim], index.axes[0], *record.axes[dim + 1 :]]
    else:
        axes = [
            ours if i != dim and ours.size == size else theirs
            for i, (ours, theirs, size) in enumerate(
                zip(record.axes, index.axes, step.event.after, strict=True)
            )
        ]
        rule_softmax.check_classes(step, record, record.axes[dim])
        if step.op == "gather":
            rule_layout.check_gather(step, record, index, dim)
        if axes[dim].size == 1:
            axes[dim] = step.new(1, Role.KEPT)
    fate = Fate.REDUCED if axes[dim].size == 1 else Fate.SELECTED
    step.computed(distinct(axes), step.surviving(record, (record.axes[dim],), fate))


@family("expand expand_as broadcast_to broadcast_tensors repeat tile")
def copies(step: Step) -> None:
    if step.op == "broadcast_tensors":
        axes = broadcast([record.axes for record in step.records])
        for i, record in enumerate(step.records):
            if record.shape != step.event.after:
                step.computed(axes, record.suspicions, i).learned = record.learned
            else:
                step.table[step.results[i]] = record
        return
    old, shape = step.first.axes, step.event.after
    if step.op == "expand_as" and step.first.is_reduction and len(old) < len(shape):
        rule_alignment.line_up(step, step.first, step.records[1])
    padded = [*fresh([1] * (len(shape) - len(old)), step.event, Role.INSERTED), *old]
    step.viewed(_copied(step, axis, size) for axis, size in zip(padded, shape, strict=True))


@family("repeat_interleave")
def interleaved_copies(step: Step) -> None:
    dim = step.arg(2, "dim", default=0 if len(step.first.axes) == 1 else None)
    if dim is not None and step.first.axes and isinstance(step.arg(1, "repeats"), int):
        axes, dim = list(step.first.axes), step.dim(dim)
        axes[dim] = _copied(step, axes[dim], step.event.after[dim], inner=True)
        step.viewed(axes)


def _copied(step: Step, axis: Axis, size: int, *, inner: bool = False) -> Axis:
    if size == axis.size:
        return axis
    copy = step.new(size // axis.size, Role.INSERTED)
    return copy if axis.size == 1 else merge([axis, copy] if inner else [copy, axis], step.event)


@family("cat concat concatenate stack")
def joining(step: Step) -> None:
    shape = step.event.after
    dim = operator.index(step.arg(1, "dim", "axis", default=0)) % len(shape)
    rank = len(shape) - (step.op == "stack")
    records = [record for record in step.records if len(record.axes) == rank]
    if not records:
        return
    columns = list(zip(*(record.axes for record in records), strict=True))
    axes = [strongest(column) for column in columns]
    pairs = list(zip(records[0].axes, records[-1].axes, strict=True))[:dim]
    if pairs and not rule_pairing.check_order(step, records[0], records[-1], pairs):
        for axis in columns[0]:
            unify(axis, axes[0])
    if step.op == "stack":
        axes.insert(dim, step.new(shape[dim]))
        axes[dim].batch = dim == 0 and module_name(step.frame).startswith("torch.utils.data")
    else:
        axes[dim] = axes[dim].resized(shape[dim], step.event)
        if dim == 0 and axes[0].source and _are_passes(records):
            axes[0].parts = (step.new(len(records)), columns[0][0])
    result = step.computed(distinct(axes))
    result.shaped = step.event
    result.stay_probabilities(records, records[0].over)


def _are_passes(records: list[Record]) -> bool:
    """Whether these hold one batch several times over, as its steps or its views."""
    batch = records[0].axes[0]
    if batch.size == 1 or batch.role is not Role.DATA or batch.parts:
        return False
    shapes = {record.shape for record in records}
    return len(shapes) == 1 and all(each.learned or each.axes[0].same(batch) for each in records)
