"""Axes that an operation lines up because their sizes agree, though they are different axes."""

from __future__ import annotations

import math
from collections.abc import Sequence

from .axes import Axis, Role, leaves, means_batch, unify
from .records import Kind, Record
from .step import Step

Pairs = Sequence[tuple[Axis, Axis]]

_ANY_VECTOR = ""
_PUTS_SCORES = frozenset({"add", "sub", "masked_fill", "where"})


def label(record: Record, axis: Axis) -> str:
    """An axis of a tensor in words: `axis 0 (batch)`."""
    root = axis.root
    what = root.name or ("batch" if root.batch else "")
    what = what or ("heads" if axis.is_heads else "features" if axis.is_feature else "")
    return f"axis {record.axes.index(axis)}" + (f" ({what})" if what else "")


def _alike(first: Axis, second: Axis) -> bool:
    """Whether two axes are known to be one, by identity or by name."""
    ours, theirs = first.root, second.root
    return ours is theirs or (
        first.size == second.size
        and ((ours.batch and theirs.batch) or (ours.name is not None and ours.name == theirs.name))
    )


def _home(axis: Axis, met: Axis, other: Record, pairs: Pairs) -> Axis | None:
    """Where `axis` belongs in `other`, if not at `met` and nothing else has taken that place."""
    if not (axis.varies and met.varies) or axis.size != met.size or _alike(axis, met):
        return None
    taken = [each for pair in pairs if _alike(*pair) for each in pair]
    homes = (each for each in other.axes if _alike(axis, each) and each not in taken)
    return next(homes, None)


def line_up(step: Step, first: Record, second: Record) -> None:
    """Check the axes that broadcasting pairs up, and take each pair for one axis if all is well."""
    small, large = sorted((second, first), key=lambda r: (len(r.axes), math.prod(r.shape)))
    pairs = list(zip(small.axes[::-1], large.axes[::-1], strict=False))
    if check_order(step, small, large, pairs) or _check_broadcast(step, small, large, pairs):
        return
    varying = [axis for axis in small.axes if axis.varies]
    # A table that is shared by the whole batch may serve another axis next time.
    per_sample = len(small.axes) == len(large.axes) and small.axes[:1] == tuple(varying[:1])
    if per_sample and (len(varying) > 1 or small.shape == large.shape):
        for pair in pairs:
            unify(*pair)


def _check_broadcast(step: Step, small: Record, large: Record, pairs: Pairs) -> bool:
    lower = len(small.axes) < len(large.axes)
    reduced = lower and small.is_reduction
    for axis, met in reversed(pairs):
        home = _home(axis, met, large, pairs)
        # Rows and columns of `x @ x.T` are one axis, so only their order tells them apart.
        if reduced and small.over in large.axes and axis is not met and axis.size > 1:
            home = axis if axis in large.axes and met.size > 1 else home
        if home is None:
            continue
        if lower or _is_crossed(step, small, large, axis, met, home):
            _report_broadcast(step, small, large, axis, met, home, reduced)
            return True
    _note_vector(step, small, large, pairs)
    return lower and _check_channel_vector(step, small, large)


def _note_vector(step: Step, small: Record, large: Record, pairs: Pairs) -> None:
    """Remember how a vector was rightly applied to a square, which may excuse a later use."""
    varying = [(axis, met) for axis, met in pairs if axis.varies]
    if len(varying) == 1 and large.shape.count(varying[0][0].size) > 1:
        ((axis, met),) = varying
        if _alike(axis, met):
            axis.applied |= {(step.op, small.source.op)}
        if len(small.axes) == 1:
            met.applied |= {(step.op, _ANY_VECTOR)}


def _is_crossed(
    step: Step, small: Record, large: Record, axis: Axis, met: Axis, home: Axis
) -> bool:
    """Whether tensors of one rank disagree, though a transpose or a `None` was written by hand."""
    if all(each.among(large.axes) for each in small.axes):  # a tensor and its own transpose
        masked = {(r.kind is Kind.MASK, r.learned) for r in (small, large)} == {
            (True, False),
            (False, True),
        }
        return (len(small.axes) > 2 and axis.root.batch) or (
            masked and Kind.SCORES not in (small.kind, large.kind)
        )
    if axis.root.batch or met.root.batch or (axis.root.name and met.root.name):
        return len(small.axes) > 2 or met.is_feature
    if axis.is_feature or not met.is_feature:
        # Sequence-first against batch-first, with the features in place.
        swapped = len(small.axes) == 3 and {axis, small.axes[large.axes.index(home)]} == set(
            small.axes[:2]
        )
        return swapped and _alike(small.axes[large.axes.index(home)], met) and met.role is Role.DATA
    # A layer may make one score for each position, and those are then masked by position.
    facing = small.axes[large.axes.index(home)]
    return facing.is_feature or met.is_heads or step.op not in _PUTS_SCORES


