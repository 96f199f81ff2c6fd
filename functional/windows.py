"""Kernel size, stride, padding and dilation, for convolution and pooling."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ..shapes.errors import ShapeError, format_shape, unknown_name
from ..shapes.requirements import at_least
from .options import Channels, channel_axis, positive

PerAxis: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | Sequence[int | Sequence[int]] | Literal["valid", "same", "causal"]
Pads: TypeAlias = tuple[tuple[int, int], ...]

_MODES = ("valid", "same", "causal")


class Window(NamedTuple):
    """A window's options, with one entry for each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    extents: tuple[int, ...]  # how far the dilated kernel reaches
    padding: Pads | None  # None for "same", which depends on the input's size

    @staticmethod
    def of(
        rank: int, kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis
    ) -> Window:
        options = rank, kernel, stride, padding, dilation
        if not torch.compiler.is_compiling():
            with contextlib.suppress(TypeError):  # lists cannot be cache keys
                return _cached_window(*options)
        return _window(*options)

    def pads(self, sizes: Sequence[int]) -> Pads:
        """The padding before and after each axis. As in XLA, "same" puts any extra one after."""
        if self.padding is not None:
            return self.padding
        totals = [
            extent - 1 if stride == 1 else max(extent - 1 - (size - 1) % stride, 0)
            for size, extent, stride in zip(sizes, self.extents, self.stride, strict=True)
        ]
        return tuple([(total // 2, total - total // 2) for total in totals])

    def output_sizes(self, x: Any, channels: Channels) -> list[Any]:
        """How many windows fit along each spatial axis of `x`; at least one must."""
        counts = []
        for index, axis in enumerate(spatial_axes(x, channels)):
            size, stride, extent = x.shape[axis], self.stride[index], self.extents[index]
            spare = extent - 1 if self.padding is None else sum(self.padding[index])
            if not at_least(size, max(extent - spare, 1)):
                padded = f" ({size + spare} with padding)" if spare else ""
                raise ShapeError(
                    f"a window of {extent} does not fit axis {axis} of {format_shape(x.shape)}, "
                    f"which is {size}{padded}",
                    hint=_fit_hint(x, axis, channels),
                    blame=[(x, axis)],
                )
            counts.append((size + spare - extent) // stride + 1)
        return counts


def _window(rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any) -> Window:
    sizes, gaps = per_axis("kernel_size", kernel, rank), per_axis("dilation", dilation, rank)
    extents = tuple([(size - 1) * gap + 1 for size, gap in zip(sizes, gaps, strict=True)])
    if padding == "same":
        pads = None
    elif padding == "causal":
        pads = tuple([(extent - 1, 0) for extent in extents])
    elif isinstance(padding, str) and padding != "valid":
        raise unknown_name("padding", padding, _MODES)
    else:
        pads = explicit_pads(0 if padding == "valid" else padding, rank)
    return Window(sizes, per_axis("stride", stride, rank), gaps, extents, pads)


_cached_window: Callable[..., Window] = functools.lru_cache(1024, typed=True)(_window)


def check_options(kernel: PerAxis, stride: PerAxis, padding: Padding, dilation: PerAxis) -> None:
    """Refuse bad options when a layer is made, before its input gives the rank."""
    Window.of(rank_of(kernel, stride, dilation, padding), kernel, stride, padding, dilation)


def rank_of(*options: Any) -> int:
    """The number of spatial axes that options are written for, or 1 if they suit any."""
    lengths = [len(option) for option in options if isinstance(option, (tuple, list))]
    return lengths[0] if lengths else 1


def spatial_axes(x: Any, channels: Channels) -> range:
    """The one to three axes of `x` that are neither batch nor channels."""
    if channels not in ("first", "last"):
        raise ValueError(f'channels is "first" or "last", not {channels!r}')
    if not 3 <= x.ndim <= 5:
        layout = "channels, *spatial" if channels == "first" else "*spatial, channels"
        raise ShapeError(
            f"expected (batch, {layout}) with 1 to 3 spatial axes, got {format_shape(x.shape)}"
        )
    return range(2, x.ndim) if channels == "first" else range(1, x.ndim - 1)


def map_shape(batch: Any, count: Any, sizes: Sequence[Any], channels: Channels) -> tuple[Any, ...]:
    """The shape of a feature map with `count` channels."""
    return (batch, count, *sizes) if channels == "first" else (batch, *sizes, count)


def resized_shape(x: Any, sizes: Sequence[Any], channels: Channels) -> tuple[Any, ...]:
    """The shape of `x`, with `sizes` on its spatial axes."""
    return map_shape(x.shape[0], x.shape[channel_axis(channels)], sizes, channels)


def filter_shape(x: Any, kernel_size: PerAxis, channels: Channels) -> tuple[Any, ...]:
    """`(channels, *kernel)`: the shape of one filter over all the channels of `x`."""
    kernel = per_axis("kernel_size", kernel_size, len(spatial_axes(x, channels)))
    return (x.shape[channel_axis(channels)], *kernel)


def pad_spatial(x: Tensor, pads: Pads, value: float = 0.0, mode: str = "constant") -> Tensor:
    return torch.nn.functional.pad(x, [side for pair in pads[::-1] for side in pair], mode, value)


def require_reflectable(x: Any, axis: int, width: int) -> None:
    """Check that `axis` is long enough to mirror `width` values about its edge."""
    if not at_least(x.shape[axis], width + 1):
        raise ShapeError(
            f"reflecting {width} values needs {width + 1} or more on axis {axis}, "
            f"got {format_shape(x.shape)}",
            blame=[(x, axis)],
        )


def require_nonempty(x: Any, axes: Sequence[int]) -> None:
    """Check that none of those axes is empty."""
    for axis in axes:
        if not at_least(x.shape[axis], 1):
            raise ShapeError(f"axis {axis} of {format_shape(x.shape)} is empty", blame=[(x, axis)])


def per_axis(what: str, value: PerAxis, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """One integer of at least `minimum` for each of `rank` spatial axes."""
    return tuple([positive(what, v, minimum) for v in spread(what, value, rank)])


def explicit_pads(padding: Any, rank: int) -> Pads:
    """`(before, after)` for each axis, from a size, or a size or pair for each."""
    items = spread("padding", padding, rank)
    pads = tuple(
        [tuple(item) if isinstance(item, (tuple, list)) else (item, item) for item in items]
    )
    for pair in pads:
        if len(pair) != 2 or not (type(pair[0]) is type(pair[1]) is int and min(pair) >= 0):
            raise ValueError(
                f"padding takes sizes from 0 up, or (before, after) pairs; got {padding}"
            )
    return pads


def spread(what: str, values: Any, rank: int) -> Sequence[Any]:
    """An option for each of `rank` spatial axes, from one for all of them or one for each."""
    if not isinstance(values, (tuple, list)):
        return [values] * rank
    if len(values) != rank:
        raise ShapeError(
            f"{what} {tuple(values)} is for {len(values)} spatial axes, but there are {rank}",
            hint="an input needs its batch and channel axes" if len(values) > rank else None,
        )
    return values


def _fit_hint(x: Any, axis: int, channels: Channels) -> str:
    if channels == "first" and axis == x.ndim - 1 > 2 and x.shape[-1] != x.shape[-2]:
        return 'if the channels come last, pass channels="last"; otherwise use padding="same"'
    return 'use padding="same", a larger input or fewer strides before this'
