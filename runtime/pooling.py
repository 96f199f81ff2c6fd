"""The pass for max pooling.

Torch's kernel also finds each maximum's index, which only a backward pass needs. Without one, the
maxima of a few strided views are quicker, and the same to the bit.
"""

import torch
from torch import Tensor

from .. import layers as L
from ..functional.windows import per_axis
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
