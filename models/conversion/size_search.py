"""Finds sizes for the named axes that meet some conditions."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from ...shapes.requirements import Requirement
from .tracing.sizes import Comparison

Condition: TypeAlias = Requirement | Comparison

_NEARBY = 1024
_LARGEST_PATCH = 64


def find_sizes(conditions: Sequence[Condition], start: dict[str, int]) -> dict[str, int] | None:
    """Positive sizes near `start` at which all hold, or None."""
    distinct = {
        (c.left, c.relation, c.right, getattr(c, "answer", True)): c
        for c in conditions
        if c.names <= start.keys()
    }
    sizes = start
    while broken := [c for c in distinct.values() if not _holds(c, sizes)]:
        wanted = [broken[0], *(c for c in distinct.values() if _holds(c, sizes))]
        trials = (sizes | change for change in _changes(sizes, broken[0]))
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


def _changes(sizes: dict[str, int], condition: Condition) -> Iterator[dict[str, int]]:
    """Changes of one size, then of several, as when an image must divide into patches."""
    names = sorted(condition.names)
    yield from ({name: size} for name in names for size in _candidates(sizes[name], condition))
    for count, patch in itertools.product((2, 3), range(2, _LARGEST_PATCH + 1)):
        for chosen in itertools.combinations(names, count):
            yield {name: sizes[name] + -sizes[name] % patch for name in chosen}


def _candidates(now: int, condition: Condition) -> Iterator[int]:
    """Nearest first, but 1 last, since it is often a special case of its own."""
    for step in range(1, _NEARBY):
        yield from (size for size in (now + step, now - step) if size > 1)
    for side in (condition.left, condition.right):
        yield from (size for size in (side, side + 1) if isinstance(size, int) and size > 1)
    yield from (2**power for power in range(11, 32))
    yield 1
