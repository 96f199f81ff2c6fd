"""What the annotated values of one call have said so far about the axis names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..errors import ShapeError
from ..matching import Mismatch, Shape, Sizes, match
from ..messages import explain
from ..patterns import Axis, Pattern, names_of


class Claim(NamedTuple):
    """That the value called `label`, of this shape, matches this pattern."""

    label: str
    shape: Shape
    pattern: Pattern


class Reading(NamedTuple):
    """One consistent choice of sizes. A call has several while a union leaves the choice open.

    It keeps the claims that bound a name, or that hold a formula whose names are yet to be bound.
    """

    claims: tuple[Claim, ...]
    sizes: Sizes


def extended(reading: Reading, claims: Sequence[Claim]) -> Reading | None:
    """`reading` with `claims` added, or None if they contradict it."""
    together = (*reading.claims, *claims)
    sizes: Sizes = {}
    if _match(together, sizes, partial=True) is not None:
        return None
    names = [name for c in claims for axis in c.pattern.axes for name in names_of(axis.size)]
    says_more = len(sizes) > len(reading.sizes) or any(name not in sizes for name in names)
    return Reading(together, sizes) if says_more or _narrows_run(reading, claims) else reading


def _narrows_run(reading: Reading, claims: Sequence[Claim]) -> bool:
    """Whether `claims` hold a run of axes that so far has only had to broadcast."""
    exact = [axis.name for axis in _runs(reading.claims) if not axis.or_one]
    return len([axis for axis in _runs(claims) if axis.name and axis.name not in exact]) > 0


def _runs(claims: Sequence[Claim]) -> list[Axis]:
    return [
        claim.pattern.axes[claim.pattern.run] for claim in claims if claim.pattern.run is not None
    ]


def contradiction(reading: Reading, claims: Sequence[Claim]) -> ShapeError | None:
    """Why `claims` cannot be added to `reading`, if they cannot."""
    together = (*reading.claims, *claims)
    sizes: Sizes = {}
    mismatch = _match(together, sizes, partial=True)
    if mismatch is None:
        return None
    labels, shapes = [claim.label for claim in together], [claim.shape for claim in together]
    return explain(mismatch, labels, shapes, [claim.pattern for claim in together], sizes)


def distinct(readings: list[Reading]) -> list[Reading]:
    """Drop repeats, so that a list of unions does not multiply the readings at each item."""
    kept: list[Reading] = []
    for reading in readings:
        if not any(other.sizes == reading.sizes for other in kept):
            kept.append(reading)
    return kept


def conclude(reading: Reading) -> None:
    """Refuse a formula that was never checked, because nothing in the call bound its names."""
    _match(reading.claims, {}, partial=False)


def _match(claims: Sequence[Claim], sizes: dict[str, Any], *, partial: bool) -> Mismatch | None:
    return match([c.shape for c in claims], [c.pattern for c in claims], sizes, partial=partial)
