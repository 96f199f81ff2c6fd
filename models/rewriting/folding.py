"""The arithmetic that turns several layers into one. The layers given are left as they were."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ... import initializers, layers as L
from ...graph import Layer, Weight
from ...runtime.fused import DenseStack, Fused
from ...shapes import Spec
from .replay import variant


def without_activation(layer: Any) -> Layer:
    new = variant(layer, type(layer), without=["activation"])
    new.activation = None
    return new  # type: ignore[no-any-return]


@torch.no_grad()
def folded(layer: Any, norm: Any) -> Layer:
    """A copy of a dense or convolution layer with the eval-mode batch norm after it folded in."""
    weight, wide = layer.weight, torch.promote_types(layer.weight.dtype, torch.float32)
    scale = (norm.running_var.to(wide) + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    bias = (_bias(layer, len(scale)).to(wide) - norm.running_mean) * scale
    if norm.bias is not None:
        bias = bias + norm.bias
    if isinstance(layer, L.ConvTranspose):  # its weight is (in, out // groups, *kernel)
        groups = weight.reshape(layer.groups, len(weight) // layer.groups, weight.shape[1], -1)
        scaled = groups * scale.view(layer.groups, 1, -1, 1)
    else:
        scaled = weight.flatten(1) * scale[:, None]

    new = variant(layer, type(layer), without=["bias"])
    new.bias_init = layer.bias_init or initializers.zeros()
    _fill(new, weight=scaled.reshape(weight.shape).to(weight.dtype), bias=bias.to(weight.dtype))
    return new  # type: ignore[no-any-return]


@torch.no_grad()
def joined(*layers: Any) -> L.Dense:
    """One dense layer whose output is those of `layers`, side by side."""
    has_bias = any(layer.bias is not None for layer in layers)
    new = L.Dense(sum(layer.units for layer in layers), bias=has_bias)
    _declare(new, layers[0])
    _fill(new, weight=torch.cat([layer.weight for layer in layers]))
    if has_bias:
        _fill(new, bias=torch.cat([_bias(layer, layer.units) for layer in layers]))
    return new


@torch.no_grad()
def stacked(*members: Any) -> DenseStack:
    """One layer that runs dense layers, each bare or `Fused`, in turn."""
    layers: list[Any] = [m.layer if isinstance(m, Fused) else m for m in members]
    new = DenseStack([layer.units for layer in layers], [m.activation for m in members])
    _declare(new, layers[0])
    for index, layer in enumerate(layers):
        tensors = {"weight": layer.weight.T.contiguous(), "bias": _bias(layer, layer.units)}
        _fill(new, **{f"{name}_{index}": tensor for name, tensor in tensors.items()})
    return new


def _bias(layer: Any, size: int) -> Tensor:
    return layer.weight.new_zeros(size) if layer.bias is None else layer.bias.clone()  # type: ignore[no-any-return]


def _declare(new: Layer, dense: Any) -> None:
    """Size `new` for the input that `dense` takes."""
    new.declare(Spec(dense.weight.shape[1:], dense.weight.dtype))
    new._declared, new._site = True, dense._site


def _fill(layer: Layer, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        setattr(layer, name, nn.Parameter(tensor))
        layer._weights.setdefault(name, Weight(tensor.shape, "zeros"))
        layer._unallocated.discard(name)
