"""Passes for activations and dropout."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import functional as F, layers as L
from ..functional.activations import is_elementwise
from .passes import Binder, Kernel, binds, with_fallback

RELUS = (F.relu, torch.relu, torch.Tensor.relu, torch.nn.functional.relu)


def identity(x: Tensor) -> Tensor:
    return x


def unchecked(activation: Any) -> Callable[[Tensor], Tensor]:
    """A layer's `activation`, for an input that is known to be floating."""
    if activation is None:
        return identity
    if not is_elementwise(activation):
        return activation  # type: ignore[no-any-return]
    if isinstance(activation, partial):
        return partial(unchecked(activation.func), **activation.keywords)
    return activation.__wrapped__  # type: ignore[no-any-return]


@binds(L.Activation)
def _activation(layer: L.Activation, _: Binder) -> Kernel:
    run = _on_floats(layer, unchecked(layer.activation))
    return Kernel(run, before_relu=identity if layer.activation in RELUS else None)


@binds(L.Dropout)
def _dropout(layer: L.Dropout, _: Binder) -> Kernel | None:
    if not 0 <= layer.rate <= 1:
        return None
    drop = partial(torch.nn.functional.dropout, p=layer.rate)
    return Kernel(_on_floats(layer, drop if layer.training and layer.rate else identity))


def _on_floats(layer: Any, function: Callable[[Tensor], Tensor]) -> Callable[..., Tensor]:
    return with_fallback(layer, lambda x: function(x) if x.dtype.is_floating_point else None)
