"""The layer catalogue."""

from typing import TYPE_CHECKING

from ..graph import Wrap
from .activation import Activation, PReLU
from .attention import MultiHeadAttention
from .cells import ConvLSTMCell, GRUCell, LSTMCell, RNNCell
from .combinators import Chain, Cond, Lambda, Parallel, Residual
from .convolution import Conv, ConvTranspose, DepthwiseConv, SeparableConv
from .dropout import AlphaDropout, Dropout, DropPath, FeatureAlphaDropout, SpatialDropout
from .linear import Bias, Bilinear, Dense, Embedding, Parameter, TiedHead
from .merging import Add, Multiply, Subtract
from .normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RMSNorm
from .pooling import (
    AdaptiveAvgPool,
    AdaptiveLpPool,
    AdaptiveMaxPool,
    AvgPool,
    BlurPool,
    GlobalAvgPool,
    GlobalLpPool,
    GlobalMaxPool,
    LpPool,
    MaxPool,
)
from .positions import LearnedPositions, Rotary, SinusoidalPositions
from .recurrent import GRU, LSTM, RNN, Bidirectional, ConvLSTM
from .reshaping import Concatenate, Flatten, Permute, Rearrange, Reshape, Split, Squeeze, Stack
from .resizing import Pad, Resize
from .transformer import FeedForward, TransformerBlock
from .unknown_names import no_such_layer

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "Activation",
    "AdaptiveAvgPool",
    "AdaptiveLpPool",
    "AdaptiveMaxPool",
    "Add",
    "AlphaDropout",
    "AvgPool",
    "BatchNorm",
    "Bias",
    "Bidirectional",
    "Bilinear",
    "BlurPool",
    "Chain",
    "Concatenate",
    "Cond",
    "Conv",
    "ConvLSTM",
    "ConvLSTMCell",
    "ConvTranspose",
    "Dense",
    "DepthwiseConv",
    "DropPath",
    "Dropout",
    "Embedding",
    "FeatureAlphaDropout",
    "FeedForward",
    "Flatten",
    "GRUCell",
    "GlobalAvgPool",
    "GlobalLpPool",
    "GlobalMaxPool",
    "GroupNorm",
    "InstanceNorm",
    "LSTMCell",
    "Lambda",
    "LayerNorm",
    "LearnedPositions",
    "LpPool",
    "MaxPool",
    "MultiHeadAttention",
    "Multiply",
    "PReLU",
    "Pad",
    "Parallel",
    "Parameter",
    "Permute",
    "RMSNorm",
    "RNNCell",
    "Rearrange",
    "Reshape",
    "Residual",
    "Resize",
    "Rotary",
    "SeparableConv",
    "SinusoidalPositions",
    "SpatialDropout",
    "Split",
    "Squeeze",
    "Stack",
    "Subtract",
    "TiedHead",
    "TransformerBlock",
    "Wrap",
]

if not TYPE_CHECKING:  # a type checker would accept any name if it saw `__getattr__`

    def __getattr__(name: str) -> None:
        raise no_such_layer(name, __all__)
