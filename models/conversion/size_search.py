"""Finds sizes for the named axes that meet some conditions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from ...shapes.requirements import Requirement
from .tracing.sizes import Comparison

Condition: TypeAlias = Requirement | Comparison

_NEARBY = 1024


def find_sizes(conditions: Sequence[Condition], start: dict[str, int]) -> dict[str, int] | None:
    """Positive sizes near `start` at which all hold, or None. It changes one size at a time."""
    distinct = {
        (c.left, c.relation, c.right, getattr(c, "answer", True)): c
        for c in conditions
        if c.names <= start.keys()
    }
    sizes = start
    while broken := [c for c in distinct.values() if not _holds(c, sizes)]:
        wanted = [broken[0], *(c for c in distinct.values() if _holds(c, sizes))]
        trials = (
            {**sizes, name: size}
            for name in sorted(broken[0].names)
            for size in _candidates(sizes[name], broken[0])
        )
        found = next((t for t in trials if all(_holds(c, t) for c in wanted)), None)
        if found is None:
            return None
        sizes = found
    return sizes


def _holds(condition: Condition, sizes: dict[str, int]) -> bool:
    try:
        return condition.holds(sizes)
    except ZeroDivisionError:
        return False


def _candidates(now: int, condition: Condition) -> Iterator[int]:
    """Nearest first, but 1 last, since it is often a special case of its own."""
    for step in range(1, _NEARBY):
        yield from (size for size in (now + step, now - step) if size > 1)
    for side in (condition.left, condition.right):
        yield from (size for size in (side, side + 1) if isinstance(size, int) and size > 1)
    yield from (2**power for power in range(11, 32))
    yield 1
