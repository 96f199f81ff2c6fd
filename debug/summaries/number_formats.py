"""Prints counts and sizes in bytes, which may be formulas in named sizes."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

from ...shapes.dims import Dim, Floor, Size, evaluate, product
from ...shapes.spec import Spec

_PREFIXES = ("", "k", "M", "G", "T", "P", "E")


def size_in_bytes(specs: Sequence[Spec]) -> Size:
    return sum(product(spec.shape) * spec.dtype.itemsize for spec in specs)


def format_count(count: Size | None, batch: str | None = None) -> str:
    return "?" if count is None else _formula(count, batch, "")


def format_bytes(count: Size, batch: str | None = None) -> str:
    return _formula(count, batch, "B")


def _formula(size: Size, batch: str | None, unit: str) -> str:
    """`1.2 M`, or `2048*seq*seq + 1.2e6*seq`, with 1 in place of the axis `batch`."""
    if isinstance(size, Dim):
        if "?" in size.names:
            return "?"
        size = evaluate(size, {n: 1 if n == batch else Dim.named(n) for n in size.names})
    if not isinstance(size, Dim):
        value, power = _in_thousands(size)
        return f"{value} {_PREFIXES[power]}{unit}".strip()
    # Strides and padding give a formula many terms, so show only those of highest degree.
    is_exact = not any(isinstance(atom, Floor) for atom in size.atoms())
    terms = size.terms if is_exact else _leading_terms(size).items()
    text = ""
    for names, factor in terms:
        parts = [_factor(abs(factor)), *map(str, names)]
        text += (" - " if factor < 0 else " + ") + "*".join(parts)
    text = text.removeprefix(" + ").strip()
    if unit:
        text = f"({text}) bytes" if len(terms) > 1 else f"{text} bytes"
    return text if is_exact else f"~{text}"


def _factor(count: float) -> str:
    """A number with no prefix or unit, which in a formula would read as the name of an axis."""
    if count < 99_999.5:
        return f"{count:.3g}" if count < 100 else f"{count:.0f}"
    value, power = _in_thousands(count)
    return f"{value}e{3 * power}"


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


def _in_thousands(count: float) -> tuple[str, int]:
    """Three digits, and the power of 1,000 that multiplies them."""
    value, power = float(count), 0
    while value >= 999.5 and power < len(_PREFIXES) - 1:
        value, power = value / 1000, power + 1
    return f"{value:.3g}" if value < 999.5 else f"{value:.0f}", power
