"""Matches shapes against patterns, binding names across all of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

from .patterns import Axis, Formula, Pattern, compute, names_of
from .requirements import agree, at_least, divisible

Sizes: TypeAlias = dict[str, Any]
Shape: TypeAlias = Sequence[Any]


class Mismatch(NamedTuple):
    """Where matching failed: which shape, which axis (None for the rank), and the expected size."""

    item: int
    axis: int | None = None
    term: Axis | None = None
    expected: Any = None


def match(
    shapes: Sequence[Shape], patterns: Sequence[Pattern], sizes: Sizes, *, partial: bool = False
) -> Mismatch | None:
    """Bind the patterns' names in `sizes`, which may hold some already. Builds no strings.

    With `partial`, more shapes are to come, so a formula whose names are still unknown passes.
    """
    waiting, broadcasting = [], []
    for item, (shape, pattern) in enumerate(zip(shapes, patterns, strict=True)):
        spare = len(shape) - len(pattern.axes)
        if spare != 0 if pattern.run is None else spare < -1:
            return Mismatch(item)
        axis = 0
        for term in pattern.axes:
            if term.is_run:
                run = tuple(shape[axis : axis + spare + 1])
                if term.name is not None and term.or_one:
                    broadcasting.append((item, axis, term, run))
                elif term.name is not None and not _runs_agree(
                    sizes.setdefault(term.name, run), run
                ):
                    return Mismatch(item, axis, term, sizes[term.name])
                axis += spare + 1
                continue
            size = shape[axis]
            if not (term.or_one and size == 1):
                if term.name is not None:
                    if term.name not in sizes:
                        sizes[term.name] = size
                    elif not agree(sizes[term.name], size):
                        return Mismatch(item, axis, term, sizes[term.name])
                if isinstance(term.size, str | tuple):
                    waiting.append((item, axis, term, size))
                elif term.size is not None and not agree(term.size, size):
                    return Mismatch(item, axis, term, term.size)
            axis += 1
    if broadcasting and (mismatch := _match_broadcasting(broadcasting, sizes)) is not None:
        return mismatch
    return _match_formulas(waiting, sizes, partial) if waiting else None


def _runs_agree(bound: Any, run: Shape) -> bool:
    if not isinstance(bound, tuple) or len(bound) != len(run):
        return False
    return all(agree(a, b) for a, b in zip(bound, run, strict=True))


def _match_broadcasting(runs: list[tuple[int, int, Axis, Any]], sizes: Sizes) -> Mismatch | None:
    """Each `*#name` must broadcast to `*name`. With no `*name`, the name is their joint shape."""
    exact = list(sizes)
    for item, axis, term, run in runs:
        name = f"{term.name}"
        bound = sizes.get(name, ())
        joint = _broadcast_shape(bound, run) if isinstance(bound, tuple) else None
        if joint is None or (name in exact and not _runs_agree(bound, joint)):
            return Mismatch(item, axis, term, bound)
        sizes[name] = joint
    return None


def _broadcast_shape(left: tuple[Any, ...], right: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """The shape that two shapes broadcast to, if there is one."""
    left, right = (1,) * (len(right) - len(left)) + left, (1,) * (len(left) - len(right)) + right
    joint = []
    for a, b in zip(left, right, strict=True):
        if a != 1 and b != 1 and not agree(a, b):
            return None
        joint.append(b if a == 1 else a)
    return tuple(joint)


def _match_formulas(
    waiting: list[tuple[int, int, Axis, Any]], sizes: Sizes, partial: bool
) -> Mismatch | None:
    """Check each formula once its names are known, and solve a linear one for its one unknown."""
    while waiting:
        left = []
        for item, axis, term, size in waiting:
            unknown = [name for name in names_of(term.size) if name not in sizes]
            if any(isinstance(sizes.get(name), tuple) for name in names_of(term.size)):
                raise ValueError(f"{term.text} does arithmetic on a name that is a run of axes")
            if not unknown:
                expected = compute(term.size, sizes)
                if not agree(expected, size):
                    return Mismatch(item, axis, term, expected)
            elif len(unknown) == 1 and _is_linear(term.size, unknown[0]):
                if not _solve(term.size, unknown[0], size, sizes):
                    return Mismatch(item, axis, term)
            else:
                left.append((item, axis, term, size))
        if len(left) == len(waiting):
            if partial:
                return None
            term = left[0][2]
            missing = " and ".join(sorted({n for n in names_of(term.size) if n not in sizes}))
            raise ValueError(f"{term.text} does not determine {missing}, and no other axis does")
        waiting = left
    return None


def _is_linear(formula: Formula, name: str) -> bool:
    if not isinstance(formula, tuple) or name not in names_of(formula):
        return True
    if not isinstance(formula[0], str) or formula[0] == "//":
        return False
    return _is_linear(formula[1], name) and _is_linear(formula[2], name)


def _solve(formula: Formula, name: str, size: Any, sizes: Sizes) -> bool:
    offset = compute(formula, {**sizes, name: 0})
    slope = compute(formula, {**sizes, name: 1}) - offset
    if slope == 0:
        sizes[name] = 0
        return agree(offset, size)
    if not divisible(size - offset, slope) or not at_least((size - offset) // slope, 0):
        return False
    sizes[name] = (size - offset) // slope
    return True
