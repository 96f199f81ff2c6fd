"""What is done to a whole model: saving, loading, rewriting and optimizing."""

from .weights import load_weights

__all__ = ["load_weights"]
