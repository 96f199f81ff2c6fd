"""Explains an error that Python code raised about a tensor: einops, an assertion, unpacking."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from types import FrameType
from typing import NamedTuple

from ....functional.trees.leaves import tensors_in
from ....shapes.callsite import Site
from ....shapes.errors import ShapeError, move_axis_hint
from ..axes import Axis
from ..names import einops_call
from ..records import Record, Table
from ..source import nodes_at, statement_at
from ..stack import module_name
from .operators import Diagnosis

ABOUT_SHAPES = re.compile(r"size|shape|dim|scalar|elements|\b\d-?D\b|ambiguous", re.IGNORECASE)
_EINOPS_ABOUT_SHAPES = re.compile(r"Wrong shape|Shape mismatch|Expected \d+ dim")
# Numbers that are not the size of an axis at fault: shapes, ranks, axes and einops's arguments.
_OTHER_NUMBERS = re.compile(r"[(\[{].*?[)\]}]|(axis|chunks of) \d+|\d+[- ](dim|D\b)|hint: .*")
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
        if not _EINOPS_ABOUT_SHAPES.search(str(error)):
            return None
        records = [table[x] for x in call.tensors]
        if len(records) == 1 and (hint := _einops_hint(records[0], call.sides[0])):
            return records, Diagnosis(hint=hint, axes=records[0].axes[-1:])
        return _with_history(error, records)
    elif module_name(checker := frames[0]).startswith("jaxtyping."):
        given = tensors_in([checker.f_locals.get(name) for name in ("args", "kwargs", "out")])
        return _with_history(error, [*dict.fromkeys(table[x] for x in given if table.holds(x))])
    else:
        records, axes = _read_by(place, asked), []
        if "values to unpack" in str(error):
            return _unpacking(records, latest, place)
        if isinstance(error, TypeError):  # most are about a size's type, and not its value
            if not ABOUT_SHAPES.search(str(error).replace("torch.Size", "")):
                return None
        elif not isinstance(error, AssertionError | IndexError | ValueError):
            return None
    # What the failing line made itself has no history to tell.
    made = {each: {each.source.place, *(c.event.place for c in each.changes)} for each in records}
    return _with_history(error, [x for x, places in made.items() if places - {None, place}], axes)


def _with_history(
    error: Exception, records: list[Record], axes: Sequence[Axis] = ()
) -> tuple[list[Record], Diagnosis] | None:
    """Ask for the history of `axes`, or else of those whose sizes the message quotes."""
    remark = _OTHER_NUMBERS.sub("", str(error))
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
    statement = statement_at(place)
    if latest and latest.place == place:
        axis = latest.record.axes[latest.dim]
        fact = f"{latest.op} cut axis {latest.dim}, of size {axis.size}, into {latest.parts}"
        hint = "check its dim, which is 0 by default" if latest.dim == 0 else "check its sizes"
        match latest.op, statement:
            case "split", ast.Assign([ast.Tuple(names)]) if latest.parts * len(names) == axis.size:
                hint = f"split takes the size of each part: for {len(names)} parts, use chunk"
        return [latest.record], Diagnosis(fact, hint, [axis])
    match records, statement:
        case [*_, x], ast.Assign(
            [ast.Tuple(names)],
            ast.Attribute(attr="shape") | ast.Call(ast.Attribute(attr="size"), []),
        ) if len(names) != len(x.axes):
            fact = f"{len(names)} names are given the sizes of {x}"
            hint = "an axis is missing: add it, or look for a squeeze, an index or a reduction"
            if len(names) < len(x.axes):
                hint = "there is an axis too many: flatten it, or look for an unsqueeze or a stack"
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
