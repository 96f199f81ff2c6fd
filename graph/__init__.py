"""Symbols, the layer base class, models and building."""

from .allocation import initialize
from .builder import build
from .inputs import Input
from .layer import Layer
from .model import Model
from .sequential import Sequential
from .symbol import Symbol
from .weight import Weight
from .wrap import Wrap

__all__ = [
    "Input",
    "Layer",
    "Model",
    "Sequential",
    "Symbol",
    "Weight",
    "Wrap",
    "build",
    "initialize",
]
