"""Axes that a product, a join or a loss pairs up because their sizes agree, though they differ."""

import itertools
from collections.abc import Sequence

from ....ops.signature import Role
from ..axes import Axis, Event, Shape, leaves, means_batch
from ..followers.signature import labelled
from ..names import einsum_name
from ..records import Kind, Record
from ..source import in_one_function
from ..step import Step
from .subscriptions import PATTERN, check

Pairs = Sequence[tuple[Axis, Axis]]


def label(record: Record, axis: Axis) -> str:
    """An axis of a tensor in words: `axis 0 (batch)`."""
    root = axis.root
    what = root.name or ("batch" if root.batch else "")
    what = what or ("heads" if axis.is_heads else "features" if axis.is_feature else "")
    return f"axis {record.axes.index(axis)}" + (f" ({what})" if what else "")


def alike(first: Axis, second: Axis) -> bool:
    """Whether two axes are known to be one, by identity or by name."""
    ours, theirs = first.root, second.root
    same_name = bool(ours.asserted and theirs.asserted) and ours.name == theirs.name
    return ours is theirs or (
        first.size == second.size and (same_name or ours.batch & theirs.batch)
    )


def home_of(axis: Axis, met: Axis, other: Record, pairs: Pairs) -> Axis | None:
    """Where `axis` belongs in `other`, if not at `met` and nothing else has taken that place."""
    if not (axis.varies and met.varies) or axis.size != met.size or alike(axis, met):
        return None
    taken = [each for pair in pairs if alike(*pair) for each in pair]
    homes = (each for each in other.axes if alike(axis, each) and each not in taken)
    return next(homes, None)


def check_order(step: Step, first: Record, second: Record, pairs: Pairs) -> bool:
    """Report two flattened axes that hold the same axes in different orders."""
    for ours, theirs in pairs:
        if ours is theirs or ours.size != theirs.size or not (ours.parts and theirs.parts):
            continue
        if len(ours.parts) != len(theirs.parts) or ours.is_feature or theirs.is_feature:
            continue
        facing = list(zip(ours.parts, theirs.parts, strict=True))
        if all(Role.INSERTED in (a.role, b.role) and a.size == b.size for a, b in facing):
            continue  # `repeat` against `repeat_interleave` lists every pair
        moved = any(
            not alike(a, b) and a.role is Role.DATA and a.among(theirs.parts) for a, b in facing
        )
        tiled = (ours.parts[0].role is Role.INSERTED) != (theirs.parts[0].role is Role.INSERTED)
        if moved or (tiled and _are_reversed(_sizes(ours), _sizes(theirs))):
            _report_order(step, first, second, ours, theirs)
            return True
    return False


def _are_reversed(ours: Shape, theirs: Shape) -> bool:
    """Whether two axes were merged from the same two unequal sizes, in opposite orders."""
    return len(ours) == 2 and ours != ours[::-1] == theirs


def _sizes(merged: Axis) -> Shape:
    return tuple(part.size for part in merged.parts)


def _order(sizes: Shape, merge: Event) -> str:
    return f"{'·'.join(map(str, sizes))} by {merge}"


def _report_order(step: Step, first: Record, second: Record, ours: Axis, theirs: Axis) -> None:
    repeated = any(part.role is Role.INSERTED for part in leaves((ours, theirs)))
    is_mask = Kind.MASK in (first.kind, second.kind)
    step.flag(
        "mask-axis" if is_mask else "axis-mismatch",
        f"{step.op} pairs {first} with {second}, which were flattened in different orders: "
        f"{_order(_sizes(ours), ours.born)}, {_order(_sizes(theirs), theirs.born)}",
        "repeat copies the whole batch, and repeat_interleave each sample: use the other"
        if repeated
        else "transpose or permute one side before flattening, so that both have the batch first",
        causes=[ours.born, theirs.born],
        axes=[ours, theirs],
    )


def check_targets(step: Step, prediction: Record, target: Record, pairs: Pairs) -> bool:
    """Report targets that lie in another order than their predictions."""
    for ours, theirs in pairs:
        if _are_reversed(_sizes(ours), _sizes(theirs)):
            _report_order(step, prediction, target, ours, theirs)
            return True
    if check_order(step, prediction, target, pairs):
        return True
    # A symmetric matrix may be compared with its own transpose.
    if set(prediction.axes) == set(target.axes) or len(prediction.axes) < 3:
        return False
    return check_crossed(step, prediction, target, pairs)


def check_crossed(step: Step, first: Record, second: Record, pairs: Pairs) -> bool:
    """Report two paired axes, of which one is known to be elsewhere in the other tensor."""
    if check_order(step, first, second, pairs):
        return True
    for pair in pairs:
        for (axis, met), ours, theirs in ((pair, first, second), (pair[::-1], second, first)):
            if axis.role is Role.DATA and (home := home_of(axis, met, theirs, pairs)):
                step.flag(
                    "axis-mismatch",
                    f"{step.op} pairs {label(ours, axis)} of {ours} with {label(theirs, met)} of "
                    f"{theirs}, but it belongs with {label(theirs, home)} there",
                    "one side lacks a transpose or permute",
                    axes=[axis, met, home],
                )
                return True
    return False