def _report_broadcast(
    step: Step, small: Record, large: Record, axis: Axis, met: Axis, home: Axis, reduced: bool
) -> None:
    source, op = small.source, step.op
    is_mask = not reduced and (small.kind is Kind.MASK or op in ("masked_fill", "where"))
    is_mask |= op == "scaled_dot_product_attention"
    fact = (
        f"{op} broadcasts {'the mask ' * is_mask}{small} against {large}: its {label(small, axis)} "
        f"belongs with {label(large, home)}, but lands on {label(large, met)}"
    )
    if reduced:
        rule, hint = "keepdim", f"pass keepdim=True to {source}"
    elif small.shape == large.shape:
        rule = "mask-axis" if is_mask else "axis-mismatch"
        hint = "transpose or permute one side, so that the axes agree"
    else:
        rule = "mask-axis" if is_mask else "axis-mismatch"
        hint = "broadcasting starts from the last axis: unsqueeze until each axis meets its own"
        if home is large.axes[0]:
            hint += ", with the batch first"

    def is_meant_for_columns() -> bool:
        """Whether it scales both sides of a graph's matrix, or iterates a product with it."""
        iterated = op in ("mul", "add") and (op, _ANY_VECTOR) in met.applied
        return iterated or (op, source.op) in axis.applied

    on_square = len(small.axes) == 1 and met.is_feature == home.is_feature
    unless = is_meant_for_columns if on_square else None
    step.flag(rule, fact, hint, causes=[source, small.shaped], unless=unless)


def _check_channel_vector(step: Step, small: Record, large: Record) -> bool:
    """Report a parameter with one value per channel that lands on a map's width."""
    if len(small.axes) != 1 or len(large.axes) < 3 or large.arranged:
        return False
    vector, channels, last = small.axes[0], large.axes[1], large.axes[-1]
    if not (
        vector.role is Role.WEIGHT
        and channels.is_feature
        and channels.born.op.startswith("conv")
        and not last.is_feature
        and vector.size == channels.size == last.size > 1
    ):
        return False
    ones = ", 1" * (len(large.axes) - 2)
    step.flag(
        "feature-axis",
        f"{step.op} broadcasts the parameter {small} along the last axis of {large}, "
        "whose channels are axis 1",
        f"use view(-1{ones}) on the parameter",
    )
    return True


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
            not _alike(a, b) and a.role is Role.DATA and a.among(theirs.parts) for a, b in facing
        )
        tiled = (ours.parts[0].role is Role.INSERTED) != (theirs.parts[0].role is Role.INSERTED)
        if moved or (tiled and _are_reversed(ours, theirs)):
            _report_order(step, first, second, ours, theirs)
            return True
    return False


def _are_reversed(ours: Axis, theirs: Axis) -> bool:
    """Whether two axes were merged from the same two unequal sizes, in opposite orders."""
    sizes = [part.size for part in ours.parts]
    return len(sizes) == 2 and sizes != sizes[::-1] == [part.size for part in theirs.parts]


def _report_order(step: Step, first: Record, second: Record, ours: Axis, theirs: Axis) -> None:
    orders = ["·".join(str(part.size) for part in axis.parts) for axis in (ours, theirs)]
    repeated = any(part.role is Role.INSERTED for part in leaves((ours, theirs)))
    is_mask = Kind.MASK in (first.kind, second.kind)
    step.flag(
        "mask-axis" if is_mask else "axis-mismatch",
        f"{step.op} pairs {first} with {second}, which were flattened in different orders: "
        f"{orders[0]} by {ours.born}, "
        f"{orders[1]} by {theirs.born}",
        "repeat copies the whole batch, and repeat_interleave each sample: use the other"
        if repeated
        else "transpose or permute one side before flattening, so that both have the batch first",
        causes=[ours.born, theirs.born],
    )


def check_targets(step: Step, prediction: Record, target: Record, pairs: Pairs) -> bool:
    """Report targets that lie in another order than their predictions."""
    for ours, theirs in pairs:
        if _are_reversed(ours, theirs):
            _report_order(step, prediction, target, ours, theirs)
            return True
    if check_order(step, prediction, target, pairs):
        return True
    # A symmetric matrix is rightly held against its own transpose.
    if set(prediction.axes) == set(target.axes) or len(prediction.axes) < 3:
        return False
    return check_crossed(step, prediction, target, pairs)


def check_crossed(step: Step, first: Record, second: Record, pairs: Pairs) -> bool:
    """Report a pair of which one axis is known to stand elsewhere in the other's tensor."""
    if check_order(step, first, second, pairs):
        return True
    for pair in pairs:
        for (axis, met), ours, theirs in ((pair, first, second), (pair[::-1], second, first)):
            if axis.role is Role.DATA and (home := _home(axis, met, theirs, pairs)):
                step.flag(
                    "axis-mismatch",
                    f"{step.op} pairs {label(ours, axis)} of {ours} with {label(theirs, met)} of "
                    f"{theirs}, but it belongs with {label(theirs, home)} there",
                    "one side lacks a transpose or permute",
                    causes=[theirs.shaped, ours.shaped],
                )
                return True
    return False


def check_product(step: Step, left: Record, right: Record, outer: Pairs, inner: Pairs) -> bool:
    """Check a matrix product's batch axes, and that it does not sum features against positions."""
    if len(left.axes) == len(right.axes) and check_crossed(step, left, right, outer):
        return True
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
            )
            return True
    return False


def check_names(step: Step, names: Sequence[str | None]) -> None:
    """Report a pattern that calls one axis the batch while another is known to be."""
    record = step.first
    for position, (axis, name) in enumerate(zip(record.axes, names, strict=True)):
        named_otherwise = axis.root.name and not axis.root.batch and axis.size > 1
        if name and means_batch(name, position) and named_otherwise:
            known = (each for each in record.axes if each.root.batch and each.size == axis.size)
            if batch := next(known, None):
                step.flag(
                    "axis-mismatch",
                    f"the pattern calls {label(record, axis)} of {record} {name!r}, "
                    f"but the batch is axis {record.axes.index(batch)}",
                    "the sizes agree only by chance: a transpose is missing, or is one too many",
                    causes=[record.shaped],
                )
