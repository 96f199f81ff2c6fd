"""Translates between named sizes and the symbolic integers of torch's `ShapeEnv`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_unbacked_symbols

from ...shapes.dims import Dim, Size, data_dependent_size, evaluate, names_in, product
from ...shapes.errors import ShapeError
from ...shapes.requirements import Requirement, at_least


class NoFormulaError(ShapeError):
    """The code may run, but its output's shape cannot be written in terms of the input's."""

    def __init__(self, fact: str) -> None:
        hint = (
            "give the result's shape as output_shape, on an L.Wrap, an L.Lambda or a custom layer"
        )
        super().__init__(fact, hint=hint)


class FakeSizes:
    """A symbolic integer for each axis name, or with `symbolic` off, just its example size."""

    def __init__(self, examples: dict[str, int], symbolic: bool) -> None:
        self.examples = examples
        self.env = ShapeEnv(duck_shape=False)
        self._values: dict[str, Any] = dict(examples)
        self._dims: dict[Any, Dim] = {}
        for name, example in examples.items() if symbolic else ():
            symbol = self.env.create_symbol(example, ConstantSource(str(name)), DimDynamic.DYNAMIC)
            self._values[name] = self.env.create_symintnode(symbol, hint=example)
            self._dims[symbol] = Dim.named(name)

    def to_torch(self, size: Size) -> Any:
        for name in sorted(names_in([size]) - self._values.keys()):  # a layer has just made it
            self._values[name] = unknown = self.env.create_unbacked_symint()
            torch._check(unknown >= 0)
            self._dims[unknown.node._expr] = Dim.named(name)
        return evaluate(size, self._values)

    def from_torch(self, size: Any) -> Any:
        return self._size(size.node._expr) if isinstance(size, torch.SymInt) else size

    def reworded(self, text: object) -> str:
        """`text`, with axis names in place of torch's `s0` and `s1`."""
        names = {str(symbol): str(dim) for symbol, dim in self._dims.items()}
        return re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), str(text).strip())

    def guards(self) -> Iterator[Requirement]:
        """What the run assumed about the sizes. Torch specializes a size silently, by a guard."""
        whole = [guard.expr for guard in self.env.guards]
        parts = (part for e in whole for part in (e.args if type(e).__name__ == "And" else [e]))
        for expr in dict.fromkeys(parts):
            if not expr.is_Relational or expr.rel_op == "!=":
                continue  # these only tell 0 and 1 from other sizes, or one stride from another
            is_multiple = expr.rel_op == "==" and expr.rhs == 0 and "Mod" in type(expr.lhs).__name__
            try:
                left, right = map(self._size, expr.lhs.args if is_multiple else expr.args)
            except NoFormulaError:
                continue
            if expr.rel_op == "==":
                yield Requirement(left, "%" if is_multiple else "==", right)
            else:
                high, low = (left, right) if ">" in expr.rel_op else (right, left)
                yield Requirement(high, ">=", low + ("=" not in expr.rel_op))

    def _size(self, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr in self._dims:
            return self._dims[expr]
        kind = type(expr).__name__
        if expr.is_Symbol or (kind in ("Min", "Max") and free_unbacked_symbols(expr)):
            if not expr.is_integer:
                raise NoFormulaError("the size of a result depends on the input's values")
            return self._dims.setdefault(expr, data_dependent_size())
        if kind in ("TruncToInt", "FloorToInt", "CeilToInt"):
            scaled = kind != "CeilToInt" and self._scaled(expr.args[0])
            numerator, divisor = scaled or self._ratio(expr.args[0])
            return -(-numerator // divisor) if kind == "CeilToInt" else numerator // divisor
        parts = [self._size(arg) for arg in expr.args]
        match kind, parts:
            case "Add", _:
                return sum(parts)
            case "Mul", _:
                return product(parts)
            case (("Pow" | "PowByNatural"), [base, int(exponent)]) if exponent >= 0:
                return product([base] * exponent)
            case (("FloorDiv" | "CleanDiv"), [a, b]):
                return a // b
            case (("Mod" | "PythonMod"), [a, b]):
                return a % b
            case "Min", _:
                return self._largest([-part for part in parts]) * -1
            case "Max", _:
                return self._largest(parts)
        raise NoFormulaError(f"a size of {self.reworded(expr)} has no formula here")

    def _largest(self, sizes: list[Size]) -> Size:
        """The largest at the example sizes, which is then required to be the largest."""
        largest = max(sizes, key=lambda size: evaluate(size, self.examples))
        for size in sizes:
            at_least(largest - size, 0)
        return largest

    def _scaled(self, expr: Any) -> tuple[Size, int] | None:
        """`0.6 * n` as `(3 * n, 5)`, if rounding never takes the product below a whole number."""
        scale, *sizes = expr.args if type(expr).__name__ == "Mul" else [expr]
        if not scale.is_Float or [type(size).__name__ for size in sizes] != ["ToFloat"]:
            return None
        stored = Fraction(float(scale))
        meant = stored.limit_denominator(1024)
        if float(meant) != float(scale) or stored < meant * (1 - Fraction(1, 2**54)):
            return None  # as 0.29 * 100 is 28.999999999999996
        return self._size(sizes[0].args[0]) * meant.numerator, meant.denominator

    def _ratio(self, expr: Any) -> tuple[Size, Size]:
        """A scaled size, such as interpolation makes, as a numerator and a divisor."""
        kind = type(expr).__name__
        if expr.is_Number and float(expr * 1024).is_integer():
            return int(expr * 1024), 1024
        if kind == "Mul":
            numerators, divisors = zip(*map(self._ratio, expr.args), strict=True)
            return product(numerators), product(divisors)
        if kind in ("IntTrueDiv", "FloatTrueDiv"):
            (a, b), (c, d) = map(self._ratio, expr.args)
            return a * d, b * c
        return self._size(expr.args[0] if kind == "ToFloat" else expr), 1
