"""Dimensions, patterns, assertions and annotations."""

from .errors import ShapeError

__all__ = ["ShapeError"]
