"""Reads an operator's signature for the identity of the result's axes.

That is all that most operators need. A family has a follower of its own only if the watcher learns
more from it, such as that its result holds probabilities, or if no labels describe it.
"""

from collections.abc import Callable, Hashable

from torch import Tensor

from ....ops.signature import New, Removal, Repeated, Resized, Role, Signature
from ....ops.table import call, named
from ....shapes.errors import ShapeError
from ..axes import Axes, Axis, distinct, merge, strongest
from ..records import Kind, Record, Suspicion, pooled
from ..step import Check, Step

_FOLLOWERS: dict[str, Check] = {}


def follows(names: str) -> Callable[[Check], Check]:
    """Have a function follow these operators, or families of them."""

    def register(follower: Check) -> Check:
        _FOLLOWERS.update(dict.fromkeys(named(names), follower))
        return follower

    return register


def follow(step: Step) -> None:
    """Record the results of `step`. Raises `ShapeError` if its entry does not describe the call."""
    if step.operator and isinstance(step.arguments.get("input", step.results[0]), Tensor):
        _FOLLOWERS.get(step.operator.name, by_signature)(step)


def by_signature(step: Step) -> None:
    results = result_axes(step)
    suspicions = remove_axes(step)
    for i, axes in enumerate(results):
        step.computed(axes, suspicions, i)


def signature_of(step: Step) -> Signature:
    if step.signature is None:
        found = step.operator and call(step.operator.rule, step.arguments)
        if not isinstance(found, Signature):
            raise ShapeError("the table leaves this form out")
        step.signature = found
    return step.signature


def labelled(step: Step) -> dict[Hashable, list[Axis]]:
    """The operands' axes that have each label."""
    columns: dict[Hashable, list[Axis]] = {}
    for tensor, labels in signature_of(step).operands:
        for label, axis in zip(labels, step.of(tensor).axes, strict=True):
            columns.setdefault(label, []).append(axis)
    return columns


def result_axes(step: Step) -> list[Axes]:
    """The axes of each result that the signature describes."""
    signature, columns = signature_of(step), labelled(step)

    def axis(label: Hashable, size: int) -> Axis:
        if isinstance(label, New):
            return step.new(size, label.role)
        if isinstance(label, Resized):
            return columns[label.label][0].resized(size, step.event)
        if isinstance(label, Repeated):
            return _repeated(step, columns[label.label][0], size, label.interleaved)
        return strongest(columns[label])

    parts = signature.parts or [signature.result] * len(step.results)
    results = []
    for labels, tensor in zip(parts, step.results, strict=False):
        results.append(distinct(map(axis, labels, tensor.shape)))
        if len(labels) != tensor.ndim or [each.size for each in results[-1]] != [*tensor.shape]:
            raise ShapeError("torch gave another shape")
    return results


def remove_axes(step: Step) -> list[Suspicion | None]:
    """Set `step.removed` to the axes that no result has, and return the remaining suspicions."""
    signature, removal = signature_of(step), step.operator and step.operator.removal
    parts = signature.parts[:1] if signature.parts else [signature.result]
    kept = {getattr(each, "label", each) for labels in parts for each in labels}
    suspicions: list[Suspicion | None] = []
    for tensor, labels in signature.operands:
        record = step.of(tensor)
        gone = tuple(a for label, a in zip(labels, record.axes, strict=True) if label not in kept)
        step.removed += gone
        suspicions += step.surviving(record, gone, removal) if removal else ()
    return suspicions


def lose(step: Step, result: Record, axis: Axis, removal: Removal) -> None:
    """Update the record of a view that holds only part of its operand's `axis`."""
    result.suspicions = pooled(step.surviving(result, (axis,), removal))
    if result.kind in (None, Kind.LOGITS):
        result.source, result.over = step.event, None
    if result.over is axis or result.kind is Kind.SCORES:
        result.kind = None


def _repeated(step: Step, axis: Axis, size: int, interleaved: bool) -> Axis:
    if size == axis.size:
        return axis
    copy = step.new(size // axis.size, Role.INSERTED)
    parts = [axis, copy] if interleaved else [copy, axis]
    return copy if axis.size == 1 else merge(parts, step.event)
