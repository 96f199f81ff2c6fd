"""Picks the operation at which a run first goes wrong, and the lines that may have led to it."""

from __future__ import annotations

import ast
import heapq
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from torch import nn

from ...shapes.callsite import Site
from ...shapes.errors import format_shape
from ..summaries.rows import kind_of
from ..watcher.source import function_at
from .recording import Operation, Recording

_MOST_CAUSES = 3
_FARTHEST = 6  # about how many lines that move axes are searched, on each path upstream

RESHAPES = {"reshape", "flatten", "unflatten"}
_ARRANGES = {"permute", "t", "transpose", "movedim", "squeeze", "unsqueeze", "getitem", "select"}
_ARRANGES |= {"cat", "stack", "split", "chunk", "unbind", "repeat", "repeat_interleave", "expand"}
_ARRANGES |= {*RESHAPES, "reduction", "unfold", "einsum", "resize", "shuffle", "counted"}
_LAYERS = {"linear", "convolution", "matmul", "attention", "recurrent", "normalization"}


class Location(NamedTuple):
    """An operation, and the lines that lead to it with a description of each, likeliest first."""

    operation: Operation
    causes: dict[Site, str]

    def lines(self) -> list[str]:
        return [
            f"there, {change(self.operation)}",
            *(f"before that, {text}" for text in self.causes.values()),
        ]


def first_wrong(last: Iterable[Operation], right: Mapping[Hashable, bool]) -> Operation | None:
    """The earliest wrong result that reaches one of `last` with no right result in between.

    Correct code has results that look wrong, such as one sample picked from the batch. Most lead
    to a right result, so the search does not get to them.
    """
    seen, waiting = set(), list(last)
    while waiting:
        operation = waiting.pop()
        if operation not in seen and not right.get(operation.key):
            seen.add(operation)
            waiting += operation.parents
    starts: list[Operation] = []
    affected: set[Operation] = set()
    for operation in sorted(seen, key=lambda operation: operation.time):
        if not affected.isdisjoint(operation.parents):
            affected.add(operation)
        elif operation.key in right:  # it was compared, and is wrong
            affected.add(operation)
            starts.append(operation)
    # Indices, such as those that sort tokens by expert, and ranges are seldom the mistake.
    return min(
        starts,
        key=lambda each: (not (each.is_float and each.operands), each.family not in RESHAPES),
        default=None,
    )


def locate(operation: Operation, shown: Recording, other: Recording | None) -> Location:
    """Rank the earlier operations that rearrange axes, as the likely causes of `operation`.

    Near ones come first, and so do those that move the axis that the experiment varied.

    Args:
        shown: The run whose shapes to report.
        other: A run at another size, which shows the axes that follow the input's.
    """
    start = shown.operations.get(operation.key, operation)
    scores: dict[Site, tuple[float, str]] = {}

    def offer(place: Site, score: float, text: str) -> None:
        if place != start.place and (place not in scores or score < scores[place][0]):
            scores[place] = score, text

    waiting, seen = [(0.0, -start.time, start)], {start}
    while waiting and waiting[0][0] < _FARTHEST:
        distance, _, each = heapq.heappop(waiting)
        penalty = _penalty(each, other)
        if penalty is not None:
            offer(each.place, distance + penalty, change(each))
            if each.family in RESHAPES and (place := _sizes_written_at(each.place)):
                text = f"the sizes for {each.name} are set at {place}"
                offer(place, distance + penalty + (each is not start) * 1.5, text)
        for parent in each.parents:
            if parent not in seen:
                seen.add(parent)
                step = 0.0 if parent.place == each.place else 1.0 if penalty == 0 else 0.1
                step += 1.5 * (each.family in _LAYERS and each is not start)
                heapq.heappush(waiting, (distance + step, -parent.time, parent))
    best = sorted(scores, key=lambda place: scores[place][0])[:_MOST_CAUSES]
    return Location(start, {place: scores[place][1] for place in best})


def _penalty(operation: Operation, other: Recording | None) -> float | None:
    """What to add to the operation's distance when ranking it. None if it cannot be a cause."""
    if operation.name == "contiguous":  # often all that is left where a transpose is missing
        return 0.5
    if operation.family == "softmax":  # attention's is over the last axis
        return 0.5 if operation.dim in (-1, len(operation.shape or ()) - 1) else -2.0
    if operation.name in ("tril", "triu") or (
        operation.family == "comparison" and len(operation.operands) > 1
    ):
        return 0.0  # it makes a mask
    if operation.family not in _ARRANGES:
        return None
    same = other.operations.get(operation.key) if other else None
    if same is None or not operation.operands:
        return 1.0
    before = map(_varying, operation.operands, same.operands)
    return 2.0 if _varying(operation.shape or (), same.shape or ()) in before else 0.0


def _varying(shape: Iterable[int], resized: Iterable[int]) -> list[bool]:
    return [size != other for size, other in zip(shape, resized, strict=False)]


def _sizes_written_at(place: Site) -> Site | None:
    """For `x.view(shape)`, the earlier line of the same function that says `shape = (...)`."""
    function = function_at(place)
    nodes = list(ast.walk(function)) if function else []
    calls = [
        node
        for node in nodes
        if isinstance(node, ast.Call) and node.lineno <= place.line <= (node.end_lineno or 0)
    ]
    names = {ast.unparse(argument).lstrip("*") for call in calls for argument in call.args}
    lines = [
        node.lineno
        for node in nodes
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Tuple | ast.BinOp)
        and any(isinstance(part, ast.Tuple) for part in ast.walk(node.value))
        and node.lineno < place.line
        and ast.unparse(node.targets[0]) in names
    ]
    return Site(place.file, max(lines)) if lines else None


def change(operation: Operation) -> str:
    """An operation in words: `view at net.py:4 takes (2, 6) to (3, 4)`."""
    given = " and ".join(map(format_shape, operation.operands[:3]))
    where = f"{operation.name} at {operation.place}"
    if operation.shape is None:
        return f"{where} is given {given}"
    result = format_shape(operation.shape)
    return f"{where} takes {given} to {result}" if given else f"{where} makes {result}"


def name_of(module: nn.Module, root: nn.Module) -> str:
    """A module's path and kind: `encoder.2, GRU(8, 8)`."""
    return ", ".join(filter(None, [path_of(module, root), kind_of(module)]))


def path_of(module: nn.Module, root: nn.Module) -> str:
    return next((path for path, part in root.named_modules() if part is module), "")
