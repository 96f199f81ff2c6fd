"""Convolution layers. The input's rank says whether they have one, two or three spatial axes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypedDict, Unpack

from torch import Tensor

from .. import functional as F, initializers
from ..functional.activations import ActivationLike, is_elementwise, resolve
from ..functional.convolution import depthwise_groups, transposed_crops
from ..functional.options import Channels, channel_axis, positive, require_groups
from ..functional.windows import Padding, PerAxis, Window, check_options, filter_shape, rank_of
from ..graph import Layer, Weight
from ..graph.layer import Layout
from ..initializers.lookup import InitializerLike
from ..shapes import ShapeError
from .combinators import shared_layout


class _Options(TypedDict, total=False):
    """The options that every convolution shares with `Conv`."""

    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    activation: ActivationLike
    bias: bool
    weight_init: InitializerLike
    bias_init: InitializerLike
    channels: Channels
    name: str | None


class _Convolution(Layer):
    """The options, weights and activation of a convolution or of its transpose."""

    _convolve: Callable[..., Tensor]  # takes the input and the weight, which LoRA changes
    _transposed = False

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
        if filters % groups:
            raise ShapeError(
                f"{filters} filters do not divide into {groups} groups", who=type(self).__name__
            )
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        self.padding, self.channels = padding, channels
        self.activation = resolve(activation, channel_axis(channels))
        self.weight_init = initializers.get(weight_init)
        self.bias_init = initializers.get(bias_init) if bias else None

    def declare(self, x: Any) -> None:
        channels, *kernel = filter_shape(x, self.kernel_size, self.channels)
        require_groups(x, channel_axis(self.channels), self.groups)
        inputs, outputs = channels // self.groups, self.filters // self.groups
        fans = inputs * math.prod(kernel), outputs * math.prod(kernel)
        sizes = (channels, outputs) if self._transposed else (self.filters, inputs)
        self.weight = Weight((*sizes, *kernel), self._kernel_init(), fans=fans)
        self.bias = self.bias_init and Weight([self.filters], self.bias_init, fans=fans)

    def forward(self, x: Tensor) -> Tensor:
        y = self._convolve(x, self.weight)
        return y if self.activation is None else self.activation(y)

    def memory_layout(self) -> Layout:
        if not is_elementwise(self.activation):
            return "contiguous"
        return "channels_last" if self.channels == "first" else "any"

    def _options(self) -> dict[str, Any]:
        names = "stride", "padding", "dilation", "groups", "channels"
        return {name: getattr(self, name) for name in names}

    def _kernel_init(self) -> InitializerLike:
        if self.padding == "causal" and isinstance(self.weight_init, initializers.identity):
            return partial(_causal_identity, self.weight_init, self._transposed)
        return self.weight_init


class Conv(_Convolution):
    """A convolution: `(batch, channels, *spatial)` gives `(batch, filters, *spatial)`.

    Args:
        padding: A size, a size or `(before, after)` for each axis, `"valid"`, `"causal"`, or
            `"same"`, which gives `ceil(size / stride)` outputs at any stride.
        activation: A name, a function or a module. Softmax is over the channels.
        channels: Where the channel axis is, in the input and the output.

    Examples:
        >>> L.Conv(32, 3, stride=2, padding="same")(rv.Input("batch 3 h 28")).shape
        (batch, 32, (h+1)//2, 14)
    """

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.conv(x, weight, self.bias, **self._options())


class ConvTranspose(_Convolution):
    """The transpose of a convolution, which upsamples by its stride.

    Args:
        output_padding: Lengthens the end of each axis, as in torch.
        options: As for `Conv`: `stride`, `padding`, `dilation`, `activation`, `bias`,
            `weight_init`, `bias_init`, `channels` and `name`. As in torch, `padding` is cut from
            the output. `"same"` and `"causal"` give `size * stride` outputs.

    Examples:
        >>> L.ConvTranspose(16, 3, stride=2, padding="same")(rv.Input("batch 2 h 7")).shape
        (batch, 16, 2*h, 14)
    """

    _transposed = True

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        *,
        output_padding: PerAxis = 0,
        groups: int = 1,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(filters, kernel_size, groups=groups, **options)
        self.output_padding = output_padding
        geometry = kernel_size, self.stride, self.padding, self.dilation
        window = Window.of(rank_of(*geometry, output_padding), *geometry)
        transposed_crops(window, self.padding, output_padding)  # raises for invalid options

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return F.conv_transpose(
            x, weight, self.bias, output_padding=self.output_padding, **self._options()
        )


class DepthwiseConv(Conv):
    """A `Conv` with `multiplier` filters for each channel, which see that channel alone.

    Args:
        options: As for `Conv`: `stride`, `padding`, `dilation`, `activation`, `bias`,
            `weight_init`, `bias_init`, `channels` and `name`.

    Examples:
        >>> L.DepthwiseConv(5, multiplier=2, padding="same")(rv.Input("batch 8 h w")).shape
        (batch, 16, h, w)
    """

    def __init__(
        self, kernel_size: PerAxis, *, multiplier: int = 1, **options: Unpack[_Options]
    ) -> None:
        self.multiplier = positive("multiplier", multiplier)
        super().__init__(multiplier, kernel_size, groups=1, **options)  # `declare` sets the groups

    def declare(self, x: Any) -> None:
        self.groups = depthwise_groups(x, self.channels)
        self.filters = self.groups * self.multiplier
        super().declare(x)


class SeparableConv(Layer):
    """A `DepthwiseConv`, then a pointwise `Conv` that has the bias and the activation.

    Args:
        options: As for `Conv`: `stride`, `padding`, `dilation`, `activation`, `bias`,
            `weight_init`, `bias_init`, `channels` and `name`.

    Examples:
        >>> list(rv.build(L.SeparableConv(16, 3), "batch 8 h w").state_dict())
        ['depthwise.weight', 'pointwise.weight', 'pointwise.bias']
    """

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        *,
        multiplier: int = 1,
        **options: Unpack[_Options],
    ) -> None:
        super().__init__(name=options.pop("name", None))
        bare: _Options = {**options, "bias": False, "activation": None}
        single: _Options = {**options, "stride": 1, "padding": "valid", "dilation": 1}
        self.depthwise = DepthwiseConv(kernel_size, multiplier=multiplier, **bare)
        self.pointwise = Conv(filters, 1, **single)

    def forward(self, x: Tensor) -> Tensor:
        return self.pointwise(self.depthwise(x))

    def memory_layout(self) -> Layout:
        return shared_layout(self.children())


def _causal_identity(
    init: Any, transposed: bool, shape: Sequence[int], *, dtype: Any, device: Any, fans: Any
) -> Tensor:
    """Shift an identity kernel: with causal padding, the current step is at its end."""
    shifts = [(0 if transposed else size - 1) - (size - 1) // 2 for size in shape[2:]]
    weight: Tensor = init(shape, dtype=dtype, device=device, fans=fans)
    return weight.roll(shifts, [*range(2, len(shape))])
