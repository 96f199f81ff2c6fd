"""Normalization layers."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import functional as F, initializers
from ..functional.normalization import batch_norm_shape, channel_index, feature_axes
from ..functional.options import Channels, channel_axis, positive, probability
from ..graph import Layer, Weight
from ..graph.layer import any_layout
from ..initializers.lookup import InitializerLike
from ..shapes.eager import is_eager_on_cpu
from ..shapes.torch_internals import BatchNormBase


class _Norm(Layer):
    """A normalization, followed if `affine` by a learned scale and shift."""

    def __init__(
        self,
        eps: Any,
        affine: bool,
        bias: bool,
        weight_init: InitializerLike,
        bias_init: InitializerLike,
        name: str | None,
    ) -> None:
        super().__init__(name=name)
        if eps is not None and not eps >= 0:
            raise ValueError(f"eps cannot be negative; got {eps}")
        self.eps = eps
        self.weight_init = initializers.get(weight_init) if affine else None
        self.bias_init = initializers.get(bias_init) if affine and bias else None

    def _declare_affine(self, shape: Sequence[Any]) -> None:
        self.weight = self.weight_init and Weight(shape, self.weight_init)
        self.bias = self.bias_init and Weight(shape, self.bias_init)


class _TorchBatchNorm(BatchNormBase):
    """Torch's batch norm base class, for `isinstance`, minus the constructor that needs sizes."""

    track_running_stats = True
    reset_parameters = None  # type: ignore[assignment]  # `rv.initialize` draws the weights

    def __init__(self) -> None:
        nn.Module.__init__(self)


class BatchNorm(_Norm, _TorchBatchNorm):
    """Normalizes each channel of `(batch, channels, ...)` over every other axis.

    Torch's `update_bn` and `convert_sync_batchnorm` work on it.

    Args:
        momentum: The share of each training batch in the running statistics, as in torch. With
            None, they are the plain average over all batches.
        channels: `"first"`, `"last"` or the number of the channel axis.

    Examples:
        >>> L.BatchNorm()(rv.Input("batch 8 h w")).shape
        (batch, 8, h, w)
    """

    running_mean: Any
    running_var: Any
    num_batches_tracked: Any

    def __init__(
        self,
        *,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        bias: bool = True,
        weight_init: InitializerLike = "ones",
        bias_init: InitializerLike = "zeros",
        channels: Channels | int = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(eps, affine, bias, weight_init, bias_init, name)
        self.momentum = None if momentum is None else probability("momentum", momentum)
        self.affine, self.channels = affine, channels

    def declare(self, x: Any) -> None:
        shape = [x.shape[channel_index(x, self.channels)]]
        self._declare_affine(shape)
        self.num_features = shape[0]
        self.running_mean = Weight(shape, "zeros", buffer=True)
        self.running_var = Weight(shape, "ones", buffer=True)
        self.num_batches_tracked = Weight((), "zeros", dtype=torch.int64, buffer=True)

    def output_shape(self, x: Any) -> tuple[Any, ...]:
        return batch_norm_shape(x, self.running_mean, None, channels=self.channels)

    def forward(self, x: Tensor) -> Tensor:
        momentum, count = self.momentum, self.num_batches_tracked
        running = statistics = self.running_mean, self.running_var
        # Reading the count would wait for a GPU. So take the batch's statistics, and average below.
        by_hand = momentum is None and self.training and not is_eager_on_cpu(count)
        if by_hand:
            momentum, statistics = 1.0, (running[0].clone(), running[1].clone())
        elif momentum is None:
            momentum = 1 / (int(count) + 1) if self.training else 0.0
        y = F.batch_norm(
            x,
            *statistics,
            self.weight,
            self.bias,
            training=self.training,
            momentum=momentum,
            eps=self.eps,
            channels=self.channels,
        )
        if self.training:
            count.add_(1)
        if by_hand:
            for average, latest in zip(running, statistics, strict=True):
                wide = torch.promote_types(average.dtype, torch.float32)
                average.copy_(average.to(wide).lerp(latest.to(wide), 1 / count.to(wide)))
        return y

    memory_layout = any_layout

    def named_children(self) -> Iterator[tuple[str, nn.Module]]:
        # A SyncBatchNorm normalizes axis 1. `convert_sync_batchnorm` copies no hook and calls no
        # method but this one, so only here can the new module be adapted to another axis.
        axis = channel_axis(self.channels)
        if axis != 1 and (caller := sys._getframe(1)).f_code.co_name == "convert_sync_batchnorm":
            for new in caller.f_locals.values():
                if isinstance(new, nn.SyncBatchNorm):
                    new.register_forward_pre_hook(partial(_move_input, axis))
                    new.register_forward_hook(partial(_move_output, axis))
        return super().named_children()


def _move_input(axis: int, _: nn.Module, args: tuple[Tensor]) -> Tensor:
    return args[0].movedim(axis, 1).contiguous()


def _move_output(axis: int, _: nn.Module, args: tuple[Tensor], y: Tensor) -> Tensor:
    return y.movedim(1, axis)


class LayerNorm(_Norm):
    """Normalizes each sample over `dim`, one axis or several.

    Examples:
        >>> L.LayerNorm()(rv.Input("batch seq 64")).shape
        (batch, seq, 64)
    """

    def __init__(
        self,
        *,
        dim: int | Sequence[int] = -1,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        weight_init: InitializerLike = "ones",
        bias_init: InitializerLike = "zeros",
        name: str | None = None,
    ) -> None:
        super().__init__(eps, affine, bias, weight_init, bias_init, name)
        self.dim = dim

    def declare(self, x: Any) -> None:
        self._declare_affine([x.shape[axis] for axis in feature_axes(x, self.dim)])

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(x, self.weight, self.bias, dim=self.dim, eps=self.eps)

    memory_layout = any_layout


class RMSNorm(_Norm):
    """Divides each sample by its root mean square over `dim`, one axis or several.

    Args:
        eps: By default, as in torch, the machine epsilon.

    Examples:
        >>> L.RMSNorm(eps=1e-5)(rv.Input("batch seq 64")).shape
        (batch, seq, 64)
    """

    def __init__(
        self,
        *,
        dim: int | Sequence[int] = -1,
        eps: float | None = None,
        affine: bool = True,
        weight_init: InitializerLike = "ones",
        name: str | None = None,
    ) -> None:
        super().__init__(eps, affine, False, weight_init, "zeros", name)
        self.dim = dim

    def declare(self, x: Any) -> None:
        self._declare_affine([x.shape[axis] for axis in feature_axes(x, self.dim)])

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x, self.weight, dim=self.dim, eps=self.eps)

    memory_layout = any_layout


