"""The sizes that axis names are bound to, as one call's annotations are checked in turn."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..errors import ShapeError
from ..matching import Mismatch, Shape, Sizes, match
from ..messages import explain
from ..patterns import Axis, Pattern, names_of


class Constraint(NamedTuple):
    """A shape that must match a pattern. `label` names the value in messages."""

    label: str
    shape: Shape
    pattern: Pattern


class Binding(NamedTuple):
    """One consistent size for each name. A call has several if several members of a union fit.

    It keeps the constraints that bound a name, or that have a formula with a name not yet bound.
    """

    constraints: tuple[Constraint, ...]
    sizes: Sizes


def extended(binding: Binding, constraints: Sequence[Constraint]) -> Binding | None:
    """`binding` with `constraints` added, or None if they contradict it."""
    together = (*binding.constraints, *constraints)
    sizes: Sizes = {}
    if _match(together, sizes, partial=True) is not None:
        return None
    names = [name for c in constraints for axis in c.pattern.axes for name in names_of(axis.size)]
    is_new = len(sizes) > len(binding.sizes) or any(name not in sizes for name in names)
    return Binding(together, sizes) if is_new or _narrows_run(binding, constraints) else binding


def _narrows_run(binding: Binding, constraints: Sequence[Constraint]) -> bool:
    """Whether `constraints` have a `*name` that so far has appeared only as `*#name`."""
    exact = [axis.name for axis in _runs(binding.constraints) if not axis.or_one]
    return len([axis for axis in _runs(constraints) if axis.name and axis.name not in exact]) > 0


def _runs(constraints: Sequence[Constraint]) -> list[Axis]:
    return [axis for c in constraints for axis in c.pattern.axes if axis.is_run]


def contradiction(binding: Binding, constraints: Sequence[Constraint]) -> ShapeError | None:
    """The error if `constraints` contradict `binding`, or else None."""
    together = (*binding.constraints, *constraints)
    sizes: Sizes = {}
    mismatch = _match(together, sizes, partial=True)
    if mismatch is None:
        return None
    labels, shapes = [c.label for c in together], [c.shape for c in together]
    return explain(mismatch, labels, shapes, [c.pattern for c in together], sizes)


def distinct(bindings: list[Binding]) -> list[Binding]:
    """Drop repeats, so that a list of unions does not multiply the bindings at each item."""
    kept: list[Binding] = []
    for binding in bindings:
        if not any(other.sizes == binding.sizes for other in kept):
            kept.append(binding)
    return kept


def require_all_bound(binding: Binding) -> None:
    """Refuse a formula that was never checked, because nothing in the call bound its names."""
    _match(binding.constraints, {}, partial=False)


def _match(constraints: Sequence[Constraint], sizes: Sizes, *, partial: bool) -> Mismatch | None:
    shapes, patterns = [c.shape for c in constraints], [c.pattern for c in constraints]
    return match(shapes, patterns, sizes, partial=partial)
