"""Padding and resampling the spatial axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, Literal, TypeAlias, get_args

import torch
from torch import Tensor

from ..shapes.dims import Dim
from ..shapes.errors import ShapeError, format_shape, unknown_name
from ..shapes.requirements import at_least
from .operation import operation
from .options import Channels, from_first, positive, require_floating, to_first
from .windows import (
    PerAxis,
    explicit_pads,
    pad_spatial,
    require_nonempty,
    require_reflectable,
    resized_shape,
    spatial_axes,
    spread,
)

PadSizes: TypeAlias = int | Sequence[int | Sequence[int]]
PadMode: TypeAlias = Literal["constant", "reflect", "replicate", "circular"]
ResizeMode: TypeAlias = Literal[
    "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic", "area"
]
Scale: TypeAlias = float | Sequence[float]

_PAD_MODES, _RESIZE_MODES = get_args(PadMode), get_args(ResizeMode)
_LINEAR = ("linear", "bilinear", "trilinear")
_RANKS = {"bilinear": 2, "bicubic": 2, "trilinear": 3}


def check_pad_mode(mode: str, value: float) -> None:
    if mode not in _PAD_MODES:
        raise unknown_name("padding mode", mode, _PAD_MODES)
    if value != 0 and mode != "constant":
        raise ValueError(f'value is for mode="constant", not {mode!r}')


def pad_shape(
    x: Any,
    padding: PadSizes,
    *,
    mode: PadMode = "constant",
    value: float = 0.0,
    channels: Channels = "first",
) -> tuple[Any, ...]:
    check_pad_mode(mode, value)
    axes, sizes = spatial_axes(x, channels), []
    for axis, pair in zip(axes, explicit_pads(padding, len(axes)), strict=True):
        if mode != "constant":
            require_nonempty(x, [axis])
        if mode == "reflect":
            require_reflectable(x, axis, max(pair))
        elif mode == "circular" and not at_least(x.shape[axis], max(pair)):
            fact = f"padding {pair} would wrap twice around axis {axis} of {format_shape(x.shape)}"
            raise ShapeError(fact, blame=[(x, axis)])
        sizes.append(x.shape[axis] + sum(pair))
    return resized_shape(x, sizes, channels)


@operation(pad_shape)
def pad(
    x: Tensor,
    padding: PadSizes,
    *,
    mode: PadMode = "constant",
    value: float = 0.0,
    channels: Channels = "first",
) -> Tensor:
    """Pad the spatial axes of `(batch, channels, *spatial)`.

    Args:
        padding: A size, or a size or `(before, after)` for each axis. Unlike torch's, it goes in
            the order of the axes, as for `conv`.

    Examples:
        >>> F.pad(torch.tensor([[[1.0, 2, 3]]]), [(2, 0)], mode="reflect")
        tensor([[[3., 2., 1., 2., 3.]]])
    """
    pads = explicit_pads(padding, x.ndim - 2)
    return from_first(pad_spatial(to_first(x, channels), pads, value, mode), channels)


def check_resize(
    rank: int, size: Any, scale: Scale | None, mode: str, align_corners: bool, antialias: bool
) -> None:
    """Refuse options that cannot work on `rank` spatial axes."""
    if mode not in _RESIZE_MODES:
        raise unknown_name("resize mode", mode, _RESIZE_MODES)
    if (size is None) == (scale is None):
        raise ValueError("give either a size or a scale")
    if (align_corners or antialias) and mode not in (*_LINEAR, "bicubic"):
        raise ValueError(f"align_corners and antialias are for linear and bicubic, not {mode!r}")
    for value in spread("scale" if size is None else "size", scale if size is None else size, rank):
        if size is None and not 0 < value < math.inf:
            raise ValueError(f"a scale must be finite and more than 0, not {value}")
        if size is not None and not isinstance(value, (Dim, torch.SymInt)):
            positive("size", value)


def resize_shape(
    x: Any,
    size: PerAxis | None = None,
    *,
    scale: Scale | None = None,
    mode: ResizeMode = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    channels: Channels = "first",
) -> tuple[Any, ...]:
    axes = spatial_axes(x, channels)
    check_resize(len(axes), size, scale, mode, align_corners, antialias)
    require_floating(x)
    require_nonempty(x, axes)
    rank = 2 if antialias else _RANKS.get(mode, len(axes))
    if len(axes) != rank:
        raise ShapeError(
            f"{'antialias' if antialias else mode} needs {rank} spatial axes, "
            f"got {format_shape(x.shape)}",
            hint='plain mode="linear" takes any number',
        )
    sizes = _target([x.shape[axis] for axis in axes], size, scale)
    for axis, new in zip(axes, sizes, strict=True):
        if not at_least(new, 1):
            fact = f"nothing would be left of axis {axis} of {format_shape(x.shape)}"
            raise ShapeError(fact, blame=[(x, axis)])
    return resized_shape(x, sizes, channels)


@operation(resize_shape)
def resize(
    x: Tensor,
    size: PerAxis | None = None,
    *,
    scale: Scale | None = None,
    mode: ResizeMode = "nearest",
    align_corners: bool = False,
    antialias: bool = False,
    channels: Channels = "first",
) -> Tensor:
    """Resample the spatial axes of `(batch, channels, *spatial)` to `size`, or by `scale`.

    Args:
        size: It may hold named sizes, such as those of another symbol.
        scale: Only chooses the size, rounding down, as torch's `recompute_scale_factor` does.
        mode: One of torch's. `"linear"` works for any number of axes.

    Examples:
        >>> F.resize(torch.tensor([[[1.0, 2]]]), scale=2)
        tensor([[[1., 1., 2., 2.]]])
    """
    x = to_first(x, channels)
    y = torch.nn.functional.interpolate(
        x,
        _target(x.shape[2:], size, scale),
        mode=_LINEAR[x.ndim - 3] if mode == "linear" else mode,
        align_corners=align_corners or None,
        antialias=antialias,
    )
    return from_first(y, channels)


def _target(sizes: Sequence[Any], size: PerAxis | None, scale: Scale | None) -> list[Any]:
    if size is not None:
        return list(spread("size", size, len(sizes)))
    factors = spread("scale", scale, len(sizes))
    return [_scaled(old, factor) for old, factor in zip(sizes, factors, strict=True)]


def _scaled(size: Any, scale: float) -> Any:
    """Round down as if `scale` were the fraction it was meant to be: 1/3 of `h` is `h//3`."""
    if isinstance(scale, int):
        return size * scale
    if isinstance(size, Dim):
        up, down = Fraction(scale).limit_denominator().as_integer_ratio()
        return size * up // down
    return math.floor(size * scale * (1 + 1e-12))  # torch.compile cannot make a Fraction
