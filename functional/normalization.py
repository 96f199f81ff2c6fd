"""Batch, layer, RMS, group and instance normalization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..shapes.broadcasting import axis_index
from ..shapes.dims import product
from ..shapes.eager import needs_gradient
from ..shapes.errors import ShapeError, format_shape
from ..shapes.requirements import agree, at_least
from .operation import operation
from .options import Channels, channel_axis, from_first, require_floating, require_groups, to_first


def batch_norm_shape(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    *,
    channels: Channels | int = "first",
    **_: Any,
) -> tuple[Any, ...]:
    axis = channel_index(x, channels)
    require_features(x, [axis], (running_mean, running_var, weight, bias))
    return tuple(x.shape)


@operation(batch_norm_shape)
def batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    training: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    channels: Channels | int = "first",
) -> Tensor:
    """Normalize each channel of `(batch, channels, ...)` over every other axis.

    In training it uses the batch's statistics, and moves the running ones towards them in place.
    Unlike torch's, it has no default for `training`.

    Examples:
        >>> F.batch_norm(torch.tensor([[1.0], [3.0]]), None, None, training=True)
        tensor([[-1.0000],
                [ 1.0000]])
    """
    if training and x.numel() == x.shape[channel_axis(channels)]:
        raise ShapeError(
            f"{format_shape(x.shape)} has one value a channel, too few for batch statistics",
            hint="call .eval() to predict; in training, drop a last batch of one",
        )
    moved = to_first(x, channels)
    if sums_over_batch(x, weight, bias, training):
        moved = moved.contiguous()
    y = torch.nn.functional.batch_norm(
        moved, running_mean, running_var, weight, bias, training, momentum, eps
    )
    return from_first(y, channels)


def sums_over_batch(x: Tensor, weight: Tensor | None, bias: Tensor | None, training: bool) -> bool:
    """True if batch norm sums over the batch on the CPU, in the forward or the backward pass.

    Only torch's contiguous kernel is accurate there: the channels-last one sums in float32.
    """
    return x.is_cpu and (training or needs_gradient(weight, bias))


def layer_norm_shape(
    x: Any, weight: Any = None, bias: Any = None, *, dim: int | Sequence[int] = -1, **_: Any
) -> tuple[Any, ...]:
    require_features(x, feature_axes(x, dim), (weight, bias))
    return tuple(x.shape)


@operation(layer_norm_shape)
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    dim: int | Sequence[int] = -1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalize each sample over `dim`. The weight and bias have the sizes of those axes.

    Examples:
        >>> F.layer_norm(torch.tensor([[1.0, 3.0]]))
        tensor([[-1.0000,  1.0000]])
    """
    return _over(dim, torch.nn.functional.layer_norm, x, weight, bias, eps)


@operation(layer_norm_shape)
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    *,
    dim: int | Sequence[int] = -1,
    eps: float | None = None,
) -> Tensor:
    """Divide each sample by its root mean square over `dim`. By default `eps` is torch's.

    Examples:
        >>> F.rms_norm(torch.tensor([[-2.0, 2.0]]))
        tensor([[-1.,  1.]])
    """
    if weight is not None and weight.dtype != x.dtype:  # under autocast, where torch would warn
        weight = weight.to(x.dtype)
    return _over(dim, torch.nn.functional.rms_norm, x, weight, eps)


def group_norm_shape(
    x: Any,
    groups: int,
    weight: Any = None,
    bias: Any = None,
    *,
    channels: Channels | int = "first",
    **_: Any,
) -> tuple[Any, ...]:
    axis = channel_index(x, channels)
    require_features(x, [axis], (weight, bias))
    require_groups(x, axis, groups)
    if not at_least(product(x.shape[1:]), 2 * groups):
        raise ShapeError(
            f"each sample of {format_shape(x.shape)} has under two values in each of {groups} "
            "groups, too few to normalize",
            hint="use LayerNorm, or fewer groups",
        )
    return tuple(x.shape)


@operation(group_norm_shape)
def group_norm(
    x: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    channels: Channels | int = "first",
) -> Tensor:
    """Normalize each sample of `(batch, channels, ...)` within each group of channels.

    Examples:
        >>> F.group_norm(torch.tensor([[1.0, 3.0, 10.0, 30.0]]), 2)
        tensor([[-1.0000,  1.0000, -1.0000,  1.0000]])
    """
    # Torch's channels-last kernel finds the variance in one pass, and a large mean ruins that.
    y = torch.group_norm(to_first(x, channels).contiguous(), groups, weight, bias, eps)
    return from_first(y, channels)


def instance_norm_shape(
    x: Any, weight: Any = None, bias: Any = None, *, channels: Channels | int = "first", **_: Any
) -> tuple[Any, ...]:
    axis = channel_index(x, channels)
    require_features(x, [axis], (weight, bias))
    if not at_least(product(x.shape[1:axis]) * product(x.shape[axis + 1 :]), 2):
        raise ShapeError(
            f"each sample of {format_shape(x.shape)} has under two values a channel, too few to "
            "normalize",
            hint="use LayerNorm",
        )
    return tuple(x.shape)


@operation(instance_norm_shape)
def instance_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    channels: Channels | int = "first",
) -> Tensor:
    """Normalize each channel of each sample of `(batch, channels, ...)` over the other axes.

    Examples:
        >>> F.instance_norm(torch.tensor([[[1.0, 3.0]]]))
        tensor([[[-1.0000,  1.0000]]])
    """
    return group_norm(x, x.shape[channel_axis(channels)], weight, bias, eps=eps, channels=channels)


def _over(dim: int | Sequence[int], kernel: Callable[..., Tensor], x: Tensor, *args: Any) -> Tensor:
    """Apply along `dim` one of torch's kernels, which normalize the last axes only."""
    if dim == -1:
        return kernel(x, x.shape[-1:], *args)
    axes = feature_axes(x, dim)
    last = list(range(-len(axes), 0))
    moved = x.movedim(axes, last)
    return kernel(moved, moved.shape[-len(axes) :], *args).movedim(last, axes)


def channel_index(x: Any, channels: Channels | int) -> int:
    """The channel axis of `x`, which cannot be its batch axis."""
    if x.ndim < 2 or axis_index(channel_axis(channels), x.shape) == 0:
        raise ShapeError(f"expected a batch axis and a channel axis, got {format_shape(x.shape)}")
    return axis_index(channel_axis(channels), x.shape)


def feature_axes(x: Any, dim: int | Sequence[int]) -> list[int]:
    axes = [axis_index(axis, x.shape) for axis in ([dim] if isinstance(dim, int) else dim)]
    if not axes or len(set(axes)) < len(axes):
        raise ShapeError(f"dim must name one or more different axes, not {dim}")
    return axes


def require_features(x: Any, axes: list[int], tensors: Sequence[Any]) -> None:
    """Check that each of `tensors` that is given has the sizes of those axes of `x`."""
    require_floating(x)
    sizes = tuple([x.shape[axis] for axis in axes])
    for tensor in tensors:
        if tensor is None or tensor.shape == sizes:
            continue
        if tensor.ndim != len(axes) or not all(map(agree, tensor.shape, sizes)):
            where = f"axis {axes[0]}" if len(axes) == 1 else f"axes {format_shape(axes)}"
            size = tensor.shape[0] if tensor.ndim == 1 else format_shape(tensor.shape)
            raise ShapeError(
                f"expected {size} on {where}, got {format_shape(x.shape)}", blame=[(x, axes[0])]
            )
