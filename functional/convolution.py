"""Convolution in one, two and three dimensions."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..shapes.dims import Dim
from ..shapes.errors import ShapeError, format_shape, move_axis_hint
from ..shapes.requirements import agree, at_least
from .operation import operation
from .options import (
    Channels,
    channel_axis,
    from_first,
    positive,
    require_floating,
    require_groups,
    require_shape,
    to_first,
)
from .windows import Padding, Pads, PerAxis, Window, map_shape, pad_spatial, per_axis, spatial_axes

KERNELS = (torch.conv1d, torch.conv2d, torch.conv3d)
_TRANSPOSED = (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)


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
    filters, inputs = weight.shape[:2]
    require_channels(x, inputs * positive("groups", groups), rank, channels)
    if filters % groups:
        raise ShapeError(f"{filters} filters do not divide into {groups} groups")
    require_shape("the bias", bias, (filters,))
    window = _window(weight, stride, padding, dilation)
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

    Examples:
        >>> F.conv(torch.tensor([[[1.0, 2, 3]]]), torch.ones(1, 1, 2), padding="causal")
        tensor([[[1., 3., 5.]]])
    """
    window = _window(weight, stride, padding, dilation)
    return from_first(_torch_conv(to_first(x, channels), weight, bias, window, groups), channels)


@operation()
def depthwise_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    channels: Channels = "first",
) -> Tensor:
    """Convolve each channel alone, with `(channels * multiplier, 1, *kernel)`.

    Examples:
        >>> F.depthwise_conv(torch.ones(1, 3, 5), torch.ones(6, 1, 2)).shape
        torch.Size([1, 6, 4])
    """
    window: Any = {"stride": stride, "padding": padding, "dilation": dilation}
    return conv(x, weight, bias, groups=depthwise_groups(x, channels), channels=channels, **window)


@operation()
def separable_conv(
    x: Tensor,
    depthwise: Tensor,
    pointwise: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    dilation: PerAxis = 1,
    channels: Channels = "first",
) -> Tensor:
    """A `depthwise_conv`, then a `conv` whose kernel has one element.

    Examples:
        >>> F.separable_conv(torch.ones(1, 3, 5), torch.ones(3, 1, 2), torch.ones(8, 3, 1)).shape
        torch.Size([1, 8, 4])
    """
    y = depthwise_conv(
        x, depthwise, stride=stride, padding=padding, dilation=dilation, channels=channels
    )
    return conv(y, pointwise, bias, channels=channels)


def conv_transpose_shape(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels: Channels = "first",
) -> tuple[Any, ...]:
    rank = len(spatial_axes(weight, "first"))
    inputs, outputs = weight.shape[:2]
    require_channels(x, inputs, rank, channels)
    require_groups(x, channel_axis(channels), groups)
    require_shape("the bias", bias, (outputs * groups,))
    window = _window(weight, stride, padding, dilation)
    crops = transposed_crops(window, padding, output_padding)
    sizes = []
    for index, axis in enumerate(spatial_axes(x, channels)):
        size = (
            (x.shape[axis] - 1) * window.stride[index] + window.extents[index] - sum(crops[index])
        )
        if not (at_least(x.shape[axis], 1) and at_least(size, 1)):
            raise ShapeError(
                f"axis {axis} of {format_shape(x.shape)} is too short to give any output",
                hint="here padding is cut from the output; use less, or a larger input",
                blame=[(x, axis)],
            )
        sizes.append(size)
    return map_shape(x.shape[0], outputs * groups, sizes, channels)


@operation(conv_transpose_shape)
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = "valid",
    output_padding: PerAxis = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    channels: Channels = "first",
) -> Tensor:
    """The transpose of `conv`, for `(batch, in, *spatial)` and `(in, out // groups, *kernel)`.

    Args:
        padding: What is cut from the output, as in torch. `"same"` and `"causal"` give
            `size * stride` outputs.
        output_padding: Lengthens the end of each axis, as in torch.

    Examples:
        >>> x, kernel = torch.tensor([[[1.0, 10]]]), torch.tensor([[[1.0, 2, 3]]])
        >>> F.conv_transpose(x, kernel, stride=2, padding="same")
        tensor([[[ 1.,  2., 13., 20.]]])
    """
    window = _window(weight, stride, padding, dilation)
    crops = transposed_crops(window, padding, output_padding)
    y = _torch_conv_transpose(to_first(x, channels), weight, bias, window, crops, groups)
    return from_first(y, channels)


