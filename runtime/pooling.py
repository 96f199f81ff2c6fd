"""The pass for max pooling.

Torch's kernel also finds each maximum's index, which only a backward pass needs. Without one, the
maxima of a few strided views are quicker, and the same to the bit.
"""

from typing import Any

import torch
from torch import Tensor

from .. import layers as L
from ..functional.windows import Window, per_axis
from ..shapes.eager import is_constant, is_unwatched_on_cpu
from .passes import Binder, Kernel, binds, with_fallback

_LARGE = 2**15  # with fewer values, the extra calls cost more than they save
_WIDEST = 3


@binds(L.MaxPool)
def _max_pool(layer: L.MaxPool, _: Binder) -> Kernel | None:
    if layer.channels != "first" or layer.dilation != 1 or layer.padding not in ("valid", 0):
        return None

    def pool(x: Tensor) -> Tensor | None:
        if x.ndim != 4 or x.numel() < _LARGE or x.stride(1) != 1 or not x.is_floating_point():
            return None
        kernel, stride = (per_axis("size", each, 2) for each in (layer.kernel_size, layer.stride))
        fits = all(1 < k <= min(size, _WIDEST) for k, size in zip(kernel, x.shape[2:], strict=True))
        if not (fits and is_unwatched_on_cpu(x) and is_constant(x)):
            return None
        for axis in (0, 1):
            first, second, *rest = x.unfold(2 + axis, kernel[axis], stride[axis]).unbind(-1)
            x = torch.maximum(first, second)
            for each in rest:
                torch.maximum(x, each, out=x)
        return x

    return Kernel(with_fallback(layer, pool))


def torch_window(layer: L.MaxPool, x: Tensor) -> tuple[Any, ...] | None:
    """The kernel size, stride and padding with which `torch.max_pool2d` is `layer` on `x`."""
    if layer.channels != "first" or x.ndim != 4:
        return None
    window = Window.of(2, layer.kernel_size, layer.stride, layer.padding, 1)
    pads = window.pads(x.shape[2:])
    for (before, after), kernel, size in zip(pads, window.kernel, x.shape[2:], strict=True):
        if not (before == after and 2 * before <= kernel <= size):
            return None
    return window.kernel, window.stride, [before for before, _ in pads]
