"""Neural-network layers for PyTorch that report a shape mistake at the line that made it.

<!-- PYTEST_DONT_REWRITE: pytest would warn if Ranvier were imported before it starts. -->
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from . import functional, initializers, layers, runtime, shapes  # noqa: F401
from .graph import Layer, Model, Sequential, build, initialize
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
    from .debug import assert_causal, assert_independent, diagnose, diagram, explain, summary, watch
    from .models import (
        cut,
        freeze,
        from_torch,
        load,
        load_adapter,
        load_weights,
        lora,
        merge_lora,
        optimize,
        quantize,
        rewrite,
        save,
        save_adapter,
        unfreeze,
    )
    from .static_types import Input, Symbol, Weight
    from .training import evaluate, fit, predict
else:
    from .graph import Input, Symbol, Weight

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
    "diagnose",
    "diagram",
    "evaluate",
    "explain",
    "fit",
    "freeze",
    "from_torch",
    "functional",
    "initialize",
    "initializers",
    "layers",
    "load",
    "load_adapter",
    "load_weights",
    "lora",
    "merge_lora",
    "optimize",
    "optimizers",
    "predict",
    "quantize",
    "rewrite",
    "save",
    "save_adapter",
    "shapes",
    "summary",
    "training",
    "unfreeze",
    "watch",
]

# Composing and running a model needs none of these folders, so each loads when it is first used.
_LAZY_FOLDERS = ("debug", "models", "optimizers", "training")
_FOLDER_OF = {  # any other name in `__all__` that is not imported above comes from `models`
    **dict.fromkeys(["assert_causal", "assert_independent", "diagnose"], "debug"),
    **dict.fromkeys(["diagram", "explain", "summary", "watch"], "debug"),
    **dict.fromkeys(["evaluate", "fit", "predict"], "training"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _LAZY_FOLDERS:
            return _import_module(f".{name}", __name__)
        if name in ("load_ipython_extension", "unload_ipython_extension"):  # for %load_ext
            return getattr(_import_module(".notebook", __name__), name)
        if name in __all__:
            folder = __getattr__(_FOLDER_OF.get(name, "models"))
            globals()[name] = value = getattr(folder, name)
            return value
        hint = f"; write L.{name}, from ranvier.layers" if name in layers.__all__ else ""
        raise AttributeError(f"module 'ranvier' has no attribute {name!r}{hint}")

    def __dir__() -> list[str]:
        return __all__
