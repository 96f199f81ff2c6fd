"""Finds the pattern in an annotation, for tools that want its axis names and check nothing."""

import contextlib
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

from ..patterns import Pattern
from .annotation import Annotation
from .jaxtyping_axes import read_axes
from .jaxtyping_hints import is_array_hint


def pattern_in(annotation: Any) -> Pattern | None:
    """The axes of a jaxtyping or `Shape` annotation, or None if it has none that can be read.

    It looks through `Optional`, a `type` alias, and a union whose members have the same axes. It
    evaluates neither a string annotation nor what stands in braces, and leaves out the dtype.
    """
    origin, args = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        shapes = (extra._pattern for extra in args[1:] if isinstance(extra, Annotation))
        return next(shapes, None) or pattern_in(args[0])
    if origin in (Union, UnionType):
        patterns = {pattern_in(member) for member in args if member is not NoneType}
        return patterns.pop() if len(patterns) == 1 else None
    with contextlib.suppress(ValueError, NameError, RecursionError):
        if is_array_hint(annotation):
            return read_axes(annotation.dim_str).labelled
        if type(annotation).__name__ == "TypeAliasType":
            return pattern_in(annotation.__value__)
    return None
