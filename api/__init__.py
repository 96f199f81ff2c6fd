"""Neural-network layers for PyTorch that report a shape mistake at the line that made it."""

from . import functional, initializers, layers, optimizers, shapes
from .shapes import (
    ShapeError,
    Spec,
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

__all__ = [
    "ShapeError",
    "Spec",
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
    "functional",
    "initializers",
    "layers",
    "optimizers",
    "shapes",
]
