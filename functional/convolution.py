"""Convolution in one, two and three dimensions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..shapes.errors import ShapeError, format_shape
from ..shapes.requirements import agree
from .operation import operation
from .options import Channels, channel_axis, positive, require_floating, require_shape
from .windows import (
    Padding,
    PerAxis,
    Window,
    from_first,
    map_shape,
    pad_spatial,
    spatial_axes,
    to_first,
)

_KERNELS = (torch.conv1d, torch.conv2d, torch.conv3d)


def conv_shape(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    channels: Channels = "first",
) -> tuple[Any, ...]:
    rank = len(spatial_axes(weight, "first"))
    filters, inputs, *kernel = weight.shape
    require_channels(x, inputs * positive("groups", groups), rank, channels)
    if filters % groups:
        raise ShapeError(f"{filters} filters do not divide into {groups} groups")
    require_shape("the bias", bias, (filters,))
    window = Window.of(rank, [int(size) for size in kernel], stride, padding, dilation)
    return map_shape(x.shape[0], filters, window.output_sizes(x, channels), channels)


@operation(conv_shape)
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    groups: int = 1,
    channels: Channels = "first",
) -> Tensor:
    """Convolve `(batch, in, *spatial)` with `(out, in // groups, *kernel)`, as torch does.

    Args:
        padding: A size, a size or `(before, after)` for each axis, `"valid"`, `"causal"`, or
            `"same"`, which gives `ceil(size / stride)` outputs at any stride.
        channels: Where the channel axis is. The weight's layout is the same either way.

    Example:
        >>> F.conv(torch.tensor([[[1.0, 2, 3]]]), torch.ones(1, 1, 2), padding="causal")
        tensor([[[1., 3., 5.]]])
    """
    x = to_first(x, channels)
    window = Window.of(
        x.ndim - 2, [int(size) for size in weight.shape[2:]], stride, padding, dilation
    )
    pads = window.pads(x.shape[2:])
    even = [min(pair) for pair in pads]
    if any(before != after for before, after in pads):
        x = pad_spatial(x, tuple([(a - n, b - n) for (a, b), n in zip(pads, even, strict=True)]))
    y = _KERNELS[x.ndim - 3](x, weight, bias, window.stride, even, window.dilation, groups)
    return from_first(y, channels)


def require_channels(x: Any, count: int, rank: int, channels: Channels) -> None:
    """Check that `x` is a batch of floating feature maps with `rank` spatial axes."""
    if x.ndim != rank + 2:
        expected = format_shape(map_shape("batch", count, ["_"] * rank, channels))
        missing = "add the batch axis with .unsqueeze(0), or the channel axis"
        hint = missing if x.ndim == rank + 1 else None
        raise ShapeError(f"expected {expected}, got {format_shape(x.shape)}", hint=hint)
    axis = channel_axis(channels)
    if not agree(x.shape[axis], count):
        other = "last" if channels == "first" else "first"
        misplaced = f"it looks channels-{other}; move them with .movedim({-axis}, {axis})"
        raise ShapeError(
            f"expected {count} channels on axis {axis}, got {format_shape(x.shape)}",
            hint=misplaced if x.shape[-axis] == count else None,
            blame=[(x, axis)],
        )
    require_floating(x)
