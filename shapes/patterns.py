"""The pattern language: `"batch *lead 2*d h//2: float"`. Parsed once, never evaluated as code."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from types import EllipsisType
from typing import Any, NamedTuple, NoReturn, TypeAlias

import torch

from .compiler import constant
from .dims import Dim
from .dtypes import dtype_name
from .errors import format_dtype, format_shape
from .spec import Spec

# To a type checker, a symbol is a tensor.
PatternLike: TypeAlias = "str | Sequence[Any] | Spec | torch.Tensor | EllipsisType"

# An integer, a name, (operator, left, right), or in a jaxtyping annotation (function, *names).
# Plain tuples trace under torch.compile.
Formula: TypeAlias = Any

MAX_LENGTH = 500

_TOKEN = re.compile(r"\.\.\.|//|\{[\w.]+\}|\w+|\S")
_LEVELS = (("+", "-"), ("*", "//"))


class Axis(NamedTuple):
    """One item of a pattern. With neither a name nor a size it matches anything."""

    text: str
    name: str | None = None
    size: Formula = None
    or_one: bool = False
    is_run: bool = False


class Pattern(NamedTuple):
    """A parsed pattern. `run` is the index of its `...` or `*name`, if it has one."""

    axes: tuple[Axis, ...]
    run: int | None = None
    dtype: str | None = None

    def __str__(self) -> str:
        return format_shape(axis.text or axis.size for axis in self.axes)


def parse(pattern: PatternLike, *, references: bool = False) -> Pattern:
    """Parse text, a sequence of items, or a symbol. `references` allows names in braces."""
    if isinstance(pattern, str):
        return _parse_text(pattern, references)
    if isinstance(pattern, Pattern):
        return pattern
    if isinstance(pattern, Spec):
        return getattr(pattern, "pattern", None) or _from_spec(pattern)
    if pattern is ...:
        return _parse_text("...", references)
    if not isinstance(pattern, tuple | list):
        raise TypeError(
            f'a pattern is text like "batch 3" or a tuple, not {type(pattern).__name__}'
        )
    axes = tuple([_parse_item(item, references) for item in pattern])
    runs = [index for index, axis in enumerate(axes) if axis.is_run]
    if len(runs) > 1:
        raise ValueError(f"bad pattern {pattern!r}: only one run of axes (... or *name) is allowed")
    return Pattern(axes, runs[0] if runs else None)


def names_of(formula: Formula) -> list[str]:
    """The names in a formula, once for each use."""
    if isinstance(formula, tuple):
        return [name for operand in formula[1:] for name in names_of(operand)]
    return [formula] if isinstance(formula, str) else []


def compute(formula: Formula, sizes: Mapping[str, Any]) -> Any:
    """The value of a formula."""
    if isinstance(formula, str):
        return sizes[formula]
    if not isinstance(formula, tuple):
        return formula
    if not isinstance(formula[0], str):
        return formula[0](*[compute(operand, sizes) for operand in formula[1:]])
    sign, left, right = formula[0], compute(formula[1], sizes), compute(formula[2], sizes)
    if sign == "//":
        return left // right
    return left * right if sign == "*" else left + right if sign == "+" else left - right


def renamed(pattern: Pattern, names: Mapping[str, Any]) -> Pattern:
    """`pattern` with other names, or numbers, in place of some names. It prints as written."""

    def rename(formula: Formula) -> Formula:
        if isinstance(formula, tuple):
            return formula[0], *[rename(operand) for operand in formula[1:]]
        return names.get(formula, formula) if isinstance(formula, str) else formula

    axes = [Axis(a.text, rename(a.name), rename(a.size), a.or_one, a.is_run) for a in pattern.axes]
    return Pattern(tuple(axes), pattern.run, pattern.dtype)


def _from_spec(spec: Spec) -> Pattern:
    floating = spec.dtype.is_floating_point
    return parse(spec.shape)._replace(dtype="float" if floating else format_dtype(spec.dtype))


def _parse_item(item: Any, references: bool) -> Axis:
    if item is ...:
        return Axis("...", is_run=True)
    if isinstance(item, str):
        axes, _, dtype = _parse_text(item, references)
        if len(axes) != 1 or dtype is not None:
            raise ValueError(f"bad pattern item {item!r}: each item of a tuple is one axis")
        return axes[0]
    if item is None:
        return Axis("_")
    if isinstance(item, bool) or not (
        isinstance(item, int | Dim | torch.SymInt) or _is_index(item)
    ):
        raise TypeError(f"bad pattern item {item!r}: expected a size, a name, None or ...")
    if not isinstance(item, Dim) and item < 0:
        if item != -1:
            raise ValueError(f"bad pattern item {item}: a size cannot be negative (-1 is any size)")
        return Axis("_")
    return Axis("", size=item if isinstance(item, int | Dim | torch.SymInt) else int(item))


def _is_index(item: Any) -> bool:
    try:
        operator.index(item)
    except TypeError:
        return False
    return True


@constant
def _parse_text(text: str, references: bool) -> Pattern:
    return _parse_cached(text, references)


@lru_cache(maxsize=4096)
def _parse_cached(text: str, references: bool) -> Pattern:
    if len(text) > MAX_LENGTH:
        raise ValueError(f"a pattern may have {MAX_LENGTH} characters; this one has {len(text)}")
    return _Parser(text, references).pattern()


class _Parser:
    """Recursive descent. Spaces separate axes, unless they stand on both sides of an operator."""

    def __init__(self, text: str, references: bool) -> None:
        self.text, self.references = text, references
        self.tokens = list(_TOKEN.finditer(text))
        self.at = self.depth = 0

    def pattern(self) -> Pattern:
        closer = self.outer_bracket()
        axes: list[Axis] = []
        while self.peek() not in ("", ":", closer):
            start = self.at
            axes.append(self.axis())
            if axes[-1].is_run and any(axis.is_run for axis in axes[:-1]):
                self.fail("only one run of axes (... or *name) is allowed", start)
            if not self.take(",") and self.peek() not in ("", ":", closer) and not self.spaced(0):
                self.fail("division is written //" if self.peek() == "/" else "unexpected text")
        if closer and not self.take(closer):
            self.fail(f"expected {closer}")
        dtype = self.dtype() if self.take(":") else None
        if self.peek():
            self.fail("unexpected text")
        runs = (index for index, axis in enumerate(axes) if axis.is_run)
        return Pattern(tuple(axes), next(runs, None), dtype)

    def outer_bracket(self) -> str:
        """Consume a bracket that encloses every axis, and return what closes it."""
        if self.take("["):
            return "]"
        depth = 0
        for ahead in range(len(self.tokens)):
            depth += {"(": 1, ")": -1}.get(self.peek(ahead), 0)
            if depth <= 0 and self.peek(ahead + 1) not in ("", ":"):
                return ""
        return ")" if self.take("(") else ""

    def axis(self) -> Axis:
        start = self.at
        if self.take("..."):
            return Axis("...", is_run=True)
        if self.take("_"):
            return Axis("_")
        or_one = self.take("#")
        if self.take("*"):
            or_one = or_one or self.take("#")
            name = self.name()
            return Axis(f"*{'#' * or_one}{name}", None if name == "_" else name, None, or_one, True)
        label = None
        if self.peek(1) == "=":
            label = self.name()
            self.take("=")
        size = self.formula(0)
        text = "".join(token[0] for token in self.tokens[start : self.at])
        if label is None and isinstance(size, str):
            return Axis(text, size, None, or_one)
        return Axis(text, label, size, or_one)

    def formula(self, level: int) -> Formula:
        if level == len(_LEVELS):
            return self.operand()
        left = self.formula(level + 1)
        while (sign := self.peek()) in _LEVELS[level] and self.spaced(0) == self.spaced(1):
            self.at += 1
            right = self.formula(level + 1)
            if sign == "//" and right == 0:
                self.fail("division by zero", self.at - 1)
            left = (sign, left, right)
        return left

    def operand(self) -> Formula:
        token = self.peek()
        if token == "(":
            self.depth += 1
            if self.depth > 20:
                self.fail("brackets may nest 20 deep")
            self.at += 1
            inner = self.formula(0)
            if not self.take(")"):
                self.fail("expected )")
            self.depth -= 1
            return inner
        if token == "-":
            self.fail("a size cannot be negative; _ stands for any size")
        if token in ("_", "None"):
            self.fail("_ stands for any size, and takes no part in a formula")
        if token.startswith("{") and len(token) > 1 and not self.references:
            self.fail("braces belong in annotations; is an f missing before the string?")
        if token.isdecimal() or (token.startswith("{") and len(token) > 1):
            self.at += 1
            return int(token) if token.isdecimal() else token
        return self.name("a name or a size")

    def name(self, expected: str = "a name") -> str:
        token = self.peek()
        if not token.isidentifier():
            self.fail(f"expected {expected}")
        self.at += 1
        return token

    def dtype(self) -> str:
        if self.peek() == "torch" and self.peek(1) == ".":
            self.at += 2
        try:
            name = dtype_name(self.peek())
        except ValueError as error:
            self.fail(str(error) if self.peek() else "expected a dtype")
        self.at += 1
        return name

    def peek(self, ahead: int = 0) -> str:
        index = self.at + ahead
        return self.tokens[index][0] if index < len(self.tokens) else ""

    def take(self, token: str) -> bool:
        found = self.peek() == token
        self.at += found
        return found

    def spaced(self, ahead: int) -> bool:
        index = self.at + ahead
        return (
            index < len(self.tokens) and self.tokens[index].start() > self.tokens[index - 1].end()
        )

    def fail(self, problem: str, index: int | None = None) -> NoReturn:
        index = self.at if index is None else index
        end = len(self.text)
        start, stop = self.tokens[index].span() if index < len(self.tokens) else (end, end + 1)
        line = re.sub(r"\s", " ", self.text)
        pointer = " " * start + "^" * (stop - start)
        raise ValueError(f"bad pattern: {problem}\n  {line}\n  {pointer}") from None
