"""Symbolic sizes: integer polynomials over axis names and floor divisions, in a normal form.

The normal form makes equal formulas compare equal in the cases that networks produce, such as
`(h-1)//2+1` and `(h+1)//2`, or `(h//2)//2` and `h//4`. A result with no name left is an `int`.
"""

from __future__ import annotations

import itertools
import math
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, TypeAlias, TypeVar

import numpy as np
import torch

from .callsite import is_library
from .expressions import ARITHMETIC, Expression, NamedNumber, combine

_SEARCH_LIMIT = 4096
_serials = itertools.count(1)

Size: TypeAlias = "int | Dim"
Product: TypeAlias = "tuple[str | Floor, ...]"
Term: TypeAlias = "tuple[Product, int]"
Number = TypeVar("Number", bound="float | NamedNumber")

# To a type checker, arithmetic with a float gives a float through `Number`, and so adds no type.
_float: Callable[[Any, str, Any], Dim] = combine


class DataDependentName(str):
    """The name of a size that depends on values, such as `n_3`. It equals no other name.

    Attributes:
        stem: The name without its number.
        declared: Whether a shape rule gave it as `Dim.named(stem)`. It may then agree with others
            of that name, which the model checks.
        sources: The recorded calls whose results have this size.
        formulas: Further names, for results whose size is a formula in this one.
    """

    def __init__(self, text: str) -> None:
        self.stem, self.declared = text.rpartition("_")[0], False
        self.sources: list[Any] = []
        self.formulas: dict[Dim, Dim] = {}

    def __eq__(self, other: object) -> bool:
        return self is other

    def __ne__(self, other: object) -> bool:
        return self is not other

    __hash__ = object.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


@dataclass(frozen=True)
class Floor:
    """A floor division that does not simplify."""

    numerator: Size
    divisor: Size

    @cached_property
    def text(self) -> str:
        sides = (str(self.numerator), str(self.divisor))
        return "//".join(s if s.isidentifier() or s.isdigit() else f"({s})" for s in sides)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, repr=False)
class Dim(NamedNumber):
    """A size known only by name or formula, as found in a symbol's shape.

    `+`, `-`, `*`, `//` and `%` with integers give sizes. `/`, `**` and arithmetic with floats give
    a float that the model computes when it runs. `==` compares formulas, and refuses a question
    such as `n % 2 == 0` that only the data can answer.

    Examples:
        >>> batch, h = rv.Input("batch h").shape
        >>> (h - 1) // 2 + 1, 1 / h
        ((h+1)//2, 1/h)
    """

    terms: tuple[Term, ...]

    @staticmethod
    def named(name: str) -> Dim:
        """The size of that name. A shape rule returns a new one for a size that values decide."""
        return Dim((((name,), 1),))

    @cached_property
    def names(self) -> frozenset[str]:
        """The axis names in this formula."""
        return frozenset(atom for atom in self.atoms() if isinstance(atom, str))

    def atoms(self) -> Iterator[str | Floor]:
        """Every name and floor division, however deep."""
        for product, _ in self.terms:
            for atom in product:
                yield atom
                if isinstance(atom, Floor):
                    for side in (atom.numerator, atom.divisor):
                        yield from side.atoms() if isinstance(side, Dim) else ()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Dim):
            return self.terms == other.terms
        if type(other) is int and not torch.compiler.is_compiling():
            if not is_library(sys._getframe(1)) and has_large_root(self - other):
                self._not_a_number()
            return False
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self.terms)

    def __add__(self, other: Number) -> Size | Number:
        if not isinstance(other, int | Dim):
            return _float(self, "+", other)
        return _total([*self.terms, *_terms(other)])

    def __mul__(self, other: Number) -> Size | Number:
        if not isinstance(other, int | Dim):
            return _float(self, "*", other)
        if isinstance(other, int) and other:  # the terms keep their order
            return Dim(tuple([(product, factor * other) for product, factor in self.terms]))
        return _total(
            (tuple(sorted(left + right, key=str)), a * b)
            for left, a in self.terms
            for right, b in _terms(other)
        )

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Number) -> Size | Number:
        return self + -other if isinstance(other, int | Dim) else _float(self, "-", other)

    def __rsub__(self, other: Number) -> Size | Number:
        return -self + other if isinstance(other, int) else _float(other, "-", self)

    def __floordiv__(self, other: Number) -> Size | Number:
        return _divide(self, other) if isinstance(other, int | Dim) else _float(self, "//", other)

    def __rfloordiv__(self, other: Number) -> Size | Number:
        return _divide(other, self) if isinstance(other, int) else _float(other, "//", self)

    def __mod__(self, other: Number) -> Size | Number:
        if not isinstance(other, int | Dim):
            return _float(self, "%", other)
        size: Size = other
        return self - self // size * size

    def __rmod__(self, other: Number) -> Size | Number:
        return other - other // self * self if isinstance(other, int) else _float(other, "%", self)

    def __pow__(self, exponent: Number) -> Size | Number:
        if isinstance(exponent, int) and exponent >= 0:
            return product([self] * exponent)
        return _float(self, "**", exponent)

    __index__ = NamedNumber._not_a_number

    def __repr__(self) -> str:
        text = ""
        for product, factor in sorted(self.terms, key=lambda term: term[1] < 0):
            alone = factor == 1 or (factor == -1 and text)
            parts = [str(abs(factor))] if abs(factor) != 1 or not product else []
            for atom in product:
                bare = isinstance(atom, str) or (alone and len(product) == 1)
                parts.append(str(atom) if bare else f"({atom})")
            text += ("-" if factor < 0 else "+") + "*".join(parts)
        return text.removeprefix("+")


