"""Passes for activations, dropout and flattening."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from .. import functional as F, layers as L
from ..functional.activations import is_elementwise
from ..shapes.eager import is_unwatched
from .passes import Binder, Kernel, binds

RELUS = (F.relu, torch.relu, torch.Tensor.relu, torch.nn.functional.relu)
_FEW = 2048  # values


def identity(x: Tensor) -> Tensor:
    return x


def relu_in_place(x: Tensor) -> Tensor:
    """A mode may have kept `x`, as selective checkpointing does, and then it is left alone."""
    return torch.relu_(x) if is_unwatched(x) else torch.relu(x)


def _gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """For a few values, starting oneDNN's float32 kernel costs more than using float64."""
    if x.numel() <= _FEW and x.is_cpu and x.dtype is torch.float32 and approximate == "none":
        return gelu(x.double()).float()
    return gelu(x, approximate=approximate)


_KERNELS: dict[Any, Callable[[Tensor], Tensor]] = {
    F.relu: torch.relu,
    F.tanh: torch.tanh,
    F.sigmoid: torch.sigmoid,
    F.gelu: _gelu,
}


def unchecked(activation: Any) -> Callable[[Tensor], Tensor]:
    """A layer's `activation` without its checks, for an input that is known to be floating."""
    if activation is None:
        return identity
    if not is_elementwise(activation):
        return activation  # type: ignore[no-any-return]
    if isinstance(activation, partial):
        return partial(unchecked(activation.func), **activation.keywords)
    return _KERNELS.get(activation) or activation.__wrapped__


@binds(L.Activation)
def _activation(layer: L.Activation, _: Binder) -> Kernel | None:
    if not is_elementwise(layer.activation) and layer.activation not in RELUS:
        return None
    run = _on_floats(layer, unchecked(layer.activation))
    return elementwise_kernel(run, layer.activation)


def elementwise_kernel(run: Callable[..., Any], function: Any) -> Kernel:
    """The kernel for a `run` that computes `function`, which may be a ReLU."""
    return Kernel(run, identity, relu_in_place) if function in RELUS else Kernel(run)


@binds(L.Dropout)
def _dropout(layer: L.Dropout, _: Binder) -> Kernel | None:
    if not 0 <= layer.rate <= 1:
        return None
    drop = partial(torch.nn.functional.dropout, p=layer.rate)
    return Kernel(_on_floats(layer, drop if layer.training and layer.rate else identity))


def _on_floats(layer: Any, function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    def forward(x: Tensor) -> Any:
        return function(x) if x.dtype.is_floating_point else layer(x)

    return forward


@binds(L.Flatten)
def _flatten(layer: L.Flatten, _: Binder) -> Kernel:
    return Kernel(lambda x: x.flatten(1) if x.ndim > 1 else layer(x))