def transposed_crops(window: Window, padding: Padding, output_padding: PerAxis) -> Pads:
    """How much to crop from each end of each axis of the output. A negative amount pads."""
    extras = per_axis("output_padding", output_padding, len(window.kernel), minimum=0)
    if padding == "same" or padding == "causal":
        if any(extras):
            raise ValueError(f"padding={padding!r} sets the output's size; drop output_padding")
        totals = [extent - step for extent, step in zip(window.extents, window.stride, strict=True)]
        starts = [max(total // 2, 0) if padding == "same" else 0 for total in totals]
        return tuple([(n, total - n) for n, total in zip(starts, totals, strict=True)])
    for extra, step, gap in zip(extras, window.stride, window.dilation, strict=True):
        if extra >= max(step, gap):
            raise ValueError(f"output_padding {extra} must be less than the stride or the dilation")
    return tuple([(a, b - n) for (a, b), n in zip(window.pads(()), extras, strict=True)])


def depthwise_groups(x: Any, channels: Channels) -> int:
    """The number of channels in `x`, each of which is a group."""
    spatial_axes(x, channels)
    count = x.shape[channel_axis(channels)]
    if isinstance(count, Dim):
        raise ShapeError(
            f"needs a fixed number of channels, but {format_shape(x.shape)} has {count}",
            hint='give that axis a size in rv.Input, or pass channels="last" if they come last',
        )
    return int(count)


def require_channels(x: Any, count: int, rank: int, channels: Channels) -> None:
    """Check that `x` is a batch of floating feature maps with `rank` spatial axes."""
    if x.ndim != rank + 2:
        expected = format_shape(map_shape("batch", count, ["_"] * rank, channels))
        missing = "add the batch axis with .unsqueeze(0), or the channel axis"
        hint = missing if x.ndim == rank + 1 else None
        raise ShapeError(f"expected {expected}, got {format_shape(x.shape)}", hint=hint)
    axis = channel_axis(channels)
    if not agree(x.shape[axis], count):
        raise ShapeError(
            f"expected {count} channels on axis {axis}, got {format_shape(x.shape)}",
            hint=move_axis_hint(x.ndim, -axis, axis) if x.shape[-axis] == count else None,
            blame=[(x, axis)],
        )
    require_floating(x)


def _window(weight: Any, stride: PerAxis, padding: Padding, dilation: PerAxis) -> Window:
    kernel = tuple([int(size) for size in weight.shape[2:]])
    return Window.of(len(kernel), kernel, stride, padding, dilation)


def _torch_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, groups: int
) -> Tensor:
    """Call torch's convolution, after any padding or striding that it cannot safely do itself."""
    pads, stride = window.pads(x.shape[2:]), window.stride
    # Torch pads both ends alike. Channels-last, oneDNN can crash on a window of padding alone.
    even = [min(*pair, extent - 1) for pair, extent in zip(pads, window.extents, strict=True)]
    x = _padded(x, [(a - n, b - n) for (a, b), n in zip(pads, even, strict=True)])
    if crashes_onednn(weight, window):
        x, stride = x[tuple([slice(None, None, n) for n in (1, 1, *stride)])], (1,) * len(stride)
    return KERNELS[x.ndim - 3](x, weight, bias, stride, even, window.dilation, groups)


def _torch_conv_transpose(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Window, crops: Pads, groups: int
) -> Tensor:
    """Call torch's transposed convolution, then do what cropping its arguments cannot express."""
    stride, dilation = window.stride, window.dilation
    padding, output_padding, rest = [], [], []
    for (before, after), step, gap in zip(crops, stride, dilation, strict=True):
        output_padding.append(min(max(before - after, 0), max(step, gap) - 1))
        padding.append(min(before, after + output_padding[-1]))
        rest.append((padding[-1] - before, padding[-1] - output_padding[-1] - after))
    if crashes_onednn(weight, window):
        x = x.clone(memory_format=torch.contiguous_format)
    y = _TRANSPOSED[x.ndim - 3](x, weight, bias, stride, padding, output_padding, groups, dilation)
    return _padded(y, rest)


def _padded(x: Tensor, pads: list[tuple[int, int]]) -> Tensor:
    return pad_spatial(x, tuple(pads)) if any(pair != (0, 0) for pair in pads) else x


def crashes_onednn(weight: Tensor, window: Window) -> bool:
    """True if, on a channels-last input, oneDNN's weight gradient would corrupt memory.

    That happens for a strided 1x1 kernel with fewer input channels than fit in a vector
    register: https://github.com/uxlfoundation/oneDNN/issues/6035.
    """
    is_strided_1x1 = max(window.kernel) == 1 and max(window.stride) > 1
    return is_strided_1x1 and weight.shape[1] < 16 and weight.is_cpu
