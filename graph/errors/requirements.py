"""Error messages for an input whose size the model cannot take."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ...shapes.callsite import Site
from ...shapes.dims import Dim, evaluate, names_in
from ...shapes.errors import ShapeError, format_shape
from ...shapes.matching import Mismatch, Sizes
from ...shapes.requirements import Requirement

_SEARCH_RADIUS = 4096


def wrong_size_hint(mismatch: Mismatch, site: Site) -> str | None:
    """The hint for a size that differs from a number in the input's pattern."""
    if mismatch.term is None or not isinstance(mismatch.term.size, int):
        return None
    return (
        f"resize axis {mismatch.axis} to {mismatch.expected}, or compose the model for the size "
        f"you have by changing the input's pattern at {site}"
    )


def unmet(
    broken: Requirement,
    requirements: Sequence[Requirement],
    sizes: Sizes,
    given: Sequence[tuple[Any, Any]],
) -> ShapeError:
    """The error for a requirement: the axes at fault, who needs it, and sizes that would work."""
    names = [name for name in sizes if name in broken.names]
    places = []
    for name in names:
        found = [
            f"{port.label} has shape {format_shape(x.shape)}, "
            f"in which {name} is {sizes[name]} (axis {axis})"
            for port, x in given
            for axis, size in enumerate(port.spec.shape)
            if name in names_in([size])
        ]
        places.append(found[0] if found else f"{name} is {sizes[name]}")
    left, right = evaluate(broken.left, sizes), evaluate(broken.right, sizes)
    fact = f"{'; '.join(places)}, but {broken.needed_by} needs {broken}"
    if broken.relation == "==":
        fact += f", and they are {left} and {right}"
    if torch.compiler.is_compiling() or not all(type(size) is int for size in sizes.values()):
        return ShapeError(fact)

    hints = []
    for name in names:
        related = [r for r in requirements if name in r.names]
        # If no size meets them all, ignore those that also depend on another axis.
        alone = [r for r in related if r is broken or r.names == {name}]
        if nearest := _nearest(name, related, sizes) or _nearest(name, alone, sizes):
            verb = "sizes that work for {} are" if len(nearest) > 1 else "size that works for {} is"
            hints.append(f"the nearest {verb.format(name)} {' and '.join(map(str, nearest))}")
    return ShapeError(fact, hint="; ".join(hints) or None)


def _nearest(name: str, requirements: Sequence[Requirement], sizes: Sizes) -> list[int]:
    """The next size down and the next size up that meet `requirements`."""

    def works(size: int) -> bool:
        return all(requirement.holds({**sizes, name: size}) for requirement in requirements)

    now = sizes[name]
    bounds = [evaluate(r.left, sizes) for r in requirements if r.right == Dim.named(name)]
    below = [*range(now - 1, max(now - _SEARCH_RADIUS, 0), -1), *sorted(bounds, reverse=True)]
    above = range(now + 1, now + _SEARCH_RADIUS)
    found = (next(filter(works, side), None) for side in (below, above))
    return sorted({size for size in found if size is not None})
