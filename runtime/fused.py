"""The layers that `optimize` makes. Each changes in place only tensors that it made itself."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nn_functional

from .. import functional as F, layers as L
from ..functional.linear import dense_shape
from ..functional.merging import residual_shape
from ..functional.options import positive
from ..graph import Layer, Weight
from ..graph.layer import Layout, layout_of
from ..shapes import Spec
from ..shapes.errors import unknown_name
from .passes import Binder, Kernel, binds, with_fallback

IN_PLACE: dict[str, Callable[[Tensor], Tensor]] = {
    "celu": torch.celu_,
    "elu": partial(nn_functional.elu, inplace=True),
    "gelu": nn_functional.gelu,  # it has no public in-place form
    "hard_sigmoid": partial(nn_functional.hardsigmoid, inplace=True),
    "hard_silu": partial(nn_functional.hardswish, inplace=True),
    "hard_tanh": partial(nn_functional.hardtanh, inplace=True),
    "leaky_relu": partial(nn_functional.leaky_relu, inplace=True),
    "mish": partial(nn_functional.mish, inplace=True),
    "relu": torch.relu_,
    "relu6": partial(nn_functional.relu6, inplace=True),
    "selu": torch.selu_,
    "sigmoid": torch.sigmoid_,
    "silu": partial(nn_functional.silu, inplace=True),
    "tanh": torch.tanh_,
}

# Their output is new memory, which their backward pass does not read.
_FRESH = (L.Dense, L.Conv, L.ConvTranspose, L.DepthwiseConv, L.BatchNorm, L.GroupNorm, L.MaxPool)


def is_fusable(layer: Any) -> bool:
    """Whether a layer's output may be overwritten."""
    is_ours = type(layer).__module__.startswith("ranvier.")
    return is_ours and isinstance(layer, _FRESH) and getattr(layer, "activation", None) is None


def _finished_shape(y: Any, residual: Any, activation: str | None) -> Spec:
    return Spec(y.shape, y.dtype) if residual is None else residual_shape(residual, y)


@F.operation(_finished_shape)
def finish(y: Tensor, residual: Tensor | None, activation: str | None) -> Tensor:
    if residual is not None:
        y = y.add_(residual) if y.dtype == residual.dtype else y + residual
    return y if activation is None else IN_PLACE[activation](y)


_finish: Callable[..., Tensor] = vars(finish)["__wrapped__"]


class Fused(Layer):
    """Runs `layer`, then adds any residual and applies `activation` in the memory of its output."""

    def __init__(
        self, layer: Layer, *, activation: str | None = None, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.layer, self.activation = layer, _checked(activation)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = self.layer(x)
        # A rewrite may have put in a layer that returns its input, or something that it keeps.
        return finish(y if is_fusable(self.layer) else y.clone(), residual, self.activation)

    def memory_layout(self) -> Layout:
        return layout_of(self.layer)


@binds(Fused)
def _fused(layer: Fused, bind: Binder) -> Kernel | None:
    if not is_fusable(layer.layer):
        return None
    inner, activation = bind(layer.layer).run, layer.activation

    def forward(x: Tensor, residual: Tensor | None = None) -> Tensor:
        y = inner(x)
        is_usual = residual is None or residual.shape == y.shape
        return (_finish if is_usual else finish)(y, residual, activation)

    return Kernel(forward)


class DenseStack(Layer):
    """Small dense layers in a row, on `(batch, features)`. Weights are held as `(in, out)`."""

    def __init__(
        self, units: Sequence[int], activations: Sequence[str | None], *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.units = [positive("units", count) for count in units]
        self.activations = [_checked(activation) for activation in activations]
        if not self.units or len(self.units) != len(self.activations):
            raise ValueError(f"expected an activation for each of {units}; got {activations}")
        self._stages = tuple((f"weight_{i}", f"bias_{i}", a) for i, a in enumerate(activations))

    def declare(self, x: Any) -> None:
        features = x.shape[-1]
        for (weight, bias, _), units in zip(self._stages, self.units, strict=True):
            setattr(self, weight, Weight((features, units), fans=(features, units)))
            setattr(self, bias, Weight((units,), "zeros"))
            features = units

    def output_shape(self, x: Any) -> tuple[Any, ...]:
        first: Any = self.weight_0
        batch, _ = dense_shape(x, Spec(first.shape[::-1], first.dtype))
        return batch, self.units[-1]

    def forward(self, x: Tensor) -> Tensor:
        parameters: Any = self._parameters  # attribute look-ups would cost as much as the products
        for weight, bias, activation in self._stages:
            matrix = parameters[weight] if weight in parameters else getattr(self, weight)
            x = torch.addmm(parameters[bias], x, matrix)
            if activation is not None:
                x = IN_PLACE[activation](x)
        return x


@binds(DenseStack)
def _dense_stack(layer: DenseStack, _: Binder) -> Kernel:
    def bare(x: Tensor) -> Tensor | None:
        return None if layer.weight_0.is_meta else layer.forward(x)

    return Kernel(with_fallback(layer, bare))


def _checked(activation: str | None) -> str | None:
    if activation is not None and activation not in IN_PLACE:
        raise unknown_name("activation", activation, IN_PLACE)
    return activation
