"""Layers that pad or resample one, two or three spatial axes."""

from __future__ import annotations

from torch import Tensor

from .. import functional as F
from ..functional.operation import holds_symbolic
from ..functional.options import Channels
from ..functional.resizing import PadMode, PadSizes, ResizeMode, Scale, check_pad_mode, check_resize
from ..functional.windows import PerAxis, explicit_pads, rank_of
from ..graph import Layer
from ..graph.layer import any_layout


class Pad(Layer):
    """Pads the spatial axes of `(batch, channels, *spatial)`.

    Args:
        padding: A size, or a size or `(before, after)` for each axis, in their order.
        value: What `mode="constant"` fills with.

    Examples:
        >>> L.Pad([(1, 0), 2], mode="reflect")(rv.Input("batch 3 h 28")).shape
        (batch, 3, h+1, 32)
    """

    def __init__(
        self,
        padding: PadSizes,
        *,
        mode: PadMode = "constant",
        value: float = 0.0,
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        explicit_pads(padding, rank_of(padding))
        check_pad_mode(mode, value)
        self.padding, self.mode, self.value, self.channels = padding, mode, value, channels

    def forward(self, x: Tensor) -> Tensor:
        return F.pad(x, self.padding, mode=self.mode, value=self.value, channels=self.channels)

    memory_layout = any_layout


class Resize(Layer):
    """Resamples the spatial axes of `(batch, channels, *spatial)` to `size`, or by `scale`.

    Args:
        scale: The new sizes are rounded down.
        mode: One of torch's. `"linear"` works for any number of axes.

    Examples:
        >>> L.Resize(scale=(2, 0.5), mode="linear")(rv.Input("batch 3 h w")).shape
        (batch, 3, 2*h, w//2)
    """

    def __init__(
        self,
        size: PerAxis | None = None,
        *,
        scale: Scale | None = None,
        mode: ResizeMode = "nearest",
        align_corners: bool = False,
        antialias: bool = False,
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if holds_symbolic([size]):
            raise TypeError(f"Resize takes integers; for named sizes, call F.resize(x, {size})")
        check_resize(rank_of(size, scale), size, scale, mode, align_corners, antialias)
        self.size, self.scale, self.mode, self.channels = size, scale, mode, channels
        self.align_corners, self.antialias = align_corners, antialias

    def forward(self, x: Tensor) -> Tensor:
        return F.resize(
            x,
            self.size,
            scale=self.scale,
            mode=self.mode,
            align_corners=self.align_corners,
            antialias=self.antialias,
            channels=self.channels,
        )

    memory_layout = any_layout
