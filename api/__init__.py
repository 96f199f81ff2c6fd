"""Neural-network layers for PyTorch that report a shape mistake at the line that made it."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from . import functional, initializers, layers, runtime, shapes  # noqa: F401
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

if TYPE_CHECKING:
    from . import debug, optimizers, training
    from .debug import assert_causal, assert_independent, diagram, summary, watch
    from .models import (
        cut,
        freeze,
        load,
        load_weights,
        lora,
        merge_lora,
        optimize,
        quantize,
        rewrite,
        save,
        unfreeze,
    )
    from .training import evaluate, fit, predict

__version__ = "0.1.0"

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
    "assert_causal",
    "assert_divisible",
    "assert_dtype",
    "assert_equal_rank",
    "assert_equal_shape",
    "assert_finite",
    "assert_independent",
    "assert_min_rank",
    "assert_rank",
    "assert_shape",
    "assert_shapes",
    "build",
    "checked",
    "checks",
    "cut",
    "debug",
    "diagram",
    "evaluate",
    "fit",
    "freeze",
    "functional",
    "initialize",
    "initializers",
    "layers",
    "load",
    "load_weights",
    "lora",
    "merge_lora",
    "optimize",
    "optimizers",
    "predict",
    "quantize",
    "rewrite",
    "save",
    "shapes",
    "summary",
    "training",
    "unfreeze",
    "watch",
]

# Composing and running a model needs none of these folders, so each loads when it is first used.
_LATER = {
    "debug": ("assert_causal", "assert_independent", "diagram", "summary", "watch"),
    "models": (
        "cut",
        "freeze",
        "load",
        "load_weights",
        "lora",
        "merge_lora",
        "optimize",
        "quantize",
        "rewrite",
        "save",
        "unfreeze",
    ),
    "training": ("evaluate", "fit", "predict"),
    "optimizers": (),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        for folder, names in _LATER.items():
            if name == folder or name in names:
                module = _import_module(f".{folder}", __name__)
                globals()[name] = value = module if name == folder else getattr(module, name)
                return value
        hint = f"; write L.{name}, from ranvier.layers" if name in layers.__all__ else ""
        raise AttributeError(f"module 'ranvier' has no attribute {name!r}{hint}")

    def __dir__() -> list[str]:
        return __all__
