"""The pass for dense layers.

On AMD processors MKL gives one thread to a large matrix times a few rows, as in a step of decoding,
and one thread cannot read the weights as fast as memory supplies them. MKL does parallelize a batch
of products, so the matrix is cut into such a batch.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import functional as F, layers as L
from ..shapes.eager import are_plain_float32, is_unwatched_on_cpu
from .elementwise import identity, unchecked
from .fused import IN_PLACE
from .passes import Binder, Kernel, binds

_LARGE = 2**18  # with fewer weights, the extra calls cost more than the threads save
_FEW = 4  # with more rows, MKL uses several threads by itself
_IN_PLACE: dict[Any, Any] = {getattr(torch, name): IN_PLACE[name] for name in ("relu", "tanh")}


@binds(L.Dense, L.TiedHead)
def _dense(layer: Any, _: Binder) -> Kernel:
    activation, shape = _activation_for(layer), layer.weight.shape
    in_place, units = _IN_PLACE.get(activation), shape[:1]
    has_bias = vars(layer).get("bias", True) is not None
    is_large = layer.weight.numel() >= _LARGE and _is_mkl_on_amd()
    linear = _threaded_linear if is_large else torch.nn.functional.linear

    def forward(x: Tensor) -> Any:  # as `with_fallback`, with one call fewer
        parameters: Any = layer._parameters
        try:
            weight, bias = parameters["weight"], parameters["bias"] if has_bias else None
            # Torch would take a vector for the weight, and broadcast the bias.
            if (
                weight.shape == shape
                and not weight.is_meta
                and (bias is None or bias.shape == units)
            ):
                y = linear(x, weight, bias)
                if activation is identity:
                    return y
                return activation(y) if in_place is None or y.requires_grad else in_place(y)
        except (KeyError, RuntimeError):
            pass
        return layer(x)

    return Kernel(forward)


def _activation_for(layer: Any) -> Callable[[Tensor], Tensor]:
    activation: Any = getattr(layer, "activation", None)
    is_softmax = getattr(activation, "func", None) is F.softmax
    if is_softmax and activation.keywords == {"dim": -1} and len(layer.weight) > 1:
        return lambda y: y.softmax(-1)  # which needs no check, given more than one unit
    return unchecked(activation)


def _threaded_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    units, features = weight.shape
    slices = math.gcd(units, torch.get_num_threads())
    if not (
        slices > 1
        and not torch.is_grad_enabled()
        and x.shape[-1:] == (features,)
        and 0 < x.numel() <= _FEW * features
        and is_unwatched_on_cpu(x)
        and are_plain_float32(x, weight, bias)
        and x.layout == weight.layout == torch.strided
        and weight.is_contiguous()
    ):
        return torch.nn.functional.linear(x, weight, bias)
    columns = x.reshape(-1, features).T.expand(slices, features, -1)
    y = torch.bmm(weight.view(slices, -1, features), columns)
    if y.shape[2] > 1:
        y = y.permute(2, 0, 1).contiguous()
    y = y.view(*x.shape[:-1], units)
    return y if bias is None else y.add_(bias)


@functools.cache
def _is_mkl_on_amd() -> bool:
    processor = torch.cpu.get_capabilities().get("cpu_name", "")
    return "AMD" in processor and torch.backends.mkl.is_available()
