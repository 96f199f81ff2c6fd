"""The pass for layers that are made of other layers."""

from itertools import pairwise
from typing import Any

from .. import layers as L
from ..graph.layer import Layer, name_in
from .passes import Binder, Kernel, binds


@binds(L.Chain, L.Residual, L.Parallel, L.SeparableConv)
@binds(L.MultiHeadAttention, L.FeedForward, L.TransformerBlock, L.Rotary)
def _composite(layer: Layer, bind: Binder) -> Kernel:
    """Run the layer's own `forward`, checks included, on a copy whose children are kernels."""
    bound = {name: bind(child) for name, child in layer._modules.items() if child is not None}
    kernels = {name: kernel.run for name, kernel in bound.items()}
    if isinstance(layer, L.Chain | L.Residual):  # where only the next layer reads a result
        for first, second in pairwise(layer._order):
            if layer._order.count(second) == 1:
                kernels[second] = bound[second].after(bound[first])
    copy = object.__new__(type(layer))
    vars(copy).update(vars(layer), **kernels, _modules=layer._modules | kernels)

    def forward(*args: Any, **kwargs: Any) -> Any:
        try:
            if len(args) != 1 or kwargs:
                return copy.forward(*args, **kwargs)
            held = list(args)
            del args  # so that the layer can free its input before it returns
            return copy.forward(held.pop())
        except Exception as error:
            name_in(error, layer)
            raise

    return Kernel(forward)
