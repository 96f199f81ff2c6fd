"""Pooling over one, two or three spatial axes."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn_functional

from ..shapes.errors import ShapeError
from .convolution import conv
from .creation.conversion import converted
from .operation import operation
from .options import Channels, from_first, require_floating, to_first
from .windows import (
    Padding,
    Pads,
    PerAxis,
    Window,
    pad_spatial,
    per_axis,
    require_reflectable,
    resized_shape,
    spatial_axes,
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
    return resized_shape(x, window.output_sizes(x, channels), channels)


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
    """The largest value in each window of `(batch, channels, *spatial)`. Padding is ignored.

    Examples:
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

    Examples:
        >>> F.avg_pool(torch.tensor([[[2.0, 8]]]), 3, stride=2, padding="same")
        tensor([[[5.0000]]])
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


def lp_pool_shape(x: Any, kernel_size: PerAxis, *, p: float = 2, **options: Any) -> tuple[Any, ...]:
    norm_order(p)
    return pool_shape(x, kernel_size, **options)


@operation(lp_pool_shape)
def lp_pool(
    x: Tensor,
    kernel_size: PerAxis,
    *,
    p: float = 2,
    stride: PerAxis | None = None,
    padding: Padding = "valid",
    channels: Channels = "first",
) -> Tensor:
    """The `p`-norm of each window. Unlike torch's, it takes absolute values, so odd `p` work.

    Examples:
        >>> F.lp_pool(torch.tensor([[[3.0, -4]]]), 2)
        tensor([[[5.]]])
    """
    terms = powers(to_first(x, channels), p)
    window = _window(x.ndim - 2, kernel_size, stride, padding, 1)
    pads = window.pads(terms.shape[2:])
    if any(pair != (0, 0) for pair in pads):
        terms = pad_spatial(terms, pads)
    sums = _AVERAGE[x.ndim - 3](terms, window.kernel, window.stride) * math.prod(window.kernel)
    return from_first(root(sums, p).to(x.dtype), channels)


def blur_pool_shape(
    x: Any, kernel_size: PerAxis = 3, *, stride: PerAxis = 2, channels: Channels = "first"
) -> tuple[Any, ...]:
    axes = spatial_axes(x, channels)
    for axis, size in zip(axes, per_axis("kernel_size", kernel_size, len(axes)), strict=True):
        require_reflectable(x, axis, size // 2)
    return pool_shape(x, kernel_size, stride=stride, padding="same", channels=channels)


@operation(blur_pool_shape)
def blur_pool(
    x: Tensor, kernel_size: PerAxis = 3, *, stride: PerAxis = 2, channels: Channels = "first"
) -> Tensor:
    """Blur with a binomial filter, reflecting at the edges, and keep every `stride`-th value.

    This is the anti-aliased downsampling of Zhang (2019). It gives `ceil(size / stride)` outputs.

    Examples:
        >>> F.blur_pool(torch.tensor([[[0.0, 4, 0, 8]]]))
        tensor([[[2., 3.]]])
    """
    x = to_first(x, channels)
    kernel, count = per_axis("kernel_size", kernel_size, x.ndim - 2), x.shape[1]
    taps = [1.0]
    for size in kernel:
        taps = [tap * share for tap in taps for share in _binomial(size)]
    weight = converted(taps, x).view(kernel)
    x = pad_spatial(x, tuple([((size - 1) // 2, size // 2) for size in kernel]), mode="reflect")
    y = conv(x, weight.expand(count, 1, *kernel), stride=stride, groups=count)
    return from_first(y, channels)


def norm_order(p: float) -> float:
    """Check that `p` is a valid order for a norm, and return it."""
    if not 1 <= p < math.inf:
        raise ValueError(
            f"p must be finite and at least 1, not {p}; for infinity, pool the maximum"
        )
    return p


def powers(x: Tensor, p: float) -> Tensor:
    """`abs(x) ** p`, in float32 or wider."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    return (x if p % 2 == 0 else x.abs()).pow(p)


def root(sums: Tensor, p: float) -> Tensor:
    """The `p`-th root of non-negative sums. `relu` stops the infinite gradient at zero."""
    return sums.relu().pow(1 / p)


def _binomial(size: int) -> list[float]:
    """A row of Pascal's triangle, summing to 1. `math.comb` does not compile on a dynamic size."""
    row = [1.0]
    for _ in range(size - 1):
        row = [(a + b) / 2 for a, b in zip([0.0, *row], [*row, 0.0], strict=True)]
    return row


def _window(
    rank: int, kernel: PerAxis, stride: PerAxis | None, padding: Padding, dilation: PerAxis
) -> Window:
    return Window.of(rank, kernel, kernel if stride is None else stride, padding, dilation)


def _native_padding(pads: Pads, window: Window) -> list[int] | None:
    """Torch's `padding` argument, or None unless both ends are equal and at most half a window."""
    for (before, after), size in zip(pads, window.kernel, strict=True):
        if before != after or before > size // 2:
            return None
    return [before for before, _ in pads]
