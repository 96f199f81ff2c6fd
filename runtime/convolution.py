"""Passes for convolutions."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import layers as L
from ..functional.convolution import KERNELS, crashes_onednn
from ..functional.windows import Window, per_axis
from ..graph.layer import layout_of
from ..shapes.eager import needs_gradient
from . import weight_gradient
from .elementwise import RELUS, identity, relu_in_place, unchecked
from .layouts import to_contiguous
from .passes import Binder, Kernel, binds, with_fallback

# With this many weights to an input value, rearranging the input is cheaper than the weights.
_HEAVY = 2
_NARROW = 16  # channels


@binds(L.Conv, L.DepthwiseConv, L.ConvTranspose)
def _convolution(layer: Any, _: Binder) -> Kernel:
    options, drifts = _torch_options(layer), _gradients_drift(layer)
    size = layer.weight.shape[2:]
    kernel = KERNELS[len(size) - 1]

    def convolve(x: Tensor, weight: Tensor, kernel: Callable[..., Tensor] = kernel) -> Any:
        if options is None or weight.shape[2:] != size or not x.numel():
            return layer._convolve(x, weight)
        return kernel(x, weight, layer.bias, *options)

    def convolve_then(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor | None:
        weight = layer.weight
        if weight.is_meta or x.ndim != weight.ndim:  # torch would take it for one sample
            return None
        if x.stride(1) != 1 or not needs_gradient(weight):
            return activation(convolve(x, weight))
        # `torch.autograd.grad` would return the weight's gradient channels-last, which fused
        # optimizers silently misread.
        weight = weight.view_as(weight)
        weight.register_hook(lambda dw: None if dw is None else dw.contiguous())
        if options and weight_gradient.gains(x, weight, layer.bias, options):
            return activation(convolve(x, weight, weight_gradient.conv2d))
        if x.ndim == 4 and x.is_cpu and (drifts or weight.numel() > _HEAVY * x.numel()):
            y = convolve(to_contiguous(x), weight)
            return activation(y.contiguous(memory_format=torch.channels_last))
        return activation(convolve(x, weight))

    is_relu, is_plain = layer.activation in RELUS, options is not None
    activation = relu_in_place if is_relu and is_plain else unchecked(layer.activation)
    run, linear = (with_fallback(layer, partial(convolve_then, f)) for f in (activation, identity))
    return Kernel(run, linear if is_relu else None, is_fresh=is_plain and layer.activation is None)


@binds(L.Conv, L.ConvTranspose, subclasses=True)
def _other_convolution(layer: Any, _: Binder) -> Kernel | None:
    """A convolution with a low-rank update, int8 weights or a parametrization."""
    if layout_of(layer) != "channels_last" or not _gradients_drift(layer):
        return None
    return Kernel(lambda x: layer(to_contiguous(x) if needs_gradient(*layer.parameters()) else x))


def _gradients_drift(layer: Any) -> bool:
    """Whether the CPU would sum the weight's or the bias's gradient less exactly channels-last.

    For these convolutions the contiguous kernel sums each image apart, and the channels-last one
    takes the whole batch in one float32 sum. For the others, both sum in the same order.
    """
    # Reading a parametrized weight could change its state, as spectral norm does.
    rows, columns, *kernel = (layer._weights.get("weight") or layer.weight).shape
    is_depthwise = columns == 1 and rows == layer.groups and isinstance(layer, L.Conv)
    is_ragged = columns % _NARROW or rows // layer.groups % _NARROW
    if layer.groups > 1 and is_ragged and not is_depthwise:
        return True
    if max(kernel) == 1:
        return bool(min(rows, columns) < _NARROW)
    return layer.bias is not None and max(per_axis("dilation", layer.dilation, len(kernel))) > 1


def _torch_options(layer: Any) -> tuple[Any, ...] | None:
    """Torch's stride, padding, dilation and groups, if `F.conv` would only pass them on."""
    if type(layer) is L.ConvTranspose or layer.channels != "first":
        return None
    size = layer.weight.shape[2:]
    window = Window.of(len(size), tuple(size), layer.stride, layer.padding, layer.dilation)
    if crashes_onednn(layer.weight, window) or (layer.padding == "same" and max(window.stride) > 1):
        return None
    pads = window.pads(size)  # which no longer depend on the sizes given
    if any(not a == b < extent for (a, b), extent in zip(pads, window.extents, strict=True)):
        return None
    return window.stride, [before for before, _ in pads], window.dilation, layer.groups
