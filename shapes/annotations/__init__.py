"""Checks the shapes in function signatures: `Shape` annotations, and jaxtyping's."""

from .lookup import pattern_in

__all__ = ["pattern_in"]
