"""Passes for normalization layers."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import layers as L
from ..functional.normalization import sums_over_batch
from ..shapes.eager import are_plain_float32, is_eager_on_cpu, is_unwatched
from .batch_norm import batch_norm, batch_norm_max_pool2d
from .layouts import into_channels_last, to_contiguous
from .passes import Binder, Kernel, Pooled, binds, with_fallback
from .pooling import torch_window

_SMALL = 2**17  # with no more values, changing the layout and back costs less than our batch norm


@binds(L.LayerNorm, L.RMSNorm)
def _last_axis_norm(layer: Any, _: Binder) -> Kernel | None:
    if layer.dim != -1 or layer.weight is None or layer.weight.ndim != 1:
        return None
    is_rms, shape, eps = type(layer) is L.RMSNorm, tuple(layer.weight.shape), layer.eps

    def normalize(x: Tensor) -> Tensor | None:
        weight, bias = layer.weight, layer.bias
        if weight is None or weight.is_meta or weight.dtype is not x.dtype:
            return None
        if is_rms:
            return torch.nn.functional.rms_norm(x, shape, weight, eps)
        return torch.layer_norm(x, shape, weight, bias, eps)

    return Kernel(with_fallback(layer, normalize))


@binds(L.BatchNorm)
def _batch_norm(layer: L.BatchNorm, _: Binder) -> Kernel | None:
    if layer.channels != "first" or layer.momentum is None:
        return None
    training, momentum, eps = layer.training, layer.momentum, layer.eps

    def normalize(x: Tensor, in_place: bool, pool: L.MaxPool | None) -> Any:
        weight, bias = layer.weight, layer.bias
        mean, variance = layer.running_mean, layer.running_var
        if mean is None or variance is None or mean.is_meta:
            return None
        if x.shape[1:2] != mean.shape or x.numel() <= training * len(mean):
            return None
        arguments, window = (mean, variance, weight, bias, training, momentum, eps), None
        in_place = in_place and is_unwatched(x)
        if x.is_contiguous() or not sums_over_batch(x, weight, bias, training):
            y = torch.nn.functional.batch_norm(x, *arguments)
        elif x.ndim != 4 or not x.is_contiguous(memory_format=torch.channels_last):
            return None
        elif not (is_eager_on_cpu(x) and are_plain_float32(x, mean, weight, bias)):
            return layer(x).contiguous(memory_format=torch.channels_last)
        elif x.numel() <= _SMALL:
            y = into_channels_last(torch.nn.functional.batch_norm(to_contiguous(x), *arguments))
        elif pool is not None and (window := torch_window(pool, x)):
            y = batch_norm_max_pool2d(x, *window, norm=arguments, in_place=in_place)
        else:
            y = batch_norm(x, *arguments, in_place=in_place)
        if training:
            layer.num_batches_tracked.add_(1)
        return y if window is None else Pooled(y)

    def kernel(pool: L.MaxPool | None = None) -> Kernel:
        run, in_place = (
            with_fallback(layer, partial(normalize, in_place=each, pool=pool))
            for each in (False, True)
        )
        return Kernel(run, in_place=in_place, is_fresh=True)

    return kernel()._replace(with_max_pool=kernel)
