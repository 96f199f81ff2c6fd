"""Converting, saving, loading, rewriting and optimizing whole models."""

from .conversion.from_torch import from_torch
from .freezing import freeze, unfreeze
from .io.adapter_files import load_adapter, save_adapter
from .io.model_files import load, save
from .io.weights import load_weights
from .rewriting.cut import cut
from .rewriting.lora_and_int8 import lora, merge_lora, quantize
from .rewriting.optimize import optimize
from .rewriting.rewrite import rewrite

__all__ = [
    "cut",
    "freeze",
    "from_torch",
    "load",
    "load_adapter",
    "load_weights",
    "lora",
    "merge_lora",
    "optimize",
    "quantize",
    "rewrite",
    "save",
    "save_adapter",
    "unfreeze",
]