def evaluate(size: float | NamedNumber, sizes: Mapping[str, Any]) -> Any:
    """Put `sizes` (integers, torch's symbolic integers or other formulas) in place of the names."""
    if not isinstance(size, Dim):
        if isinstance(size, Expression):
            return ARITHMETIC[size.sign](evaluate(size.left, sizes), evaluate(size.right, sizes))
        return size
    total = 0
    for product, factor in size.terms:
        for atom in product:
            if isinstance(atom, str):
                factor = factor * sizes[atom]
            else:
                factor = factor * (evaluate(atom.numerator, sizes) // evaluate(atom.divisor, sizes))
        total = total + factor
    return total


def product(sizes: Iterable[Size]) -> Size:
    """Multiply sizes."""
    total: Size = 1
    for size in sizes:
        total = total * size
    return total


def is_size(value: Any) -> bool:
    """Whether `value` is an integer or a symbolic size, and not a bool."""
    return isinstance(value, (int, Dim, torch.SymInt, np.integer)) and not isinstance(value, bool)


def names_in(sizes: Iterable[object]) -> frozenset[str]:
    """The axis names in any of `sizes`."""
    return frozenset().union(*(size.names for size in sizes if isinstance(size, NamedNumber)))


def name_of(size: object) -> str | None:
    """The name of a size that is nothing but a name."""
    match getattr(size, "terms", None):
        case (((str() as name,), 1),):
            return name
    return None


def data_dependent_size(stem: str = "n", *, declared: bool = False) -> Dim:
    """A new size, which will be known only once some step of a model has run."""
    name = DataDependentName(f"{stem}_{next(_serials)}")
    name.declared = declared
    return Dim.named(name)


def data_dependent_names(sizes: Iterable[object]) -> frozenset[DataDependentName]:
    return frozenset(name for name in names_in(sizes) if isinstance(name, DataDependentName))


def is_nonnegative(size: Size) -> bool:
    """Whether `size` is certainly at least zero: no term in it is negative."""
    return all(
        factor >= 0
        and all(
            isinstance(atom, str)
            or (is_nonnegative(atom.numerator) and is_nonnegative(atom.divisor))
            for atom in product
        )
        for product, factor in _terms(size)
    )


def has_large_root(size: Size) -> bool:
    """Whether `size` is zero for some large values of its names that are unrelated to each other.

    That rules out coincidences such as `h == w` or `h//2 == 14`. Floor divisions repeat with a
    period, so one period of each name is searched. When in doubt, the answer is yes.
    """
    if found := data_dependent_names([size]):  # the cache would keep their calls alive
        plain: dict[str, str] = {name: name.stem if name.declared else str(name) for name in found}
        size = evaluate(size, {name: Dim.named(plain.get(name, name)) for name in names_in([size])})
    return _search_for_root(size) if isinstance(size, Dim) else size == 0


@lru_cache(maxsize=1024)
def _search_for_root(size: Dim) -> bool:
    period, names = _period(size), sorted(size.names)
    if period == 0:
        return True
    starts = [period * (10007 + 9973 ** (i + 1)) for i in range(len(names))]

    def at(point: Iterable[int]) -> int:
        return int(evaluate(size, dict(zip(names, point, strict=True))))

    if period ** len(names) > _SEARCH_LIMIT:
        return at(starts) == at(2 * start for start in starts)  # at least it does not grow
    periods = (range(start, start + period) for start in starts)
    return any(at(point) == 0 for point in itertools.product(*periods))


def _period(size: Size) -> int:
    """The period of the floor divisions in `size`, or 0 if one of them divides by a name."""
    floors = (a for product, _ in _terms(size) for a in product if isinstance(a, Floor))
    return math.lcm(
        *(f.divisor * _period(f.numerator) if isinstance(f.divisor, int) else 0 for f in floors)
    )


def _terms(size: Size) -> tuple[Term, ...]:
    if isinstance(size, Dim):
        return size.terms
    return (((), size),) if size else ()


def _total(terms: Iterable[Term]) -> Size:
    """Sum terms into the normal form: highest degree first, then alphabetical."""
    factors: Counter[Product] = Counter()
    for product, factor in terms:
        factors[product] += factor
    kept = [term for term in factors.items() if term[1]]
    if not any(product for product, _ in kept):
        return factors[()]
    return Dim(tuple(sorted(kept, key=lambda term: (-len(term[0]), [*map(str, term[0])]))))


def _divide(numerator: Size, divisor: Size) -> Size:
    if isinstance(divisor, Dim):
        exact = _exact_quotient(numerator, divisor)
        return _floor(numerator, divisor) if exact is None else exact
    if divisor < 0:
        return _divide(-numerator, -divisor)
    if divisor == 0:
        raise ZeroDivisionError(f"cannot divide {numerator} by zero")

    whole = _total((product, factor // divisor) for product, factor in _terms(numerator))
    rest = _total((product, factor % divisor) for product, factor in _terms(numerator))
    if isinstance(rest, int):
        return whole

    # (g*a + c) // (g*m) == (a + c//g) // m
    common = math.gcd(divisor, *(factor for product, factor in rest.terms if product))
    if common > 1:
        reduced = _total((product, factor // common) for product, factor in rest.terms)
        return whole + _divide(reduced, divisor // common)

    # (a//k + b) // m == (a + k*b) // (k*m)
    for product, factor in rest.terms:
        match product:
            case (Floor(inner, int(k)),) if factor == 1:
                return whole + _divide(inner + k * (rest - _floor(inner, k)), k * divisor)
    return whole + _floor(rest, divisor)


def _floor(numerator: Size, divisor: Size) -> Dim:
    return Dim((((Floor(numerator, divisor),), 1),))


def _exact_quotient(numerator: Size, divisor: Dim) -> Size | None:
    """Long division of polynomials, or None if it leaves a remainder."""
    lead, lead_factor = divisor.terms[0]
    quotient: Size = 0
    while numerator != 0:
        top, factor = _terms(numerator)[0]
        if factor % lead_factor or not Counter(lead) <= Counter(top):
            return None
        atoms = sorted((Counter(top) - Counter(lead)).elements(), key=str)
        step = _total([(tuple(atoms), factor // lead_factor)])
        quotient, numerator = quotient + step, numerator - step * divisor
    return quotient