@check("cat stack")
def _joined(step: Step) -> None:
    first, last = step.records[0], step.records[-1]
    dim = step.arguments.get("dim", 0) % len(step.result.axes)
    check_order(step, first, last, list(zip(first.axes, last.axes, strict=False))[:dim])


@check("attention")
def _attention(step: Step) -> None:
    query = step.operand("query")
    for other in map(step.operand, ("key", "value")):
        pairs = list(zip(query.axes[-3::-1], other.axes[-3::-1], strict=False))
        check_crossed(step, query, other, pairs)


@check("multi_head_attention")
def _attention_layer(step: Step) -> None:
    check_crossed(step, step.first, step.operand("key"), step.pairs)


@check("matmul einsum tensordot", "axis-mismatch")
def _product(step: Step) -> None:
    """Check a matrix product's batch axes, and that it does not sum features against positions."""
    if not (step.pairs and step.signature):
        return
    left, right = (step.of(tensor) for tensor, _ in step.signature.operands)
    inner = [pair for pair in step.pairs if pair[0] in step.removed]
    outer = [pair for pair in step.pairs if pair not in inner]
    if len(left.axes) == len(right.axes) and check_crossed(step, left, right, outer):
        return
    for ours, theirs in inner:
        columns = right.axes[-1]
        if (
            left.kind is Kind.LOGITS
            and right.kind is Kind.LOGITS
            and ours.is_feature
            and columns.is_feature
            and columns.size == ours.size > 1
            and theirs.role is Role.DATA
            and theirs.among(left.axes[-2:-1])
        ):
            step.flag(
                "axis-mismatch",
                f"{step.op} sums the features of {left} against the positions of {right}",
                "use transpose(-2, -1) on the second operand",
                axes=[theirs, columns],
            )


@check("einsum")
def _lone_letters(step: Step) -> None:
    """Report two letters that each stand on one operand only, where one letter was meant."""
    if step.signature is None or len(step.signature.operands) != 2:
        return
    (_, left), (_, right) = step.signature.operands
    summed = {k: axes for k, axes in labelled(step).items() if k not in step.signature.result}
    lone = {letter: axes[0] for letter, axes in summed.items() if len(axes) == 1 < axes[0].size}
    if len(lone) < len([axes for axes in summed.values() if axes[0].size > 1]):
        # "id,jd->" totals the dot products of every pair of rows.
        lone = {letter: axis for letter, axis in lone.items() if axis.role is not Role.DATA}
    for ours, theirs in itertools.product(lone.keys() & left, lone.keys() & right):
        if lone[ours].size == lone[theirs].size:
            first = einsum_name(step, 0, [*left].index(ours), ours)
            second = einsum_name(step, 1, [*right].index(theirs), theirs)
            step.flag(
                "axis-mismatch",
                f"einsum sums over {first!r} in its first operand and over {second!r} in its "
                f"second, each alone, though both have size {lone[ours].size}",
                f"to pair them, write {first!r} in place of {second!r}",
            )


@check("getitem")
def _shuffled(step: Step) -> None:
    """Report one index that picks from two tensors which were flattened in opposite orders."""
    if len(step.removed) != 1 or len(step.result.axes) != len(step.first.axes):
        return
    (merged,), index = step.removed, step.result.axes[0]
    if not merged.parts or any(part.role is not Role.DATA for part in merged.parts):
        return
    earlier, order = index.indexed, index.indexed_order
    index.indexed, index.indexed_order = merged.born, _sizes(merged)
    if earlier and _are_reversed(order, _sizes(merged)):
        orders = f"{_order(order, earlier)}, and {_order(_sizes(merged), merged.born)}"
        step.flag(
            "axis-mismatch",
            f"one index picks from two tensors that were flattened in different orders: {orders}",
            "transpose or permute one side before flattening",
            causes=[merged.born, earlier],
        )


@check(PATTERN)
def _names(step: Step) -> None:
    """Report a pattern that gives one axis a name which another axis is known by."""
    record, names = step.first, step.args[1]
    for position, (axis, name) in enumerate(zip(record.axes, names, strict=True)):
        if not (name and axis.root.asserted and axis.size > 1):
            continue
        for other, its_name in zip(record.axes, names, strict=True):
            if other.same(axis) or its_name == name:  # "batch batch" is a table of pairs
                continue
            called, place = other.root.called or (None, None)
            is_batch = means_batch(name, position) and other.root.batch and not axis.root.batch
            # Other names, such as `n` and `m`, mean the same only within one function.
            is_earlier = place and place < step.place and in_one_function(place, step.place)
            if is_batch or (is_earlier and called == name != (axis.root.called or (name,))[0]):
                step.flag(
                    "axis-mismatch",
                    f"the pattern calls {label(record, axis)} of {record} {name!r}, but "
                    f"{'the batch' if is_batch else 'that'} is axis {record.axes.index(other)}"
                    + (f", as named at {place}" if place else ""),
                    "a transpose is missing, or is one too many",
                    axes=[axis, other],
                )
