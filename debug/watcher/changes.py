"""The calls that gave a tensor its present shape, among which a mistake is looked for."""

from __future__ import annotations

from collections.abc import Iterable

from ...ops.signature import Role
from ...ops.table import named
from .axes import Axes, leaves
from .records import Change, Record
from .step import Step

_MOST = 16
LAYERS = named("linear convolution embedding recurrent cell multi_head_attention")
_ALWAYS = named("reshape flatten unflatten permute t transpose movedim einsum split chunk")


def note_changes(step: Step) -> None:
    """Give each result its operands' changes, and this call if it is one."""
    earlier = merged(step.records)
    before = step.first.axes if step.records else ()
    if any(not recut.clean for recut in step.recuts):
        step.table.recut = step.event
    for result in step.made.values():
        result.changes = earlier
        if _is_change(step, before, result):
            if step.op in LAYERS or step.event.layer:
                result.changes = _not_undone(earlier, result.axes)
            change = Change(step.event, before, result.axes, tuple(step.recuts))
            result.changes = (*result.changes[1 - _MOST :], change)


def merged(records: Iterable[Record]) -> tuple[Change, ...]:
    """The latest changes of any of `records`, oldest first."""
    lists = [record.changes for record in records if record.changes]
    if len(lists) < 2:
        return lists[0] if lists else ()
    return tuple(sorted(set().union(*lists), key=lambda change: change.event.time))[-_MOST:]


def _is_change(step: Step, before: Axes, result: Record) -> bool:
    if step.op == "contiguous":  # with nothing to do, it may have been meant to follow a transpose
        return step.results[0] is step.tensors[0]
    if step.operator is not None and step.operator.family == "elementwise":
        return False
    is_resized = result.shape != tuple(a.size for a in before)
    return bool(before) and (is_resized or step.op in _ALWAYS or step.op in LAYERS)


def _not_undone(changes: tuple[Change, ...], axes: Axes) -> tuple[Change, ...]:
    """Drop the plain changes since the samples and positions last lay as they do in `axes`."""
    layout = _layout(axes)
    for index, change in enumerate(changes):
        if _layout(change.before) == layout:
            return (*changes[:index], *(each for each in changes[index:] if each.recuts))
    return changes


def _layout(axes: Axes) -> list[object]:
    return [
        Role.FEATURE if axis.is_feature else [part.root for part in leaves([axis])] for axis in axes
    ]
