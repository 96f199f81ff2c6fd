"""Neural-network layers for PyTorch that report a shape mistake at the line that made it."""

from . import functional, initializers, layers, optimizers
from .shapes import ShapeError

__all__ = ["ShapeError", "functional", "initializers", "layers", "optimizers"]
