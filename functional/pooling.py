"""Pooling over one, two or three spatial axes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn_functional

from ..shapes.errors import ShapeError, format_shape
from ..shapes.requirements import at_least
from .operation import operation
from .options import Channels, channel_axis, require_floating
from .windows import (
    Padding,
    Pads,
    PerAxis,
    Window,
    from_first,
    map_shape,
    pad_spatial,
    spatial_axes,
    to_first,
)

_MAX = (torch.max_pool1d, torch.max_pool2d, torch.max_pool3d)
_AVERAGE = (nn_functional.avg_pool1d, nn_functional.avg_pool2d, nn_functional.avg_pool3d)


def pool_shape(
    x: Any,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    channels: Channels = "first",
) -> tuple[Any, ...]:
    window = _window(len(spatial_axes(x, channels)), kernel_size, stride, padding, dilation)
    require_floating(x)
    for pair, extent in zip(window.padding or (), window.extents, strict=False):
        if max(pair) >= extent:
            raise ShapeError(f"padding {pair} would fill a whole window of {extent}")
    count = x.shape[channel_axis(channels)]
    return map_shape(x.shape[0], count, window.output_sizes(x, channels), channels)


@operation(pool_shape)
def max_pool(
    x: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    channels: Channels = "first",
) -> Tensor:
    """The largest value in each window of `(batch, channels, *spatial)`. Padding never wins.

    Example:
        >>> F.max_pool(torch.tensor([[[1.0, 4, 2, 3]]]), 2)
        tensor([[[4., 3.]]])
    """
    x = to_first(x, channels)
    window = _window(x.ndim - 2, kernel_size, stride, padding, dilation)
    pads = window.pads(x.shape[2:])
    native = _native_padding(pads, window)
    if native is None:
        x, native = pad_spatial(x, pads, -math.inf), [0] * len(pads)
    y = _MAX[x.ndim - 3](x, window.kernel, window.stride, native, window.dilation)
    return from_first(y, channels)


@operation(pool_shape)
def avg_pool(
    x: Tensor,
    kernel_size: PerAxis,
    *,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    channels: Channels = "first",
) -> Tensor:
    """The mean of each window of `(batch, channels, *spatial)`. Unlike torch's, it skips padding.

    Example:
        >>> F.avg_pool(torch.tensor([[[2.0, 8]]]), 3, stride=2, padding="same")
        tensor([[[5.]]])
    """
    x, dtype = to_first(x, channels), x.dtype
    window = _window(x.ndim - 2, kernel_size, stride, padding, 1)
    pads = window.pads(x.shape[2:])
    native, pool = _native_padding(pads, window), _AVERAGE[x.ndim - 3]
    if x.ndim == 5:
        # The 3-D kernel has no half precision on the CPU, and wants the window to fit unpadded.
        x = x.to(torch.promote_types(dtype, torch.float32))
        native = native if native is not None and not any(native) else None
    if native is not None:
        y = pool(x, window.kernel, window.stride, native, count_include_pad=False)
    else:
        inside = pad_spatial(x.new_ones((1, 1, *x.shape[2:])), pads)
        y = pool(pad_spatial(x, pads), window.kernel, window.stride)
        y = y / pool(inside, window.kernel, window.stride)
    return from_first(y.to(dtype) if x.ndim == 5 else y, channels)


def global_pool_shape(
    x: Any, *, keepdim: bool = False, channels: Channels = "first"
) -> tuple[Any, ...]:
    axes = spatial_axes(x, channels)
    require_floating(x)
    for axis in axes:
        if not at_least(x.shape[axis], 1):
            raise ShapeError(
                f"axis {axis} of {format_shape(x.shape)} is empty, so has nothing to pool"
            )
    sizes = [1] * len(axes) if keepdim else []
    return map_shape(x.shape[0], x.shape[channel_axis(channels)], sizes, channels)


@operation(global_pool_shape)
def global_avg_pool(x: Tensor, *, keepdim: bool = False, channels: Channels = "first") -> Tensor:
    """The mean over all spatial axes: `(batch, channels, *spatial)` gives `(batch, channels)`.

    Example:
        >>> F.global_avg_pool(torch.tensor([[[1.0, 3], [4, 4]]]))
        tensor([[2., 4.]])
    """
    return x.mean(list(spatial_axes(x, channels)), keepdim)


def _window(
    rank: int, kernel: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis
) -> Window:
    return Window.of(rank, kernel, kernel if stride is None else stride, padding, dilation)


def _native_padding(pads: Pads, window: Window) -> list[int] | None:
    """Torch's kernels pad by themselves only evenly, and by at most half a window."""
    for (before, after), size in zip(pads, window.kernel, strict=True):
        if before != after or before > size // 2:
            return None
    return [before for before, _ in pads]
