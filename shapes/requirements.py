"""`agree`, `at_least` and `divisible`: how shape rules compare sizes.

On integers each is a plain comparison. On named sizes the answer is False if it can never hold and
True otherwise. If it holds only for some sizes, a `Requirement` is recorded, which the model
checks on its inputs.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import torch

from .callsite import user_site
from .dims import Dim, Size, evaluate, has_large_root, is_nonnegative, names_in
from .torch_internals import assume


@dataclass(frozen=True)
class Requirement:
    """A relation between sizes that must hold when the model runs."""

    left: Size
    relation: Literal["==", ">=", "%"]
    right: Size
    needed_by: str = ""

    @property
    def names(self) -> frozenset[str]:
        return names_in((self.left, self.right))

    def holds(self, sizes: Mapping[str, Any]) -> bool:
        """Check the relation with `sizes` in place of the names."""
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        if self.relation == "==":
            return agree(left, right)
        return at_least(left, right) if self.relation == ">=" else divisible(left, right)

    def is_met(self, sizes: Mapping[str, Any]) -> bool:
        """`holds`, for sizes that depend on values. A compiled graph checks those when it runs."""
        if not torch.compiler.is_compiling():
            return self.holds(sizes)
        left, right = evaluate(self.left, sizes), evaluate(self.right, sizes)
        if self.relation == "%":
            return assume(right != 0) and assume(left % right == 0)
        return assume(left == right if self.relation == "==" else left >= right)

    def of(self, who: str) -> Requirement:
        """This requirement, as needed by `who`."""
        return replace(self, needed_by=f"{self.needed_by} in {who}" if self.needed_by else who)

    def __str__(self) -> str:
        if self.relation == ">=" and isinstance(self.left, int):
            return f"{self.right} to be at most {self.left}"
        words = {"==": "to equal", ">=": "to be at least", "%": "to be a multiple of"}
        return f"{self.left} {words[self.relation]} {self.right}"


class _Notes(threading.local):
    found: list[Requirement] | None = None


_notes = _Notes()


@contextmanager
def collecting() -> Iterator[list[Requirement]]:
    """Collect the requirements that are recorded in this block."""
    outer = _notes.found
    found: list[Requirement] = []
    _notes.found = found
    try:
        yield found
    finally:
        _notes.found = outer


@contextmanager
def required_of(values: Sequence[Any], assertion: str) -> Iterator[None]:
    """Attach the requirements that an assertion records in this block to the symbols it checks."""
    with collecting() as found:
        yield
    requirements = [requirement.of(f"{assertion} at {user_site()}") for requirement in found]
    if _notes.found is not None:
        _notes.found += requirements
    elif requirements and not values:
        raise TypeError(
            f"{assertion} needs {found[0]}, which holds only for some sizes. Pass it the symbol, "
            "not its shape, so that the model can check this at its entry."
        )
    for value in values:
        value.require(requirements)


def note(requirement: Requirement) -> bool:
    """Record a requirement, if inside `collecting`, and return True."""
    if _notes.found is not None:
        _notes.found.append(requirement)
    return True


def agree(left: Size, right: Size) -> bool:
    """Whether two sizes can be equal. Names act as types: `seq` never agrees with `d` or 64.

    Examples:
        >>> h, w = rv.Input("h w").shape
        >>> rv.shapes.agree(2 * (h // 2), h), rv.shapes.agree(h, w)
        (True, False)
    """
    if not isinstance(left, Dim) and not isinstance(right, Dim):
        return left == right
    return _can_be_zero(left - right, Requirement(left, "==", right))


def at_least(size: Size, minimum: Size) -> bool:
    """Whether `size` can be `minimum` or more."""
    if not isinstance(size, Dim) and not isinstance(minimum, Dim):
        return size >= minimum
    if is_nonnegative(size - minimum):
        return True
    return not is_nonnegative(minimum - size - 1) and note(Requirement(size, ">=", minimum))


def divisible(size: Size, divisor: Size) -> bool:
    """Whether `size` can be a multiple of `divisor`. Nothing is a multiple of zero."""
    if divisor == 0:
        return False
    if not isinstance(size, Dim) and not isinstance(divisor, Dim):
        return size % divisor == 0
    return _can_be_zero(size % divisor, Requirement(size, "%", divisor))


def _can_be_zero(difference: Size, requirement: Requirement) -> bool:
    if isinstance(difference, int):
        return difference == 0
    return has_large_root(difference) and note(requirement)
