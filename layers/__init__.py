"""The layer catalogue."""

from ..graph import Wrap
from .activation import Activation
from .convolution import Conv
from .dropout import Dropout
from .linear import Dense, Embedding
from .normalization import BatchNorm, LayerNorm
from .pooling import AvgPool, GlobalAvgPool, MaxPool
from .reshaping import Concatenate, Flatten, Reshape

__all__ = [
    "Activation",
    "AvgPool",
    "BatchNorm",
    "Concatenate",
    "Conv",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "LayerNorm",
    "MaxPool",
    "Reshape",
    "Wrap",
]
