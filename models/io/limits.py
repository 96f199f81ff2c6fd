"""Bounds on what a file may ask for, so that a damaged or hostile one costs little to refuse."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from ...functional.trees.leaves import leaves_of
from ...shapes.dims import Dim, Floor
from ...shapes.patterns import Formula, Pattern
from ...shapes.spec import Spec

TEXT = 2**24  # bytes of JSON
CALLS = 100_000  # steps and layers, counting a nested one at each use
NESTING = 32  # layers within layers
RANK = 32
TERMS = 256  # in the product of a tensor's sizes, multiplied out


class LimitError(ValueError):
    """A model is larger than a file may describe."""


def at_most(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise LimitError(f"it has {what} past the limit of {limit:,}")


def integer(value: int) -> int:
    at_most(abs(value), 2**63, "a number")
    return value


def pattern(parsed: Pattern) -> Pattern:
    """Check a pattern before its formulas are multiplied out."""
    at_most(len(parsed.axes), RANK, "a rank")
    named: dict[str, int] = {}
    for axis in parsed.axes:
        if axis.name is not None and axis.size is not None:
            named[axis.name] = _formula_terms(axis.size, named)
            at_most(named[axis.name], TERMS, "terms in a formula")
    for axis in parsed.axes:
        at_most(_formula_terms(axis.size, named), TERMS, "terms in a formula")
    return parsed


def sizes(tree: Any) -> None:
    """Check the shapes and named sizes among a call's arguments or results."""
    leaves = leaves_of(tree)
    for leaf in leaves:
        if isinstance(leaf, Spec):
            _check_shape(leaf.shape)
    dims = [leaf for leaf in leaves if isinstance(leaf, Dim)]
    at_most(math.prod(map(_terms, set(dims))), TERMS, "terms in a formula")
    at_most(sum(_terms(size) > 1 for size in dims), RANK, "formulas in one call")


def _check_shape(shape: Iterable[Any]) -> None:
    shape = tuple(shape)
    at_most(len(shape), RANK, "a rank")
    at_most(math.prod(map(_terms, shape)), TERMS, "terms in a formula")
    for size in shape:
        if isinstance(size, Dim):
            at_most(len(str(size)), 500, "characters in a formula")
        else:
            integer(size)


def _terms(size: Any) -> int:
    if not isinstance(size, Dim):
        return 1
    floors = [atom for product, _ in size.terms for atom in product if isinstance(atom, Floor)]
    return max([len(size.terms), *(_terms(floor.numerator) for floor in floors)])


def _formula_terms(formula: Formula, named: dict[str, int]) -> int:
    if not isinstance(formula, tuple):
        return named.get(formula, 1)
    left, right = (_formula_terms(side, named) for side in formula[1:])
    return left + right if formula[0] in "+-" else left * right
