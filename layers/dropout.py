"""Dropout layers. They act in training only."""

from __future__ import annotations

from torch import Tensor

from .. import functional as F
from ..functional.options import Channels, probability
from ..graph import Layer
from ..graph.layer import any_layout


class _Dropout(Layer):
    def __init__(self, rate: float, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.rate = probability("rate", rate)


class _ChannelDropout(_Dropout):
    def __init__(
        self, rate: float, *, channels: Channels | int = "first", name: str | None = None
    ) -> None:
        super().__init__(rate, name=name)
        self.channels = channels


class Dropout(_Dropout):
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean.

    Examples:
        >>> L.Dropout(0.5).eval()(torch.ones(2))
        tensor([1., 1.])
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.rate, training=self.training)


class AlphaDropout(_Dropout):
    """Dropout for `selu`: it keeps a zero mean and a unit variance.

    Examples:
        >>> L.AlphaDropout(0.1)(rv.Input("batch 8")).shape
        (batch, 8)
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.alpha_dropout(x, self.rate, training=self.training)


class SpatialDropout(_ChannelDropout):
    """`Dropout` of whole channels of each sample of `(batch, channels, ...)`.

    Examples:
        >>> L.SpatialDropout(0.1)(rv.Input("batch 8 h w")).shape
        (batch, 8, h, w)
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.spatial_dropout(x, self.rate, training=self.training, channels=self.channels)

    memory_layout = any_layout


class FeatureAlphaDropout(_ChannelDropout):
    """`AlphaDropout` of whole channels of each sample of `(batch, channels, ...)`.

    Examples:
        >>> L.FeatureAlphaDropout(0.1, channels="last")(rv.Input("batch seq 8")).shape
        (batch, seq, 8)
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.feature_alpha_dropout(x, self.rate, training=self.training, channels=self.channels)

    memory_layout = any_layout


class DropPath(_Dropout):
    """`Dropout` of whole samples. At the end of a residual branch, this is stochastic depth.

    Examples:
        >>> L.Residual(L.Dense(8), L.DropPath(0.1))(rv.Input("batch 8")).shape
        (batch, 8)
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.drop_path(x, self.rate, training=self.training)

    memory_layout = any_layout
