"""Reads the axes of a jaxtyping annotation, with the meaning that jaxtyping gives them.

That differs from a pattern's in three ways. `_name` matches any size. In `rows=3`, the name only
documents the axis. A formula, and whatever stands in braces, is any Python expression.
"""

from __future__ import annotations

import contextlib
import re
from functools import lru_cache
from typing import NamedTuple

from ..patterns import Axis, Formula, Pattern, parse
from .expressions import Expression, compiled

_AXIS = re.compile(r"([#*_?]*)(?:([^=]*)=(?!.*=)([#*_?]*))?(.*)")
_BRACES = re.compile(r"\{([^{}]*)\}")
_ARITHMETIC = re.compile(r"[\w+\-*/(){}.]+")


class Axes(NamedTuple):
    """The pattern to match, the same with the names that only document, and what is in braces."""

    pattern: Pattern
    labelled: Pattern
    expressions: tuple[Expression, ...]


@lru_cache(maxsize=4096)
def read_axes(text: str) -> Axes:
    """Parse the text of an annotation that jaxtyping has accepted.

    Raises:
        ValueError: For an axis that cannot be enforced.
    """
    axes, labelled, expressions = [], [], []
    for item in text.split():
        before, label, after, body = _AXIS.findall(item)[0]
        try:
            expressions += [compiled(inside) for inside in _BRACES.findall(body)]
            axis = _axis(item, before + after, body)
        except SyntaxError:
            raise ValueError(f"{item} is not a name, a size or a Python expression") from None
        axes.append(axis)
        labelled.append(axis._replace(name=axis.name or label or None))
    run = next((index for index, axis in enumerate(axes) if axis.is_run), None)
    return Axes(Pattern(tuple(axes), run), Pattern(tuple(labelled), run), tuple(expressions))


def _axis(text: str, marks: str, body: str) -> Axis:
    if "?" in marks:
        raise ValueError(f"{text} has a size for each leaf of a PyTree, which is not supported")
    if "_" in marks or body == "...":
        return Axis(text, is_run="*" in marks or body == "...")
    if body.isidentifier() or not body:  # to jaxtyping, a bare `*` has the empty name
        return Axis(text, body or "_", None, "#" in marks, "*" in marks)
    if re.fullmatch(r"-\d+", body):
        raise ValueError("a size cannot be negative; _ stands for any size")
    return Axis(text, None, _formula(body), "#" in marks)


def _formula(text: str) -> Formula:
    if _ARITHMETIC.fullmatch(text):  # As a pattern's own formula, it can be solved for a name.
        with contextlib.suppress(ValueError):
            (axis,) = parse(f"0+{text}", references=True).axes
            return int(text) if text.isdecimal() else axis.size
    braces = {f"_{index}": found[0] for index, found in enumerate(_BRACES.finditer(text))}
    for name, written in braces.items():
        text = text.replace(written, f" {name} ", 1)
    if "{" in text:
        raise SyntaxError("nested braces")
    expression = compiled(text)
    return expression.function, *[braces.get(name, name) for name in expression.names]
