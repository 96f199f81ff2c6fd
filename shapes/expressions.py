"""Floating-point arithmetic on named sizes, such as `seq ** -0.5`, kept until the model runs."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch

from .callsite import is_library
from .symbolic import Symbolic

ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
}


def combine(left: Any, sign: str, right: Any) -> Any:
    """The `Expression` of an operation that gives a float. NotImplemented for other operands."""
    if not all(isinstance(side, int | float | NamedNumber) for side in (left, right)):
        return NotImplemented
    left, right = (float(side) if isinstance(side, float) else side for side in (left, right))
    is_reciprocal = sign == "**" and isinstance(right, int) and right < 0
    if _are_integers(left, right) and sign != "/" and not is_reciprocal:
        raise TypeError(
            f"{Expression(left, sign, right)} is an integer that a model has no formula for; "
            "for a float, multiply the left side by 1.0"
        )
    return Expression(left, sign, right)


def _operator(sign: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return (
        lambda self, other: combine(self, sign, other),
        lambda self, other: combine(other, sign, self),
    )


class NamedNumber(Symbolic):
    """A number that follows from named sizes: a `Dim` if it is an integer, else an `Expression`."""

    @cached_property
    def names(self) -> frozenset[str]:
        """The axis names that it is computed from."""
        raise NotImplementedError

    __truediv__, __rtruediv__ = _operator("/")
    __rpow__ = _operator("**")[1]

    def _not_a_number(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            f"{self} is not known until the model runs, so it cannot be compared or made a Python "
            "number here. Arithmetic works, and torch functions take it: write "
            f"{_bracketed(self)} ** 0.5 for math.sqrt, // for int(a / b), and "
            f"torch.full((), {self}) for torch.tensor. For anything else, give the axis a size "
            "in rv.Input, or move this code into a layer's forward."
        )

    def _compare(self, other: object) -> Any:
        is_tensor = isinstance(other, Symbolic | torch.Tensor) and hasattr(other, "shape")
        return NotImplemented if is_tensor else self._not_a_number()

    __lt__ = __le__ = __gt__ = __ge__ = _compare
    __bool__ = __int__ = __float__ = __round__ = __trunc__ = _not_a_number
    # `torch.tensor` does not call `__torch_function__`, but it does try these.
    __dlpack__ = __dlpack_device__ = _not_a_number


@dataclass(frozen=True, repr=False)
class Expression(NamedNumber):
    """A float that a model computes from its named sizes at each call, exactly as Python would.

    It is never an integer, so no operation in it can take long or use much memory.

    Examples:
        >>> batch, seq = rv.Input("batch seq").shape
        >>> 2 * seq**-0.5
        2*(seq**(-0.5))
    """

    left: Any
    sign: str
    right: Any

    @cached_property
    def names(self) -> frozenset[str]:
        sides = (self.left, self.right)
        return frozenset().union(*(side.names for side in sides if isinstance(side, NamedNumber)))

    __add__, __radd__ = _operator("+")
    __sub__, __rsub__ = _operator("-")
    __mul__, __rmul__ = _operator("*")
    __floordiv__, __rfloordiv__ = _operator("//")
    __mod__, __rmod__ = _operator("%")
    __pow__ = _operator("**")[0]

    def __neg__(self) -> Any:
        return -1 * self

    def __floor__(self) -> Any:
        """`math.floor(h / 2)` is the size `h // 2`."""
        if self.sign != "/" or not _are_integers(self.left, self.right):
            self._not_a_number()
        return self.left // self.right

    def __ceil__(self) -> Any:
        return -Expression(-self.left, self.sign, self.right).__floor__()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Expression):
            return (self.left, self.sign, self.right) == (other.left, other.sign, other.right)
        if isinstance(other, int | float | NamedNumber) and not is_library(sys._getframe(1)):
            self._not_a_number()
        return NotImplemented

    def __hash__(self) -> int:
        return hash((self.left, self.sign, self.right))

    def __repr__(self) -> str:
        return f"{_bracketed(self.left)}{self.sign}{_bracketed(self.right)}"


def _are_integers(*numbers: Any) -> bool:
    return not any(isinstance(number, float | Expression) for number in numbers)


def _bracketed(number: Any) -> str:
    text = str(number)
    return text if text.replace(".", "").replace("_", "").isalnum() else f"({text})"