class GroupNorm(_Norm):
    """Normalizes each sample of `(batch, channels, ...)` within each group of channels.

    Examples:
        >>> L.GroupNorm(4)(rv.Input("batch 8 h w")).shape
        (batch, 8, h, w)
    """

    def __init__(
        self,
        groups: int,
        *,
        eps: float = 1e-5,
        affine: bool = True,
        bias: bool = True,
        weight_init: InitializerLike = "ones",
        bias_init: InitializerLike = "zeros",
        channels: Channels | int = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(eps, affine, bias, weight_init, bias_init, name)
        self.groups, self.channels = positive("groups", groups), channels

    def declare(self, x: Any) -> None:
        self._declare_affine([x.shape[channel_index(x, self.channels)]])

    def forward(self, x: Tensor) -> Tensor:
        return F.group_norm(
            x, self.groups, self.weight, self.bias, eps=self.eps, channels=self.channels
        )


class InstanceNorm(_Norm):
    """Normalizes each channel of each sample. As in torch, it learns nothing unless `affine`.

    Examples:
        >>> L.InstanceNorm(affine=True)(rv.Input("batch 8 h w")).shape
        (batch, 8, h, w)
    """

    def __init__(
        self,
        *,
        eps: float = 1e-5,
        affine: bool = False,
        bias: bool = True,
        weight_init: InitializerLike = "ones",
        bias_init: InitializerLike = "zeros",
        channels: Channels | int = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(eps, affine, bias, weight_init, bias_init, name)
        self.channels = channels

    def declare(self, x: Any) -> None:
        self._declare_affine([x.shape[channel_index(x, self.channels)]])

    def forward(self, x: Tensor) -> Tensor:
        return F.instance_norm(x, self.weight, self.bias, eps=self.eps, channels=self.channels)
