"""Layers that map features linearly or look them up."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from .. import functional as F, initializers
from ..functional.activations import ActivationLike, is_elementwise, resolve
from ..functional.linear import ONE_FEATURE, padding_row
from ..functional.options import positive
from ..graph import Layer, Weight
from ..graph.layer import Layout, any_layout
from ..initializers.lookup import InitializerLike
from ..shapes import ShapeError, axis_index
from ..shapes.dims import Dim
from ..shapes.errors import format_shape

_STANDARD_NORMAL = initializers.normal(1.0)


class _Projection(Layer):
    """A map onto `units` features, followed by a bias and an activation."""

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


class Dense(_Projection):
    """A linear map of the last axis: `(..., features)` gives `(..., units)`.

    Args:
        activation: A name, a function or a module, applied to the result.

    Examples:
        >>> L.Dense(10, activation="relu")(rv.Input("batch 784")).shape
        (batch, 10)
    """

    def declare(self, x: Any) -> None:
        if x.ndim == 1 and isinstance(x.shape[0], Dim):
            raise ShapeError(
                f"expected a last axis of features, got {format_shape(x.shape)}", hint=ONE_FEATURE
            )
        fans = x.shape[axis_index(-1, x.shape)], self.units
        self.weight = Weight(fans[::-1], self.weight_init)
        self.bias = self.bias_init and Weight([self.units], self.bias_init, fans=fans)

    def forward(self, x: Tensor) -> Tensor:
        y = F.dense(x, self.weight, self.bias)
        return y if self.activation is None else self.activation(y)

    def memory_layout(self) -> Layout:
        return "any" if is_elementwise(self.activation) else "contiguous"


class Bilinear(_Projection):
    """A map that is linear in each of two inputs: `(..., m)` and `(..., n)` give `(..., units)`.

    Examples:
        >>> L.Bilinear(5)(rv.Input("batch 3"), rv.Input("batch 4")).shape
        (batch, 5)
    """

    def declare(self, left: Any, right: Any) -> None:
        m, n = (x.shape[axis_index(-1, x.shape)] for x in (left, right))
        fans = m * n, self.units
        self.weight = Weight((self.units, m, n), self.weight_init, fans=fans)
        self.bias = self.bias_init and Weight([self.units], self.bias_init, fans=fans)

    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        y = F.bilinear(left, right, self.weight, self.bias)
        return y if self.activation is None else self.activation(y)


class Bias(Layer):
    """Adds a learned value to each position along `dim`.

    Examples:
        >>> rv.Sequential("batch 3 h w", L.Bias(dim=1)).bias_0.bias.shape
        torch.Size([3])
    """

    def __init__(
        self, *, dim: int = -1, bias_init: InitializerLike = "zeros", name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.dim, self.bias_init = dim, initializers.get(bias_init)

    def declare(self, x: Any) -> None:
        self.bias = Weight([x.shape[axis_index(self.dim, x.shape)]], self.bias_init)

    def forward(self, x: Tensor) -> Tensor:
        return F.add_bias(x, self.bias, dim=self.dim)

    memory_layout = any_layout


class Parameter(Layer):
    """A learned tensor, such as a class token: any `(batch, ...)` gives `(batch, *shape)`.

    Examples:
        >>> patches = rv.Input("batch n 64")
        >>> torch.cat([L.Parameter((1, 64))(patches), patches], 1).shape
        (batch, n+1, 64)
    """

    def __init__(
        self, shape: Sequence[int], init: InitializerLike = "zeros", *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        if not isinstance(shape, tuple | list):
            raise TypeError(f"Parameter takes a tuple of sizes, without the batch; got {shape!r}")
        self.weight = Weight(shape, init)

    def forward(self, like: Tensor) -> Tensor:
        return F.expand_batch(self.weight, like)


class Embedding(Layer):
    """A table of vectors: integer `(...)` gives `(..., features)`.

    Args:
        padding_idx: As in torch, a row that starts at zero and gets no gradient from look-ups.

    Examples:
        >>> L.Embedding(1000, 64)(rv.Input("batch seq: int64")).shape
        (batch, seq, 64)
    """

    def __init__(
        self,
        vocabulary: int,
        features: int,
        *,
        padding_idx: int | None = None,
        weight_init: InitializerLike = _STANDARD_NORMAL,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.vocabulary = positive("vocabulary", vocabulary)
        self.features = positive("features", features)
        self.padding_idx = padding_row(padding_idx, self.vocabulary)
        if self.padding_idx is not None:
            weight_init = partial(_with_zero_row, initializers.get(weight_init), self.padding_idx)
        self.weight = Weight((self.vocabulary, self.features), weight_init)

    def forward(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weight, padding_idx=self.padding_idx)


def _with_zero_row(
    init: Any, row: int, shape: Sequence[int], *, dtype: Any, device: Any, generator: Any
) -> Tensor:
    table: Tensor = init(shape, dtype=dtype, device=device, generator=generator)
    table[row] = 0
    return table


class TiedHead(Layer):
    """Logits from an embedding's own table: `(..., features)` gives `(..., vocabulary)`.

    Examples:
        >>> table = L.Embedding(1000, 64)
        >>> model = rv.Sequential("batch seq: int64", table, L.TiedHead(table, name="head"))
        >>> model.head.weight is table.weight
        True
    """

    def __init__(
        self,
        embedding: Embedding | nn.Embedding,
        *,
        bias: bool = False,
        bias_init: InitializerLike = "zeros",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not isinstance(embedding, Embedding | nn.Embedding):
            raise TypeError(
                f"TiedHead takes the Embedding layer itself, not a {type(embedding).__name__}"
            )
        self.weight = embedding.weight
        if isinstance(embedding, Embedding):  # whichever of the two is built first draws the table
            self._weights["weight"] = embedding._weights["weight"]
            self._unallocated |= embedding._unallocated
        vocabulary, features = self.weight.shape
        self.bias = Weight([vocabulary], bias_init, fans=(features, vocabulary)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return F.dense(x, self.weight, self.bias)
