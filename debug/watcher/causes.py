"""Chooses the few lines that a report cites: those likeliest to hold the mistake.

Each line gets points. `python -m benchmarks.corpus` measures how often the right one is chosen.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from operator import itemgetter
from types import FrameType
from typing import NamedTuple

from ...ops.signature import Role
from ...ops.table import named
from ...shapes.callsite import Site
from .axes import Axis, Event, leaves
from .history import change_in_words, constructed, history, lineage, rounded
from .records import Change, Record
from .source import is_installed, last_assignment, sizes_written_for, variables_at
from .stack import is_library, variables

CERTAIN, LIKELY, POSSIBLE = 10.0, 5.0, 2.0
MOVES = named("permute t transpose movedim")

_MOST_CAUSES, _MOST_LINES = 3, 6
_RESHAPES = named("reshape flatten unflatten")
_CUTS = named("cat split chunk tensor_split")
_BYSTANDERS = named("expand repeat matmul einsum")  # they pass a mistake on, and rarely make one


class Cause(NamedTuple):
    """A line that may hold the mistake, with how likely that is and what the line did."""

    points: float
    place: Site | None
    text: str

    @classmethod
    def of(cls, points: float, event: Event) -> Cause:
        return cls(points, event.place, change_in_words(event))


def cite(
    place: Site, text: str, causes: Iterable[Cause], frames: Iterable[FrameType]
) -> tuple[list[str], list[Site]]:
    """The lines to add to a report at `place`, and its causes, likeliest first.

    Args:
        text: The rest of the report. The causes that it names already come first.
        frames: The stack, in which the user's own call is found if `place` is in a library.
    """
    ranked = sorted(causes, key=lambda cause: (not _is_named(cause.place, text), -cause.points))
    places = dict.fromkeys(cause.place for cause in ranked)
    others = [each for each in places if each and each != place][:_MOST_CAUSES]
    shown = (each.text for each in ranked if each.text and each.place in (place, *others))
    lines = list(dict.fromkeys(shown))[:_MOST_LINES]
    own = (f for f in frames if not (is_library(f) or is_installed(f.f_code.co_filename)))
    if is_installed(place.file) and (frame := next(own, None)):
        call = Site(frame.f_code.co_filename, frame.f_lineno)
        lines.append(f"called from {call}")
        others = list(dict.fromkeys([*others, call]))[:_MOST_CAUSES]
    return lines, others


def _is_named(place: Site | None, text: str) -> bool:
    return any(not rest[:1].isdigit() for rest in text.split(f"at {place}")[1:])


def causes_of(records: Sequence[Record], axes: Sequence[Axis]) -> list[Cause]:
    """Where the `axes` at fault got their sizes, and what put them where they are in `records`."""
    found = [cause for axis in axes for cause in _origins(axis, records)]
    words = {event: text for axis in axes for text, event in history(axis)}
    for record in records:
        found += changes_behind(record, [*axes, *misplaced(record, axes)], words)
        lacking = {size for other in records for size in other.shape} - {1, *record.shape}
        for change in record.changes[-2:]:
            lost = (axis for axis in change.before if axis not in leaves(change.after))
            if not change.event.layer and any(a.size in lacking and not a.parts for a in lost):
                found.append(Cause.of(POSSIBLE + 1, change.event))
    return found


def misplaced(record: Record, axes: Sequence[Axis]) -> list[Axis]:
    """The axes of a tensor that have the size which another tensor wants in another place."""
    wanted = {axis.size for axis in axes[:2] if axis not in record.axes} - {1}
    return [axis for axis in record.axes if axis.size in wanted]


def changes_behind(
    record: Record, axes: Sequence[Axis], words: Mapping[Event, str] = {}
) -> Iterator[Cause]:
    """The changes to a tensor that may have put `axes` at fault, the likeliest on each line."""
    ages: dict[Site | None, int] = {}
    scored = []
    for change in reversed(record.changes):
        age = ages.setdefault(change.event.place, len(ages))
        scored.append((_points(change, record, axes) - age / 2, change.event))
    best = {event.place: (points, event) for points, event in sorted(scored, key=itemgetter(0))}
    for rank, (points, event) in enumerate(sorted(best.values(), key=itemgetter(0), reverse=True)):
        points -= rank  # so that the other operands' likeliest are cited too
        if points > -2:
            yield Cause(points, event.place, words.get(event) or change_in_words(event))
            for other in (each for _, each in scored if each.place == event.place):
                made_one = any(axis.born is other for axis in axes)
                yield from sizes_given_to(other, points - (0.25 if made_one else 1))


def sizes_given_to(event: Event, points: float) -> Iterator[Cause]:
    """The line that wrote out the sizes of a reshape, if that is another."""
    if event.place and event.op in _RESHAPES and (name := sizes_written_for(event.place)):
        yield from _assigned(name, event.place, points)


def passed_along(tensor: object, frames: Iterable[FrameType]) -> Iterator[Cause]:
    """The calls that passed `tensor` down to the running function, and the line that set it."""
    callers = list(itertools.islice((f for f in frames if not is_library(f)), 4))
    for depth, frame in enumerate(callers):
        place = Site(frame.f_code.co_filename, frame.f_lineno)
        name = next((n for n in variables_at(place) if variables(frame).get(n) is tensor), None)
        # What launches the user's code, such as IPython or pytest, is no cause.
        is_launcher = is_installed(place.file) and not is_installed(callers[0].f_code.co_filename)
        if depth == 1 and not is_launcher:
            yield Cause(POSSIBLE, place, f"the input was passed in at {place}")
        if name is None or frame.f_code.co_name == "<module>" or last_assignment(name, place):
            yield from _assigned(name, place, POSSIBLE + 1) if name else ()
            return


def _assigned(name: str, before: Site, points: float) -> Iterator[Cause]:
    if place := last_assignment(name, before):
        yield Cause(points, place, f"{name} was set at {place}")


def _origins(axis: Axis, records: Sequence[Record]) -> Iterator[Cause]:
    """The calls that gave `axis` its size, and the constructor of the layer behind them."""
    lossy = rounded(axis)
    for age, (text, event) in enumerate(history(axis)):
        is_stride = lossy and event is lossy.born and event.op not in (*_CUTS, "getitem")
        points = LIKELY if is_stride else 0.5 if event.before is None else POSSIBLE - age / 2
        yield Cause(points, event.place, text)
        yield from sizes_given_to(event, points + 1) if age == 0 and axis.whole else ()
    # A size that the other operand has too is right, and only in the wrong place.
    is_misplaced = any(axis.size in each.shape and axis not in each.axes for each in records)
    for age, each in enumerate(lineage(axis)):
        if (layer := each.born.layer) and not (each.whole or each.parts):
            yield Cause(2.5 - 1.5 * age - 2 * is_misplaced, layer.place, constructed(layer))


def _points(change: Change, record: Record, axes: Sequence[Axis]) -> float:
    """How likely a change to `record` is to have put `axes` at fault."""
    before, after, op = change.before, change.after, change.event.op
    related = {part for axis in axes for each in lineage(axis) for part in (each, *each.parts)}
    touched = set(before).symmetric_difference(after)
    if op in MOVES:
        touched = {new for old, new in zip(before, after, strict=True) if old is not new}
    if not touched:  # It did nothing, where a transpose or a cut along another axis was needed.
        could_hide = op not in _RESHAPES or len(set(change.event.after)) < len(after)
        return 6 if could_hide and len(after) > 2 and not related.isdisjoint(after) else 0
    if change.event.layer or op in _BYSTANDERS:
        return 1
    is_slice = op == "getitem" and len(after) <= len(before)
    at_fault = not related.isdisjoint([*touched, *leaves(touched)])
    changes_rank = len(before) != len(after)
    signs = (
        (2, at_fault or (changes_rank and _shifts(change, axes))),
        (3, change.recuts),
        (4, op in _CUTS and _would_mend_elsewhere(change, axes)),
        (2, any(_is_unmoved_heads(axis, change, record) for axis in axes)),
        (1.5, _displaces_first_axis(change)),
        (1, changes_rank and 1 in record.shape and any(axis.size == 1 for axis in touched)),
        (0.5, change is record.changes[-1]),
    )
    return (-1 if is_slice else 3 if op in _CUTS else 2) + sum(n for n, shows in signs if shows)


def _shifts(change: Change, axes: Sequence[Axis]) -> bool:
    """Whether one of `axes` lies elsewhere when counted from the end, as broadcasting counts."""
    before, after = change.before[::-1], change.after[::-1]
    return any(before.index(a) != after.index(a) for a in axes if a in before and a in after)


def _would_mend_elsewhere(change: Change, axes: Sequence[Axis]) -> bool:
    """Whether a join or a split scaled another axis by just what the first two `axes` differ by."""
    pairs = [(a, b) for a, b in zip(change.before, change.after, strict=False) if a.size != b.size]
    if len(axes) < 2 or len(pairs) != 1 or pairs[0][1] in axes:
        return False
    (small, large), (least, most) = (sorted(a.size for a in two) for two in (pairs[0], axes[:2]))
    return any(axis in change.after for axis in axes[:2]) and small == -(-large * least // most)


def _is_unmoved_heads(axis: Axis, change: Change, record: Record) -> bool:
    """Whether `change` split off these heads, and nothing has moved them forward since."""
    is_ours = axis.is_heads and axis.born is change.event and axis in change.after
    return is_ours and axis in record.axes[change.after.index(axis) :]


def _displaces_first_axis(change: Change) -> bool:
    """Whether the first axis, which is usually the batch, was moved back, cut or removed."""
    before, after = leaves(change.before), leaves(change.after)
    if not (before and after) or before[0].size == 1 or before[0].role is Role.WEIGHT:
        return False
    if before[0].role is Role.RANGE:  # positions are shared by the batch, so they should not lead
        return after == [before[0], after[-1]] and after[-1].size == 1
    return before[0] is not after[0]
