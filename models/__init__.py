"""What is done to a whole model: saving, loading, rewriting and optimizing."""

from .adapting import lora, merge_lora, quantize
from .cutting import cut
from .freezing import freeze, unfreeze
from .optimizing import optimize
from .rewriting import rewrite
from .saving import load, save
from .weights import load_weights

__all__ = [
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
]
