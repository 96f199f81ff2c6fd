"""Convolution layers. The input's rank says whether they have one, two or three spatial axes."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from .. import functional as F, initializers
from ..functional.activations import ActivationLike, is_elementwise, resolve
from ..functional.options import Channels, channel_axis, positive
from ..functional.windows import Padding, PerAxis, check_options, per_axis, spatial_axes
from ..graph import Layer, Weight
from ..graph.layer import Layout
from ..initializers.lookup import InitializerLike
from ..shapes import ShapeError, divisible


class Conv(Layer):
    """A convolution: `(batch, channels, *spatial)` gives `(batch, filters, *spatial)`.

    Args:
        padding: A size, a size or `(before, after)` for each axis, `"valid"`, `"causal"`, or
            `"same"`, which gives `ceil(size / stride)` outputs at any stride.
        activation: A name, a function or a module. Softmax is over the channels.
        channels: Where the channel axis is, in the input and the output.

    Example:
        >>> L.Conv(32, 3, stride=2, padding="same")(rv.Input("batch 3 h 28")).shape
        (batch, 32, (h+1)//2, 14)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        *,
        stride: PerAxis = 1,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        groups: int = 1,
        activation: ActivationLike = None,
        bias: bool = True,
        weight_init: InitializerLike = "glorot_uniform",
        bias_init: InitializerLike = "zeros",
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        check_options(kernel_size, stride, padding, dilation)
        self.filters, self.groups = positive("filters", filters), positive("groups", groups)
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        self.padding, self.channels = padding, channels
        self.activation = resolve(activation, channel_axis(channels))
        self.weight_init = initializers.get(weight_init)
        self.bias_init = initializers.get(bias_init) if bias else None

    def declare(self, x: Any) -> None:
        kernel = per_axis("kernel_size", self.kernel_size, len(spatial_axes(x, self.channels)))
        axis = channel_axis(self.channels)
        if not divisible(x.shape[axis], self.groups):
            fact = f"{x.shape[axis]} channels do not divide into {self.groups} groups"
            raise ShapeError(fact, blame=[(x, axis)])
        inputs, area = x.shape[axis] // self.groups, math.prod(kernel)
        fans = inputs * area, self.filters // self.groups * area
        self.weight = Weight((self.filters, inputs, *kernel), self.weight_init, fans=fans)
        self.bias = self.bias_init and Weight([self.filters], self.bias_init, fans=fans)

    def forward(self, x: Tensor) -> Tensor:
        y = F.conv(
            x,
            self.weight,
            self.bias,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            groups=self.groups,
            channels=self.channels,
        )
        return y if self.activation is None else self.activation(y)

    def memory_layout(self) -> Layout:
        fits = self.channels == "first" and is_elementwise(self.activation)
        return "channels_last" if fits else "contiguous"
