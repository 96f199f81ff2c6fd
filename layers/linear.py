"""Layers that map features linearly or look them up."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import functional as F, initializers
from ..functional.activations import ActivationLike, resolve
from ..functional.options import positive
from ..graph import Layer, Weight
from ..initializers.lookup import InitializerLike
from ..shapes import axis_index

_STANDARD_NORMAL = initializers.normal(1.0)


class Dense(Layer):
    """A linear map of the last axis: `(..., features)` gives `(..., units)`.

    Args:
        activation: A name, a function or a module, applied to the result.

    Example:
        >>> L.Dense(10, activation="relu")(rv.Input("batch 784")).shape
        (batch, 10)
    """

    def __init__(
        self,
        units: int,
        *,
        activation: ActivationLike = None,
        bias: bool = True,
        weight_init: InitializerLike = "glorot_uniform",
        bias_init: InitializerLike = "zeros",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.units = positive("units", units)
        self.activation = resolve(activation)
        self.weight_init = initializers.get(weight_init)
        self.bias_init = initializers.get(bias_init) if bias else None

    def declare(self, x: Any) -> None:
        fans = x.shape[axis_index(-1, x.shape)], self.units
        self.weight = Weight(fans[::-1], self.weight_init)
        self.bias = self.bias_init and Weight([self.units], self.bias_init, fans=fans)

    def forward(self, x: Tensor) -> Tensor:
        y = F.dense(x, self.weight, self.bias)
        return y if self.activation is None else self.activation(y)


class Embedding(Layer):
    """A table of vectors: integer `(...)` gives `(..., features)`.

    Example:
        >>> L.Embedding(1000, 64)(rv.Input("batch seq: int64")).shape
        (batch, seq, 64)
    """

    def __init__(
        self,
        vocabulary: int,
        features: int,
        *,
        weight_init: InitializerLike = _STANDARD_NORMAL,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.vocabulary = positive("vocabulary", vocabulary)
        self.features = positive("features", features)
        self.weight = Weight((self.vocabulary, self.features), weight_init)

    def forward(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weight)
