"""Explains an error that Python code raised about a tensor: einops, an assertion, unpacking."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from ....shapes.callsite import Site
from ....shapes.errors import ShapeError, move_axis_hint
from ..axes import Axis
from ..names import einops_call
from ..records import Record, Table
from ..source import nodes_at, statement_at
from .operators import Diagnosis

ABOUT_SHAPES = re.compile(r"size|shape|dim|scalar|elements|\b\d-?D\b|ambiguous", re.IGNORECASE)
_CHANNELS = ("c", "ch", "chan", "channel", "channels")


class Split(NamedTuple):
    """A call that cut axis `dim` of a tensor into some `parts`."""

    op: str
    place: Site
    record: Record
    dim: int
    parts: int


def diagnose_python(
    error: Exception,
    frames: Sequence[FrameType],
    place: Site,
    asked: Sequence[tuple[Record, Site]],
    latest: Split | None,
    table: Table,
) -> tuple[list[Record], Diagnosis] | None:
    """The tensors that an error is about and what is wrong with them, if it is about any.

    Args:
        asked: The tensors whose shapes were read since the last operation, and where.
        latest: That operation, if it was a split.
    """
    if isinstance(error, ShapeError):
        blamed = [(table[x], axis) for x, axis in error.blame if table.holds(x)]
        axes = [record.axes[axis] for record, axis in blamed]
        records = [record for record, _ in blamed] or _read_by(place, asked)
    elif call := einops_call(frames):
        records = [table[x] for x in call.tensors]
        if len(records) == 1 and (hint := _einops_hint(records[0], call.sides[0])):
            return records, Diagnosis(hint=hint, axes=records[0].axes[-1:])
        axes = []
    else:
        records, axes = _read_by(place, asked), []
        if "values to unpack" in str(error):
            return _unpacking(records, latest, place)
        if not isinstance(error, AssertionError | IndexError | TypeError | ValueError):
            return None
    # What the failing line made itself has no history to tell.
    made = {each: {each.source.place, *(c.event.place for c in each.changes)} for each in records}
    records = [each for each, places in made.items() if places - {None, place}]
    remark = re.sub(r"[(\[].*?[)\]]|axis \d+", "", str(error))  # less its shapes, which have all
    quoted = {int(number) for number in re.findall(r"\d+", remark)} - {0, 1}
    axes = axes or [a for record in records for a in record.axes if a.size in quoted][:2]
    return (records, Diagnosis(axes=axes, events=[r.shaped for r in records])) if records else None


def _read_by(place: Site, asked: Sequence[tuple[Record, Site]]) -> list[Record]:
    """The tensors whose shapes the failing statement read, or the `if` just around it."""
    nodes = list(nodes_at(place))[-2:]
    if not (len(nodes) == 2 and isinstance(nodes[0], ast.If) and isinstance(nodes[1], ast.Raise)):
        del nodes[:-1]
    first, last = (nodes[0].lineno, nodes[-1].end_lineno) if nodes else (place.line,) * 2
    lines = range(first, (last or first) + 1)
    return [record for record, at in asked if at.file == place.file and at.line in lines]


def _unpacking(
    records: list[Record], latest: Split | None, place: Site
) -> tuple[list[Record], Diagnosis] | None:
    """Explain `b, t, c = x.shape`, or `q, k, v = x.chunk(3)`, with another count on the right."""
    if latest and latest.place == place:
        axis = latest.record.axes[latest.dim]
        fact = f"{latest.op} cut axis {latest.dim}, of size {axis.size}, into {latest.parts}"
        return [latest.record], Diagnosis(fact, "check its dim, which is 0 by default", [axis])
    match records, statement_at(place):
        case [*_, x], ast.Assign([ast.Tuple(names)]) if len(names) != len(x.axes):
            fact = f"{len(names)} names are given the sizes of {x}"
            hint = "an axis is missing: look for a squeeze, an index or a reduction without keepdim"
            if len(names) < len(x.axes):
                hint = "there is an axis too many: look for an unsqueeze, a stack or a keepdim"
            return [x], Diagnosis(fact, hint, (), [x.shaped])
    return None


def _einops_hint(x: Record, names: Sequence[Sequence[str]]) -> str | None:
    """The hint for an image whose channels are not where a pattern has them."""
    at = next((i for i, name in enumerate(names) if len(name) == 1 and name[0] in _CHANNELS), None)
    if at is None or len(names) != len(x.axes) or _may_be_colours(x.axes[at]):
        return None
    for source in (len(x.axes) - 1, len(x.axes) - 3):
        if source >= 0 and _may_be_colours(x.axes[source]):
            return move_axis_hint(len(x.axes), source, at)
    return None


def _may_be_colours(axis: Axis) -> bool:
    return axis.size in (1, 3) or (axis.is_feature and axis.whole is None)
