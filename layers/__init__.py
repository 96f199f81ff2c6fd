"""The layer catalogue."""

from ..graph import Wrap
from .activation import Activation
from .attention import MultiHeadAttention
from .combinators import Chain, Cond, Lambda, Parallel, Residual
from .convolution import Conv
from .dropout import Dropout
from .linear import Bias, Bilinear, Dense, Embedding, Parameter, TiedHead
from .merging import Add, Multiply, Subtract
from .normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from .pooling import AvgPool, GlobalAvgPool, MaxPool
from .positions import LearnedPositions, Rotary, SinusoidalPositions
from .reshaping import Concatenate, Flatten, Reshape

__all__ = [
    "Activation",
    "Add",
    "AvgPool",
    "BatchNorm",
    "Bias",
    "Bilinear",
    "Chain",
    "Concatenate",
    "Cond",
    "Conv",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "InstanceNorm",
    "Lambda",
    "LayerNorm",
    "LearnedPositions",
    "MaxPool",
    "MultiHeadAttention",
    "Multiply",
    "Parallel",
    "Parameter",
    "RMSNorm",
    "Reshape",
    "Residual",
    "Rotary",
    "SinusoidalPositions",
    "Subtract",
    "TiedHead",
    "Wrap",
]
