"""Reshapes where a transpose was meant.

Merging and splitting whole axes is never reported. A reshape that cuts across axes, and whose
sizes suggest a reordering, marks its axes as scrambled. It is reported when a layer uses one.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ....functional.trees.leaves import tensors_in
from ....ops.signature import Role
from ....shapes.errors import format_shape
from ..axes import Axis, Event, Scramble, Shape, Use, leaves, merge
from ..records import Record, Recut, Suspicion
from ..step import Step
from .subscriptions import check, check_pairs

_RESHAPES = frozenset({"view", "reshape", "unflatten"})
_CLASSIFIERS = ("cross_entropy", "nll_loss")
_REORDER = "move the axes with transpose or permute, and reshape only to merge or split them"


def check_used(step: Step, axes: Iterable[Axis], use: Use) -> bool:
    """Report the reshape that scrambled one of `axes`, if this use of it shows the mistake."""
    for axis in axes:
        for each in (axis, *axis.parts):
            if each.scramble and use & each.scramble.proof:
                _report(step, each.scramble)
                return True
    return False


@check("matmul einsum tensordot cell cdist", "reshape")
def _used_as_features(step: Step) -> None:
    check_used(step, step.removed, Use.FEATURES)


@check("recurrent cell")
def _used_as_a_state(step: Step) -> None:
    for state in tensors_in(step.arguments.get("hx")):
        check_used(step, step.of(state).axes, Use.ANY)


@check("convolution")
def _convolved(step: Step) -> None:
    check_used(step, step.first.axes[2 - len(step.operand("weight").axes) :], Use.POSITIONS)


@check("pool")
def _pooled(step: Step) -> None:
    check_used(step, step.removed, Use.POSITIONS)


@check("attention")
def _used_by_attention(step: Step) -> None:
    for record in map(step.operand, ("query", "key", "value")):
        check_used(step, record.axes[-2:-1], Use.POSITIONS)
        check_used(step, record.axes[-1:], Use.FEATURES)


@check("reduction")
def _used_for_statistics(step: Step) -> None:
    if any(axis.scramble for axis in step.result.axes):
        check_used(step, step.removed, Use.STATISTICS)


@check("reshape flatten unflatten squeeze")
def _reshaped(step: Step) -> None:
    if hint := _forgotten_permute(step, step.first):
        _scramble_all(step, hint)
        return
    for recut in step.recuts:
        _suspect_recut(step, recut)
    _suspect_heads(step, [axis for axis in step.result.axes if axis.size > 1])


@check_pairs()
def _met(step: Step, first: Record, second: Record) -> None:
    """Report a scrambled tensor that is combined with one that still has the original axes."""
    if first.shape != second.shape:
        return
    for ours, theirs in ((first, second), (second, first)):
        for axis, met in zip(ours.axes, theirs.axes, strict=True):
            if axis.scramble and Use.ANY in axis.scramble.proof and not met.scramble:
                cut = [each.whole for each in leaves([axis]) if each.whole]
                shared = any(met.among(cut) or each.among(theirs.axes) for each in leaves(cut))
                if shared or (met.is_feature and _stands_for_features(ours, axis)):
                    _report(step, axis.scramble)


def _stands_for_features(record: Record, axis: Axis) -> bool:
    """Whether `axis` is as long as the features that a reshape mixed into other axes."""
    cut = leaves(each.whole for each in leaves(record.axes) if each.whole)
    return any(each.is_feature and each.size == axis.size for each in [*cut, *leaves(record.axes)])


def _report(step: Step, scramble: Scramble) -> None:
    event = scramble.event
    before, after = event.before or (), event.after
    fact = f"{event.op} reads {format_shape(before)} as {format_shape(after)}"
    old = next((c.before for r in step.records for c in r.changes if c.event is event), ())
    if before[0] != after[0] and old and old[0].role is Role.DATA:
        fact += f", changing the leading (batch) axis from {before[0]} to {after[0]}"
    what = "takes its samples and classes from" if step.op in _CLASSIFIERS else "uses"
    fact += f": that mixes axes instead of moving them, and {step} {what} the result"
    step.flag("reshape", fact, scramble.hint, at=event, axes=old)


def _suspect_recut(step: Step, recut: Recut) -> None:
    """Mark the new axes if their sizes suggest a reordering of the old ones."""
    given, old, new, clean = recut
    roles = {axis.role for axis in old}
    is_bias = roles == {Role.RANGE, Role.FEATURE} and len(old) > 2  # for each pair, and each head
    if roles <= {Role.FEATURE, Role.WEIGHT, Role.RANGE} and not is_bias:
        return
    if any(axis.source and axis.source.scramble for axis in old):
        return  # the second half of a skew
    sizes = [axis.size for axis in new]
    leading = old[0] is leaves(step.first.axes)[0]
    if len(given) == 1 and not _looks_like_patches(step.event):
        # One merged axis is split another way, as when an upsampled axis is cut into windows.
        whole = leading or all(axis.whole is None for axis in old)
        if whole and sorted(sizes) == sorted(axis.size for axis in old):
            _mark(new, Scramble(step.event, Use.ANY, _REORDER))
        return
    if len(old) > 2 and _only_splits_features(step.first, old[-1], new):
        return
    if not (_is_displaced(old, sizes) or _looks_like_patches(step.event)):
        if not clean and old[0].is_feature and old[0].size % sizes[-1] == 0:
            # A detector's boxes, cut from channels that were never moved last. Capsules are too.
            _mark(new, Scramble(step.event, Use.SAMPLES, _REORDER))
        return
    hint = _hint(step.event)
    if clean and len(old) == len(new) == 2 and not _spells_a_transpose(step):
        outer, inner = old
        if new[0].parts and not outer.is_feature and (leading or inner.is_feature):
            # Chunks or heads folded into the batch: harmless while they stay there.
            _mark(new[:1], Scramble(step.event, Use.FEATURES | Use.POSITIONS, hint))
            return
        if new[1].parts and not outer.is_feature:
            # Neighbouring frames stacked into one: harmless while they stay frames.
            proof = Use.ANY if leading and not inner.is_feature else Use.FEATURES
            _mark(new[:1], Scramble(step.event, proof, hint))
            return
    # Statistics over groups are taken along mixed axes, but those divide evenly.
    proof = Use.ANY if clean else Use.ANY | Use.STATISTICS
    _mark([axis for axis in new if not axis.is_feature], Scramble(step.event, proof, hint))


def _only_splits_features(x: Record, last: Axis, new: list[Axis]) -> bool:
    """Whether each position's features become several rows, as a detector's anchors do."""
    is_split = last.is_feature and len(new) == 2 and new[1].whole is last
    # As many rows as features reads like a transpose, unless they were just put last by hand.
    return is_split and (new[0].size != last.size or x.arranged)


def _spells_a_transpose(step: Step) -> bool:
    """Whether a matrix of data is given its own sizes, reversed and written out in full."""
    x = step.first
    sizes = step.arguments.get("shape")
    return (
        len(x.axes) == 2 and not x.axes[1].is_feature and sizes in (x.shape[::-1], [*x.shape[::-1]])
    )


@check("getitem")
def _skewed(step: Step) -> None:
    """Relative attention skews its scores by reshaping across axes and dropping the first row."""
    for axis, _, cut in step.slices:
        if axis.scramble and cut.start:
            axis.scramble.proof = Use(0)


@check("getitem")
def _picked_from(step: Step) -> None:
    """Report `x[..., 0]` of a view that only reordered its sizes, as of pairs of coordinates."""
    last = step.first.axes[-1:]
    if len(step.result.axes) < len(step.first.axes) and last[0] not in step.result.axes:
        event = last[0].scramble and last[0].scramble.event
        if event and sorted(event.before or ()) == sorted(event.after) and len(event.after) > 2:
            check_used(step, last, Use.FEATURES)


def _mark(axes: Iterable[Axis], scramble: Scramble) -> None:
    for axis in axes:
        if axis.born is scramble.event:
            axis.scramble = scramble


def _is_displaced(old: Sequence[Axis], sizes: Sequence[int]) -> bool:
    """Whether a size that the old axes had, singly or together, turns up in another place."""
    known = {axis.whole.size for axis in old if axis.whole and axis.is_feature}
    for start in range(len(old)):
        for stop in range(start + 1, len(old) + 1):
            known.add(math.prod(axis.size for axis in old[start:stop]))
    return not known.isdisjoint(sizes)


def _looks_like_patches(event: Event) -> bool:
    """Whether an image is reshaped straight to square patches, or to a multiple of its size."""
    before, after = event.before or (), event.after
    if len(before) < 4 or len(after) < 3:
        return False
    height, width = before[-2:]
    if len(after) == 4:
        low, high = sorted([(height, width), (after[2], after[3])])
        scale = high[0] // low[0]
        return scale > 1 and (low[0] * scale, low[1] * scale) == high
    if len(before) != 4 or len(after) != 3 or after[-1] % before[1]:
        return False
    side = math.isqrt(after[-1] // before[1])
    square = side > 1 and side * side * before[1] == after[-1]
    rows = before[1] == 1 and after[-1] % width == 0
    return square and not rows and height % side == width % side == 0


def _hint(event: Event) -> str:
    order = _permutation(event.before or (), event.after)
    return f"use permute{format_shape(order)} to move the axes" if order else _REORDER


def _permutation(before: Shape, after: Shape) -> list[int] | None:
    if sorted(before) != sorted(after):
        return None
    order: list[int] = []
    for size in after:
        order.append(next(i for i, each in enumerate(before) if each == size and i not in order))
    return order


def _suspect_heads(step: Step, axes: list[Axis]) -> None:
    """Mark an axis that merges each head's width with the positions, leaving the heads outside."""
    if not axes or len(axes[-1].parts) != 2:
        return
    positions, width = sorted(axes[-1].parts, key=lambda part: part.is_feature)
    heads = [axis for axis in leaves(axes[:-1]) if axis.is_heads]
    if heads and width.is_feature and positions.role is Role.DATA and positions.born.op != "stack":
        # With other sizes this is a plain flatten, unless it fails.
        proof = Use.FEATURES if math.prod(h.size for h in heads) == positions.size else Use(0)
        hint = "transpose or permute the heads (or directions) next to their width, then merge"
        _mark(axes[-1:], Scramble(step.event, proof, hint))


