"""Activations as layers."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..functional.activations import ActivationLike, is_elementwise, resolve
from ..graph import Layer
from ..graph.layer import Layout


class Activation(Layer):
    """Applies an activation, given by name or as a function.

    Args:
        activation: Any in `functional`, `"gelu_tanh"`, or `"linear"` for none.
        options: The function's own, such as `dim` or `negative_slope`.

    Example:
        >>> L.Activation("leaky_relu", negative_slope=0.5)(torch.tensor([-2.0, 2.0]))
        tensor([-1.,  2.])
    """

    def __init__(
        self, activation: ActivationLike, /, *, name: str | None = None, **options: Any
    ) -> None:
        super().__init__(name=name)
        self.activation = resolve(activation, **options)

    def forward(self, x: Tensor) -> Tensor:
        return x if self.activation is None else self.activation(x)

    def memory_layout(self) -> Layout:
        return "any" if is_elementwise(self.activation) else "contiguous"
