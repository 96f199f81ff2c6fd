"""Neural-network layers for PyTorch that report a shape mistake at the line that made it."""

from . import functional, initializers, layers, optimizers, shapes, training
from .debug import watch
from .graph import Input, Layer, Model, Sequential, Symbol, Weight, build, initialize
from .shapes import (
    Shape,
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
    checked,
    checks,
)
from .training import evaluate, fit, predict

__all__ = [
    "Input",
    "Layer",
    "Model",
    "Sequential",
    "Shape",
    "ShapeError",
    "Spec",
    "Symbol",
    "Weight",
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
    "build",
    "checked",
    "checks",
    "evaluate",
    "fit",
    "functional",
    "initialize",
    "initializers",
    "layers",
    "optimizers",
    "predict",
    "shapes",
    "training",
    "watch",
]
