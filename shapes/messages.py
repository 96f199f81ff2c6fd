"""The error messages for a shape that does not match its pattern, with the likely fix."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from .errors import ShapeError, format_dtype, format_shape, move_axis_hint
from .matching import Mismatch, Shape, Sizes, match
from .patterns import Pattern, names_of
from .requirements import collecting

_CASTS = {"float": "float()", "int": "long()", "complex": "cfloat()"}


def explain(
    mismatch: Mismatch,
    labels: Sequence[str],
    shapes: Sequence[Shape],
    patterns: Sequence[Pattern],
    sizes: Sizes,
) -> ShapeError:
    """The error for what `match` returned. `labels` says what to call each shape."""
    item, axis, term, expected = mismatch
    shape, pattern = shapes[item], patterns[item]
    if axis is None or term is None:
        rank = len(pattern.axes) if pattern.run is None else f"{len(pattern.axes) - 1} or more"
        detail = f"its rank is {len(shape)}, not {rank}"
    elif term.is_run:
        run = shape[axis : axis + len(shape) - len(pattern.axes) + 1]
        link = "which does not broadcast to" if term.or_one else "but"
        detail = f"{term.text} is {format_shape(run)} here, {link} {_value(expected)}"
        detail += _source(str(term.name), labels, patterns)
    else:
        detail = f"axis {axis} is {shape[axis]}, "
        if expected is None:
            detail += f"which {term.text} cannot be"
        elif term.name is not None and expected is not term.size and expected == sizes[term.name]:
            detail += f"but {term.name} is {_value(expected)}{_source(term.name, labels, patterns)}"
        elif names := list(dict.fromkeys(names_of(term.size))):
            known = (f"{name} is {sizes[name]}{_source(name, labels, patterns)}" for name in names)
            detail += f"but {term.text} is {expected} ({'; '.join(known)})"
        else:
            detail += f"not {expected}"
        detail += " (or 1)" * term.or_one
    return ShapeError(
        f"{labels[item]} has shape {format_shape(shape)}, expected {pattern}: {detail}",
        hint=_rearrangement(item, shapes, patterns),
    )


def wrong_dtype(label: str, dtype: Any, expected: Any, *alternatives: str) -> ShapeError:
    """The error for a value of another dtype than `expected`, a dtype or the name of one."""
    name = format_dtype(expected)
    cast = _CASTS.get(name, f"to(torch.{name})")
    fact = f"{label} has dtype {format_dtype(dtype)}, expected {' or '.join([name, *alternatives])}"
    return ShapeError(fact, hint=f"convert it with .{cast}")


def _value(size: Any) -> str:
    return format_shape(size) if isinstance(size, tuple) else f"{size}"


def _source(name: str, labels: Sequence[str], patterns: Sequence[Pattern]) -> str:
    """Say which value first bound `name`."""
    for label, pattern in zip(labels, patterns, strict=True):
        if any(axis.name == name and not axis.or_one for axis in pattern.axes):
            return f" in {label}"
    for label, pattern in zip(labels, patterns, strict=True):  # from #n, or solved from a formula
        if any(name in (axis.name, *names_of(axis.size)) for axis in pattern.axes):
            return f" in {label}"
    return ""


def _rearrangement(item: int, shapes: Sequence[Shape], patterns: Sequence[Pattern]) -> str | None:
    """Look for one simple change to the offending shape that makes everything match."""
    shape, rank = list(shapes[item]), len(shapes[item])

    def fits(candidate: Shape) -> bool:
        with collecting():
            try:
                return match([*shapes[:item], candidate, *shapes[item + 1 :]], patterns, {}) is None
            except (ValueError, ZeroDivisionError):
                return False

    if rank > 8:
        return None
    if rank > 3 and fits([shape[0], shape[-1], *shape[1:-1]]):
        return move_axis_hint(rank, -1, 1)
    if rank > 3 and fits([shape[0], *shape[2:], shape[1]]):
        return move_axis_hint(rank, 1, -1)
    for a, b in reversed(list(itertools.combinations(range(rank), 2))):
        if fits([shape[b] if i == a else shape[a] if i == b else shape[i] for i in range(rank)]):
            return f"axes {a} and {b} look swapped; if so, use .transpose({a}, {b})"
    for axis in reversed(range(rank)):
        if shape[axis] == 1 and fits(shape[:axis] + shape[axis + 1 :]):
            return f"remove the extra axis with .squeeze({axis})"
    if rank > 1 and patterns[item].run is None and fits(shape[1:]):
        return "if axis 0 is the batch, the pattern must name it too"
    places = [axis for axis in range(rank + 1) if fits([*shape[:axis], 1, *shape[axis:]])]
    if places:
        return "add the missing axis with " + " or ".join(f".unsqueeze({a})" for a in places[:2])
    return None