def _forgotten_permute(step: Step, record: Record) -> str | None:
    """A hint, if two axes were just split into blocks and are now merged or reordered by a view."""
    split, shape = record.shaped, step.event.after
    if split.op not in _RESHAPES or split.time < record.source.time or shape == split.before:
        return None
    cut = {axis.whole for axis in record.axes if axis.born is split and axis.whole}
    is_reordered = shape != record.shape and sorted(shape) == sorted(record.shape)
    if len(cut) < 2 or not (2 < len(shape) < len(record.axes) or is_reordered):
        return None
    if any(axis.is_feature for axis in cut):
        return None
    return f"permute the blocks that {split.op} made at {split.place} before merging them"


def _scramble_all(step: Step, hint: str) -> None:
    """Mark every axis of the result as scrambled, apart from a last one that is unchanged."""
    old, result = [axis for axis in step.first.axes if axis.size > 1], step.result
    sizes = [size for size in result.shape if size > 1]
    kept = old[-1:] if old[-1].whole is None and old[-1].size == sizes[-1] else []
    axes = merge(old[: len(old) - len(kept)], step.event)
    pieces = axes.split(sizes[: len(sizes) - len(kept)], step.event)
    _mark(pieces, Scramble(step.event, Use.ANY, hint))
    new = iter([*pieces, *kept])
    result.axes = tuple(next(new) if axis.size > 1 else axis for axis in result.axes)


@dataclass(frozen=True)
class Squeezed(Suspicion):
    """A bare `squeeze()` removed the first axis. That only ever explains a later failure."""

    def remark(self) -> str:
        event = self.event
        return (
            f"squeeze() at {event.place} took {format_shape(event.before or ())} to "
            f"{format_shape(event.after)}, dropping a batch of one; name the axis to squeeze"
        )


@check("squeeze")
def _squeezed(step: Step) -> None:
    if step.arguments.get("dim") is None and step.first.shape[:1] == (1,):
        step.result.suspect(Squeezed(step.event))
