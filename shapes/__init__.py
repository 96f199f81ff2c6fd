"""Dimensions, patterns, assertions and annotations."""

from .annotations.annotation import checks
from .annotations.decorator import checked
from .annotations.shape import Shape
from .assertions import (
    assert_broadcastable,
    assert_divisible,
    assert_dtype,
    assert_equal_rank,
    assert_equal_shape,
    assert_finite,
    assert_min_rank,
    assert_rank,
    assert_shape,
    assert_shapes,
)
from .broadcasting import axis_index, broadcast
from .dims import Dim
from .errors import ShapeError
from .requirements import agree, at_least, divisible
from .spec import Spec

__all__ = [
    "Dim",
    "Shape",
    "ShapeError",
    "Spec",
    "agree",
    "assert_broadcastable",
    "assert_divisible",
    "assert_dtype",
    "assert_equal_rank",
    "assert_equal_shape",
    "assert_finite",
    "assert_min_rank",
    "assert_rank",
    "assert_shape",
    "assert_shapes",
    "at_least",
    "axis_index",
    "broadcast",
    "checked",
    "checks",
    "divisible",
]
