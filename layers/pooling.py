"""Pooling layers. The input's rank says whether they have one, two or three spatial axes."""

from __future__ import annotations

from torch import Tensor

from .. import functional as F
from ..functional.options import Channels
from ..functional.windows import Padding, PerAxis, check_options
from ..graph import Layer
from ..graph.layer import Layout


class MaxPool(Layer):
    """The largest value in each window of `(batch, channels, *spatial)`.

    Args:
        stride: By default the kernel's size.
        padding: As for `Conv`. It never wins a window.

    Example:
        >>> L.MaxPool(2)(rv.Input("batch 8 h 28")).shape
        (batch, 8, h//2, 14)
    """

    def __init__(
        self,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = "valid",
        dilation: PerAxis = 1,
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation, self.channels = padding, dilation, channels
        check_options(kernel_size, self.stride, padding, dilation)

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool(
            x,
            self.kernel_size,
            stride=self.stride,
            padding=self.padding,
            dilation=self.dilation,
            channels=self.channels,
        )

    def memory_layout(self) -> Layout:
        return "any"


class AvgPool(Layer):
    """The mean of each window of `(batch, channels, *spatial)`.

    Args:
        stride: By default the kernel's size.
        padding: As for `Conv`. Unlike in torch, it never enters an average.

    Example:
        >>> L.AvgPool(3, stride=2, padding="same")(rv.Input("batch 8 7")).shape
        (batch, 8, 4)
    """

    def __init__(
        self,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = "valid",
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.channels = padding, channels
        check_options(kernel_size, self.stride, padding, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool(
            x, self.kernel_size, stride=self.stride, padding=self.padding, channels=self.channels
        )

    def memory_layout(self) -> Layout:
        return "any"


class GlobalAvgPool(Layer):
    """The mean over all spatial axes: `(batch, channels, *spatial)` gives `(batch, channels)`.

    Example:
        >>> L.GlobalAvgPool()(rv.Input("batch 8 h w")).shape
        (batch, 8)
    """

    def __init__(
        self, *, keepdim: bool = False, channels: Channels = "first", name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.keepdim, self.channels = keepdim, channels

    def forward(self, x: Tensor) -> Tensor:
        return F.global_avg_pool(x, keepdim=self.keepdim, channels=self.channels)

    def memory_layout(self) -> Layout:
        return "any"
