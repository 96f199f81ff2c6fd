"""Activations as layers."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import functional as F, initializers
from ..functional.activations import ActivationLike, is_elementwise, resolve
from ..functional.normalization import channel_index
from ..functional.options import Channels
from ..graph import Layer, Weight
from ..graph.layer import Layout, any_layout
from ..initializers.lookup import InitializerLike

_QUARTER = initializers.full(0.25)


class Activation(Layer):
    """Applies an activation, given by name or as a function.

    Args:
        activation: Any in `functional`, `"gelu_tanh"`, or `"linear"` for none.
        options: The function's own, such as `dim` or `negative_slope`.

    Examples:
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


class PReLU(Layer):
    """A leaky ReLU that learns its slope.

    Args:
        channels: Where the channels are, to learn a slope for each. As in torch, the default is
            one slope for all.

    Examples:
        >>> rv.build(L.PReLU(channels="first"), "batch 3 h w").weight.data
        tensor([0.2500, 0.2500, 0.2500])
    """

    def __init__(
        self,
        *,
        channels: Channels | int | None = None,
        weight_init: InitializerLike = _QUARTER,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.channels, self.weight_init = channels, initializers.get(weight_init)

    def declare(self, x: Any) -> None:
        count = 1 if self.channels is None else x.shape[channel_index(x, self.channels)]
        self.weight = Weight([count], self.weight_init)

    def forward(self, x: Tensor) -> Tensor:
        return F.prelu(x, self.weight, channels=self.channels)

    memory_layout = any_layout
