"""The numbers that a traced `forward` gets for named sizes, and the comparisons made of them."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NoReturn

import numpy as np
import torch

from ....shapes.callsite import Site, is_library, user_frame, user_site
from ....shapes.dims import Dim, Size, evaluate, is_nonnegative, names_in
from ....shapes.expressions import Expression
from ....shapes.requirements import Requirement
from ....shapes.symbolic import Symbolic
from ..errors import ConversionError

NEEDS_VALUES = (
    "choose between tensors with torch.where, or move that code into an rv.Layer with an "
    "output_shape, which from_torch keeps whole"
)


@dataclass(frozen=True)
class Comparison:
    """`left == right` or `left >= right`, as the code asked at `site`, and the answer it got."""

    left: Size
    relation: Literal["==", ">="]
    right: Size
    answer: bool = field(compare=False)
    site: Site = field(compare=False)

    @staticmethod
    def of(rule: Requirement) -> Comparison:
        """The comparison that holds where `rule` does."""
        if rule.relation == "%":
            return Comparison(rule.left % rule.right, "==", 0, True, user_site())
        return Comparison(rule.left, rule.relation, rule.right, True, user_site())

    @property
    def names(self) -> frozenset[str]:
        return names_in((self.left, self.right))

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """Whether the code would get the same answer at `sizes`."""
        return Requirement(self.left, self.relation, self.right).holds(sizes) == self.answer

    def opposite(self) -> Comparison:
        return replace(self, answer=not self.answer)

    def as_requirement(self) -> Requirement:
        left, right, who = self.left, self.right, f"the branch at {self.site}"
        if self.answer:
            return Requirement(left, self.relation, right, who)
        if self.relation == ">=":
            return Requirement(right - 1, ">=", left, who)
        if is_nonnegative(evaluate(left - right, {n: Dim.named(n) + 1 for n in self.names})):
            return Requirement(left, ">=", right + 1, who)
        who = f"{who}, for {left} to differ from {right},"
        return Requirement((left - right) * (left - right), ">=", 1, who)


class PlainNumber(ConversionError):
    """The code in `frame` asked for a named size as a Python number, through `method`."""

    def __init__(self, fact: str, hint: str, method: str) -> None:
        super().__init__(fact, hint)
        self.method, self.frame = method, user_frame()


class SizeLog:
    """Answers one trace's comparisons as at the `examples`, and keeps them.

    Args:
        refuse: Raises the error, and remembers it in case the traced code catches it.
    """

    def __init__(
        self, examples: Mapping[str, int], refuse: Callable[[ConversionError], NoReturn]
    ) -> None:
        self.examples, self.refuse = examples, refuse
        self.comparisons: dict[Comparison, None] = {}

    def number(self, formula: Any) -> Any:
        """What the traced code gets for a size, or for the result of arithmetic on sizes."""
        if not isinstance(formula, Symbolic):
            return formula
        return (TracedInt if isinstance(formula, Dim) else TracedFloat)(formula, self)

    def compare(self, left: Size, relation: Literal["==", ">="], right: Size) -> bool:
        gap = left - right
        if is_nonnegative(-gap - 1) or (relation == "==" and is_nonnegative(gap - 1)):
            return False
        if isinstance(gap, int) or (relation == ">=" and is_nonnegative(gap)):
            return True
        if not gap.names <= self.examples.keys():
            fact = "it branches on a size that depends on a tensor's values"
            self.refuse(ConversionError(fact, NEEDS_VALUES))
        answer = Requirement(left, relation, right).holds(self.examples)
        self.comparisons.setdefault(Comparison(left, relation, right, answer, user_site()))
        return answer


def _arithmetic(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def compute(self: TracedNumber, *others: Any) -> Any:
        operands = [self.formula, *map(formula_of, others)]
        if not all(isinstance(operand, Symbolic | int | float) for operand in operands):
            return NotImplemented
        try:
            return self.log.number(function(*operands[:: -1 if reflected else 1]))
        except TypeError:
            self.as_plain_number()

    return compute


def _comparison(ask: Callable[[SizeLog, Size, Size], bool]) -> Callable[..., Any]:
    def compare(self: TracedNumber, other: Any) -> Any:
        other = other if hasattr(other, "tensor") else formula_of(other)  # that of `item()` answers
        if not isinstance(other, Symbolic | int | float):
            return NotImplemented
        if isinstance(other, float) and other.is_integer():
            other = int(other)
        if not isinstance(self.formula, Dim) or not isinstance(other, Dim | int):
            self.as_plain_number()
        return ask(self.log, self.formula, other)

    return compare


def _rounding(function: Callable[[Any], Any]) -> Callable[..., Any]:
    return _arithmetic(lambda x: x if isinstance(x, Dim) else function(_as_quotient(x)))


def _as_quotient(x: Expression) -> Any:
    """`3 * n / 4` for `n * 0.75`. Only such floats are exact, unlike 0.3."""
    size, factor = (
        (x.right, x.left) if x.sign == "*" and type(x.left) is float else (x.left, x.right)
    )
    if x.sign in ("*", "/") and isinstance(size, Dim) and isinstance(factor, float):
        above, below = factor.as_integer_ratio()[:: 1 if x.sign == "*" else -1]
        if min(above, below) > 0 and max(above, below) <= 2**16:
            return size * above / below
    return x


class TracedNumber:
    """A formula of named sizes that acts as a number, except where it would have to be one."""

    def __init__(self, formula: Any, log: SizeLog) -> None:
        self.formula, self.log = formula, log

    def as_plain_number(self, method: str = "") -> NoReturn:
        fact = f"it uses {self.formula} as a plain number, as range and math.log do"
        if not self.formula.names <= self.log.examples.keys():
            self.log.refuse(
                PlainNumber(f"{fact}, and that depends on values", NEEDS_VALUES, method)
            )
        hint = (
            "give that axis a size in the pattern, or use only Python's operators and torch's "
            "functions on it, as in n ** 0.5 and n // 2"
        )
        self.log.refuse(PlainNumber(fact, hint, method))

    def __int__(self) -> NoReturn:
        self.as_plain_number("__int__")

    def __float__(self) -> NoReturn:
        self.as_plain_number("__float__")

    __index__ = as_plain_number
    node = property(as_plain_number)  # where torch's own code looks for the value

    __add__, __radd__ = _arithmetic(operator.add), _arithmetic(operator.add, True)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, True)
    __mul__, __rmul__ = _arithmetic(operator.mul), _arithmetic(operator.mul, True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, True)
    __neg__, __pos__ = _arithmetic(operator.neg), _arithmetic(lambda size: size)
    __floor__, __ceil__ = _rounding(math.floor), _rounding(math.ceil)
    __round__ = _arithmetic(lambda size, *n: size if isinstance(size, Dim) else round(size, *n))
    __sym_float__ = _arithmetic(lambda size: size * 1.0)
    sqrt = _arithmetic(lambda size: size**0.5)  # `np.sqrt` calls it

    __eq__ = _comparison(lambda log, a, b: log.compare(a, "==", b))
    __ne__ = _comparison(lambda log, a, b: not log.compare(a, "==", b))
    __ge__ = _comparison(lambda log, a, b: log.compare(a, ">=", b))
    __le__ = _comparison(lambda log, a, b: log.compare(b, ">=", a))
    __gt__ = _comparison(lambda log, a, b: log.compare(a, ">=", b + 1))
    __lt__ = _comparison(lambda log, a, b: log.compare(b - 1, ">=", a))

    def __trunc__(self) -> Any:
        floor = math.floor(self)
        return floor if isinstance(self, TracedInt) or floor >= 0 else math.ceil(self)

    __sym_int__ = __trunc__

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(size, int)` is true in the user's code, as it is when the module runs."""
        if is_library(sys._getframe(1)):
            return type(self)
        return int if issubclass(type(self), TracedInt) else float

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __deepcopy__(self, memo: Any) -> TracedNumber:
        return self

    def __repr__(self) -> str:
        return str(self.formula)


class TracedInt(TracedNumber, torch.SymInt):
    """Torch's functions take it wherever they take an integer."""


class TracedFloat(TracedNumber, torch.SymFloat):
    """Torch's functions take it wherever they take a float."""


def formula_of(value: Any) -> Any:
    """The formula of a named number, and the Python number for one of NumPy's."""
    if isinstance(value, TracedNumber):
        return value.formula
    return value.item() if isinstance(value, np.generic) else value
