"""Tells where a size came from."""

from __future__ import annotations

from collections.abc import Iterator

from ...ops.signature import Role
from ...ops.table import named
from ...shapes.errors import format_shape
from .axes import Axis, Event

Line = tuple[str, Event]

RECURRENT = named("recurrent")
_JOINS = named("cat stack")
_LONGEST = 6


def lineage(axis: Axis) -> Iterator[Axis]:
    """`axis`, then what it was resized or split from, and so on."""
    current: Axis | None = axis
    while current is not None:
        yield current
        current = current.source or current.whole


def oldest(axis: Axis) -> Axis:
    *_, last = lineage(axis)
    return last


def history(axis: Axis) -> list[Line]:
    """One line for each operation that changed the size of `axis`, latest first."""
    made = [each for each in lineage(axis) if each.born.place]
    changed = [each for each in made if each.born.before is not None] or made
    return [(_describe(each), each.born) for each in changed[:_LONGEST]]


def rounded(axis: Axis) -> Axis | None:
    """The latest axis in the lineage of `axis` that a stride did not divide evenly."""
    for each in lineage(axis):
        old = each.source
        if old and each.size * 2 <= old.size + 1 and old.size % each.size:
            return each
    return None


def is_joined(axis: Axis) -> bool:
    return axis.born.op in _JOINS


def change_in_words(event: Event) -> str:
    """An operation in words: `view at net.py:4 took (2, 6) to (3, 4)`."""
    after = format_shape(event.after)
    if event.op == "contiguous":
        return f"{event} had nothing to do, as if a transpose were missing before it"
    if event.before is None:
        return f"{event} made {after}"
    return f"{event} took {format_shape(event.before)} to {after}"


def constructed(layer: Event) -> str:
    return (
        f"{layer.op} was constructed at {layer.place}, with a weight of {format_shape(layer.after)}"
    )


def _describe(axis: Axis) -> str:
    event, size = axis.born, axis.size
    where, before = f"{event}", format_shape(event.before or ())
    if axis.parts and not axis.source:
        factors = "·".join(str(part.size) for part in axis.parts)
        how = "repeated" if any(p.role is Role.INSERTED for p in axis.parts) else "flattened"
        return f"{size} is {factors}, {how} from {before} by {where}"
    if axis.whole:
        return f"{size} is a piece of {axis.whole.size}: {change_in_words(event)}"
    if axis.source:
        return f"{size} was {axis.source.size} until {change_in_words(event)}"
    if axis.is_heads and event.op in RECURRENT:
        return f"{size} is the number of layers and directions in the state of {where}"
    if axis.is_feature:
        return (
            f"{size} is the number of features from {where}, which made {format_shape(event.after)}"
        )
    return f"{size} comes from {where}, which made {format_shape(event.after)}"
