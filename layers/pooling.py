"""Pooling layers. The input's rank says whether they have one, two or three spatial axes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from .. import functional as F
from ..functional.options import Channels
from ..functional.pooling import norm_order
from ..functional.windows import Padding, PerAxis, check_options, per_axis, rank_of
from ..graph import Layer
from ..graph.layer import any_layout


class _Pool(Layer):
    """Keeps its options as attributes, and passes them to its function by name."""

    _function: ClassVar[Callable[..., Tensor]]

    def __init__(self, name: str | None, **options: Any) -> None:
        super().__init__(name=name)
        self._options = tuple(options)
        vars(self).update(options)

    def forward(self, x: Tensor) -> Tensor:
        return type(self)._function(x, **{key: getattr(self, key) for key in self._options})

    memory_layout = any_layout


def _window(
    kernel: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis = 1
) -> Any:
    stride = kernel if stride is None else stride
    check_options(kernel, stride, padding, dilation)
    return {"kernel_size": kernel, "stride": stride, "padding": padding}


def _size(output_size: PerAxis) -> PerAxis:
    per_axis("output_size", output_size, rank_of(output_size))
    return output_size


class MaxPool(_Pool):
    """The largest value in each window of `(batch, channels, *spatial)`.

    Args:
        stride: By default the kernel's size.
        padding: As for `Conv`. It is never the maximum.

    Examples:
        >>> L.MaxPool(2)(rv.Input("batch 8 h 28")).shape
        (batch, 8, h//2, 14)
    """

    _function = F.max_pool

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
        window = _window(kernel_size, stride, padding, dilation)
        super().__init__(name, dilation=dilation, channels=channels, **window)


class AvgPool(_Pool):
    """The mean of each window of `(batch, channels, *spatial)`.

    Args:
        stride: By default the kernel's size.
        padding: As for `Conv`. Unlike in torch, it never enters an average.

    Examples:
        >>> L.AvgPool(3, stride=2, padding="same")(rv.Input("batch 8 7")).shape
        (batch, 8, 4)
    """

    _function = F.avg_pool

    def __init__(
        self,
        kernel_size: PerAxis,
        *,
        stride: PerAxis | None = None,
        padding: Padding = "valid",
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(name, channels=channels, **_window(kernel_size, stride, padding))


class LpPool(_Pool):
    """The `p`-norm of each window. Unlike torch's, it takes absolute values, so odd `p` work.

    Examples:
        >>> L.LpPool(2, p=1)(torch.tensor([[[3.0, -4]]]))
        tensor([[[7.]]])
    """

    _function = F.lp_pool

    def __init__(
        self,
        kernel_size: PerAxis,
        *,
        p: float = 2,
        stride: PerAxis | None = None,
        padding: Padding = "valid",
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        window = _window(kernel_size, stride, padding)
        super().__init__(name, p=norm_order(p), channels=channels, **window)


class BlurPool(_Pool):
    """Anti-aliased downsampling: a binomial blur that reflects at the edges, then a stride.

    Examples:
        >>> L.BlurPool()(rv.Input("batch 8 h 28")).shape
        (batch, 8, (h+1)//2, 14)
    """

    _function = F.blur_pool

    def __init__(
        self,
        kernel_size: PerAxis = 3,
        *,
        stride: PerAxis = 2,
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        check_options(kernel_size, stride, "same", 1)
        super().__init__(name, kernel_size=kernel_size, stride=stride, channels=channels)


class _AdaptivePool(_Pool):
    def __init__(
        self, output_size: PerAxis, *, channels: Channels = "first", name: str | None = None
    ) -> None:
        super().__init__(name, output_size=_size(output_size), channels=channels)


class AdaptiveMaxPool(_AdaptivePool):
    """The largest value in each of `output_size` windows that cover each spatial axis.

    Examples:
        >>> L.AdaptiveMaxPool((2, 3))(rv.Input("batch 8 h w")).shape
        (batch, 8, 2, 3)
    """

    _function = F.adaptive_max_pool


class AdaptiveAvgPool(_AdaptivePool):
    """The mean of each of `output_size` windows that cover each spatial axis.

    Examples:
        >>> L.AdaptiveAvgPool(7)(rv.Input("batch 8 h w")).shape
        (batch, 8, 7, 7)
    """

    _function = F.adaptive_avg_pool


class AdaptiveLpPool(_Pool):
    """The `p`-norm of each of `output_size` windows that cover each spatial axis.

    Examples:
        >>> L.AdaptiveLpPool(4, p=3)(rv.Input("batch 8 time")).shape
        (batch, 8, 4)
    """

    _function = F.adaptive_lp_pool

    def __init__(
        self,
        output_size: PerAxis,
        *,
        p: float = 2,
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(name, output_size=_size(output_size), p=norm_order(p), channels=channels)


class _GlobalPool(_Pool):
    def __init__(
        self, *, keepdim: bool = False, channels: Channels = "first", name: str | None = None
    ) -> None:
        super().__init__(name, keepdim=keepdim, channels=channels)


class GlobalMaxPool(_GlobalPool):
    """The maximum over all spatial axes: `(batch, channels, *spatial)` gives `(batch, channels)`.

    Examples:
        >>> L.GlobalMaxPool(channels="last")(rv.Input("batch seq 8")).shape
        (batch, 8)
    """

    _function = F.global_max_pool


class GlobalAvgPool(_GlobalPool):
    """The mean over all spatial axes: `(batch, channels, *spatial)` gives `(batch, channels)`.

    Examples:
        >>> L.GlobalAvgPool()(rv.Input("batch 8 h w")).shape
        (batch, 8)
    """

    _function = F.global_avg_pool


class GlobalLpPool(_Pool):
    """The `p`-norm over all spatial axes: `(batch, channels, *spatial)` gives `(batch, channels)`.

    Examples:
        >>> L.GlobalLpPool(keepdim=True)(rv.Input("batch 8 h w")).shape
        (batch, 8, 1, 1)
    """

    _function = F.global_lp_pool

    def __init__(
        self,
        *,
        p: float = 2,
        keepdim: bool = False,
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(name, p=norm_order(p), keepdim=keepdim, channels=channels)
