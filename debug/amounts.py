"""Prints counts and sizes in bytes, which may be formulas in named sizes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from ..shapes.dims import Dim, Floor, Size, evaluate, product
from ..shapes.spec import Spec


def size_in_bytes(specs: Sequence[Spec]) -> Size:
    return sum(product(spec.shape) * spec.dtype.itemsize for spec in specs)


def format_count(count: Size | None, batch: str | None = None) -> str:
    return "?" if count is None else _formula(count, batch, "")


def format_bytes(count: Size, batch: str | None = None) -> str:
    return _formula(count, batch, "B")


def _formula(size: Size, batch: str | None, unit: str) -> str:
    """`1.2 M`, or `16.4 k*seq*seq + 1.2 M*seq`, with 1 in place of the axis `batch`."""
    if isinstance(size, Dim):
        if "?" in size.names:
            return "?"
        size = evaluate(size, {n: 1 if n == batch else Dim.named(n) for n in size.names})
    if not isinstance(size, Dim):
        return _scaled(size, unit)
    # Strides and padding spread a product over many terms, of which the first say enough.
    is_exact = not any(isinstance(atom, Floor) for atom in size.atoms())
    terms = size.terms if is_exact else _leading_terms(size).items()
    text = ""
    for names, factor in terms:
        parts = [_scaled(abs(factor), unit), *map(str, names)]
        text += (" - " if factor < 0 else " + ") + "*".join(parts)
    return ("" if is_exact else "~") + text.removeprefix(" + ").strip()


def _leading_terms(size: Size) -> dict[tuple[str, ...], float]:
    """The terms of highest degree, with each floor division taken as exact."""
    if not isinstance(size, Dim):
        return {(): size}
    total: defaultdict[tuple[str, ...], float] = defaultdict(float)
    for atoms, factor in size.terms:
        for choice in itertools.product(*map(_unfloored, atoms)):
            names = sorted(name for names, _ in choice for name in names)
            total[tuple(names)] += factor * math.prod(scale for _, scale in choice)
    degree = max(map(len, total))
    return {names: factor for names, factor in total.items() if len(names) == degree}


def _unfloored(atom: str | Floor) -> list[tuple[tuple[str, ...], float]]:
    if isinstance(atom, str) or not isinstance(atom.divisor, int):
        return [((atom if isinstance(atom, str) else f"({atom})",), 1)]
    return [(names, n / atom.divisor) for names, n in _leading_terms(atom.numerator).items()]


def _scaled(count: float, unit: str) -> str:
    value = float(count)
    for prefix in ("", "k", "M", "G", "T", "P", "E"):
        if value < 999.5 or prefix == "E":
            break
        value /= 1000
    return f"{value:.3g} {prefix}{unit}".strip()
