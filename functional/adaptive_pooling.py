"""Pooling to a given size, whatever the input's: adaptive, or global for a single value."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn_functional

from ..shapes.dims import product
from .operation import operation
from .options import Channels, channel_axis, from_first, require_floating, to_first
from .pooling import norm_order, powers, root
from .windows import PerAxis, per_axis, require_nonempty, resized_shape, spatial_axes

_MAX = (
    nn_functional.adaptive_max_pool1d,
    nn_functional.adaptive_max_pool2d,
    nn_functional.adaptive_max_pool3d,
)
_AVERAGE: tuple[Any, ...] = (
    nn_functional.adaptive_avg_pool1d,
    nn_functional.adaptive_avg_pool2d,
    nn_functional.adaptive_avg_pool3d,
)


def adaptive_pool_shape(
    x: Any, output_size: PerAxis, *, p: float = 2, channels: Channels = "first"
) -> tuple[Any, ...]:
    _check_input(x, p, channels)
    return resized_shape(x, per_axis("output_size", output_size, x.ndim - 2), channels)


@operation(adaptive_pool_shape)
def adaptive_max_pool(x: Tensor, output_size: PerAxis, *, channels: Channels = "first") -> Tensor:
    """The largest value in each of `output_size` windows that cover each spatial axis.

    Examples:
        >>> F.adaptive_max_pool(torch.tensor([[[1.0, 2, 3]]]), 2)
        tensor([[[2., 3.]]])
    """
    sizes = per_axis("output_size", output_size, x.ndim - 2)
    return from_first(_MAX[x.ndim - 3](to_first(x, channels), sizes), channels)


@operation(adaptive_pool_shape)
def adaptive_avg_pool(x: Tensor, output_size: PerAxis, *, channels: Channels = "first") -> Tensor:
    """The mean of each of `output_size` windows that cover each spatial axis.

    Examples:
        >>> F.adaptive_avg_pool(torch.tensor([[[1.0, 2, 3]]]), 2)
        tensor([[[1.5000, 2.5000]]])
    """
    sizes = per_axis("output_size", output_size, x.ndim - 2)
    return from_first(_AVERAGE[x.ndim - 3](to_first(x, channels), sizes), channels)


@operation(adaptive_pool_shape)
def adaptive_lp_pool(
    x: Tensor, output_size: PerAxis, *, p: float = 2, channels: Channels = "first"
) -> Tensor:
    """The `p`-norm of each of `output_size` windows that cover each spatial axis.

    Examples:
        >>> F.adaptive_lp_pool(torch.tensor([[[3.0, 4, 0]]]), 2)
        tensor([[[5., 4.]]])
    """
    terms = powers(to_first(x, channels), p)
    means = adaptive_avg_pool(terms, output_size)
    areas: Any = 1
    for axis in range(2, x.ndim):
        size, count = terms.shape[axis], means.shape[axis]
        if size % count == 0:
            areas = areas * (size // count)
        else:
            starts = torch.arange(count, device=x.device) * size
            widths = (starts + size + count - 1) // count - starts // count
            areas = areas * widths.view(-1, *[1] * (x.ndim - 1 - axis))
    return from_first(root(means * areas, p).to(x.dtype), channels)


def global_pool_shape(
    x: Any, *, p: float = 2, keepdim: bool = False, channels: Channels = "first"
) -> tuple[Any, ...]:
    _check_input(x, p, channels)
    if keepdim:
        return resized_shape(x, (1,) * (x.ndim - 2), channels)
    return x.shape[0], x.shape[channel_axis(channels)]


def _check_input(x: Any, p: float, channels: Channels) -> None:
    axes = spatial_axes(x, channels)
    norm_order(p)
    require_floating(x)
    require_nonempty(x, axes)


@operation(global_pool_shape)
def global_avg_pool(x: Tensor, *, keepdim: bool = False, channels: Channels = "first") -> Tensor:
    """The mean over all spatial axes: `(batch, channels, *spatial)` gives `(batch, channels)`.

    Examples:
        >>> F.global_avg_pool(torch.tensor([[[1.0, 3], [4, 4]]]))
        tensor([[2., 4.]])
    """
    axes = list(spatial_axes(x, channels))
    if x.dtype not in (torch.float32, torch.float64):  # the sum itself could overflow or round
        return x.mean(axes, keepdim)
    # A sum's gradient is an expanded view, whereas a mean's is a new tensor of the input's size.
    return x.sum(axes, keepdim) / product([x.shape[axis] for axis in axes])


@operation(global_pool_shape)
def global_max_pool(x: Tensor, *, keepdim: bool = False, channels: Channels = "first") -> Tensor:
    """The maximum over all spatial axes: `(batch, channels, *spatial)` gives `(batch, channels)`.

    Examples:
        >>> F.global_max_pool(torch.tensor([[[1.0, 3], [4, 4]]]))
        tensor([[3., 4.]])
    """
    y: Tensor = _MAX[x.ndim - 3](to_first(x, channels), 1)  # its gradient is quicker than `amax`'s
    return from_first(y, channels) if keepdim else y.flatten(1)


@operation(global_pool_shape)
def global_lp_pool(
    x: Tensor, *, p: float = 2, keepdim: bool = False, channels: Channels = "first"
) -> Tensor:
    """The `p`-norm over all spatial axes: `(batch, channels, *spatial)` gives `(batch, channels)`.

    Examples:
        >>> F.global_lp_pool(torch.tensor([[[3.0, -4]]]))
        tensor([[5.]])
    """
    return root(powers(x, p).sum(list(spatial_axes(x, channels)), keepdim), p).to(x.dtype)
