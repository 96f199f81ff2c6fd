"""Passes for normalization layers."""

from typing import Any

import torch
from torch import Tensor

from .. import layers as L
from ..functional.normalization import sums_over_batch
from ..shapes.eager import are_plain_float32, is_eager_on_cpu
from .batch_norm import batch_norm
from .passes import Binder, Kernel, binds, with_fallback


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

    def normalize(x: Tensor) -> Tensor | None:
        weight, bias = layer.weight, layer.bias
        mean, variance = layer.running_mean, layer.running_var
        if mean is None or variance is None or mean.is_meta:
            return None
        if x.shape[1:2] != mean.shape or x.numel() <= training * len(mean):
            return None
        kernel: Any = torch.nn.functional.batch_norm
        if not x.is_contiguous() and sums_over_batch(x, weight, bias, training):
            is_channels_last = x.ndim == 4 and x.is_contiguous(memory_format=torch.channels_last)
            if not is_channels_last:
                return None
            if not (is_eager_on_cpu(x) and are_plain_float32(x, mean, weight, bias)):
                return layer(x).contiguous(memory_format=torch.channels_last)
            kernel = batch_norm
        y: Tensor = kernel(x, mean, variance, weight, bias, training, momentum, eps)
        if training:
            layer.num_batches_tracked.add_(1)
        return y

    return Kernel(with_fallback(layer, normalize))
