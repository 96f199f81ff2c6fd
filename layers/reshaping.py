"""Layers that rearrange and join axes."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .. import functional as F
from ..graph import Layer
from ..graph.layer import Layout


class Flatten(Layer):
    """Merges every axis but the batch: `(batch, ...)` gives `(batch, features)`.

    Example:
        >>> L.Flatten()(rv.Input("batch 2 6 6")).shape
        (batch, 72)
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.flatten(x)


class Reshape(Layer):
    """Reshapes each sample: `(batch, ...)` gives `(batch, *shape)`. One size may be -1.

    Example:
        >>> L.Reshape((2, -1))(rv.Input("batch 12")).shape
        (batch, 2, 6)
    """

    def __init__(self, shape: Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not isinstance(shape, tuple | list) or not all(type(size) is int for size in shape):
            raise TypeError(
                f"Reshape takes a tuple of integers, without the batch; got {shape!r}. "
                "For named sizes, call .reshape on the symbol."
            )
        self.shape = tuple(shape)

    def forward(self, x: Tensor) -> Tensor:
        return F.reshape(x, self.shape)


class Concatenate(Layer):
    """Joins a list of tensors along `dim`. Every other axis must agree.

    Example:
        >>> L.Concatenate(1)([rv.Input("batch 3"), rv.Input("batch n")]).shape
        (batch, n+3)
    """

    def __init__(self, dim: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.dim = dim

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        return F.concatenate(tensors, self.dim)

    def memory_layout(self) -> Layout:
        return "any"
