"""Dropout layers. They act in training only."""

from __future__ import annotations

from torch import Tensor

from .. import functional as F
from ..functional.options import probability
from ..graph import Layer


class Dropout(Layer):
    """Zeroes each element with probability `rate`, and scales the rest to keep the mean.

    Example:
        >>> L.Dropout(0.5).eval()(torch.ones(2))
        tensor([1., 1.])
    """

    def __init__(self, rate: float, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.rate = probability("rate", rate)

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.rate, training=self.training)
