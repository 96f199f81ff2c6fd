"""The Ranvier layer for each of torch's that has an exact counterpart, with the same keys."""

from __future__ import annotations

from collections.abc import Callable, Container
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ... import layers as L
from ...graph import Layer
from ...graph.layer import is_patched
from ...shapes.spec import Spec


class Counterpart(NamedTuple):
    """A layer that does what a module does, for inputs of some `ranks` (with None, of any).

    Attributes:
        sized_by: An input shape that gives the layer the module's sizes.
    """

    layer: Layer
    ranks: Container[int] | None = None
    sized_by: tuple[int, ...] = ()

    def takes(self, x: Spec) -> bool:
        is_any_dtype = isinstance(self.layer, L.Embedding | L.Flatten)
        fits = self.ranks is None or x.ndim in self.ranks
        return fits and (is_any_dtype or x.dtype.is_floating_point)


def _convolution(m: Any) -> Counterpart | None:
    if m.padding_mode != "zeros":
        return None
    kind: Any = L.ConvTranspose if m.transposed else L.Conv
    options = {"stride": m.stride, "padding": m.padding, "dilation": m.dilation}
    options |= {"output_padding": m.output_padding} if m.transposed else {}
    options = _changed(options, stride=1, padding=0, dilation=1, output_padding=0)
    options |= _changed({"groups": m.groups, "bias": m.bias is not None}, groups=1, bias=True)
    layer = kind(m.out_channels, _brief(m.kernel_size), **options)
    return Counterpart(layer, [len(m.kernel_size) + 2], (1, m.in_channels, *m.kernel_size))


def _embedding(m: nn.Embedding) -> Counterpart | None:
    if m.max_norm is not None or m.scale_grad_by_freq or m.sparse:
        return None
    options = _changed({"padding_idx": m.padding_idx}, padding_idx=None)
    return Counterpart(L.Embedding(*m.weight.shape, **options))


def _linear(m: nn.Linear) -> Counterpart:
    units, features = m.weight.shape
    layer = L.Dense(units, **_changed({"bias": m.bias is not None}, bias=True))
    return Counterpart(layer, sized_by=(features,))


def _affine(m: Any, affine: bool = True) -> dict[str, Any]:
    """A norm's options. `affine` is the default of Ranvier's layer."""
    has_bias = m.weight is None or m.bias is not None
    options = {"eps": m.eps, "affine": m.weight is not None, "bias": has_bias}
    return _changed(options, eps=1e-5, affine=affine, bias=True)


def _batch_norm(m: Any, *ranks: int) -> Counterpart | None:
    layer = L.BatchNorm(**_affine(m), **_changed({"momentum": m.momentum}, momentum=0.1))
    return Counterpart(layer, ranks, (1, m.num_features)) if m.track_running_stats else None


def _last_axes(m: Any) -> dict[str, Any]:
    count = len(m.normalized_shape)
    return {} if count == 1 else {"dim": tuple(range(-count, 0))}


def _max_pool(m: Any, rank: int) -> Counterpart | None:
    options = _changed({"padding": m.padding, "dilation": m.dilation}, padding=0, dilation=1)
    layer = L.MaxPool(m.kernel_size, stride=m.stride, **options)
    return None if m.ceil_mode or m.return_indices else Counterpart(layer, [rank + 2])


def _avg_pool(m: Any, rank: int) -> Counterpart | None:
    options = _changed({"padding": m.padding}, padding=0)
    if m.ceil_mode or getattr(m, "divisor_override", None) or (options and m.count_include_pad):
        return None
    return Counterpart(L.AvgPool(m.kernel_size, stride=m.stride, **options), [rank + 2])


def _activation(name: Any, *options: str) -> Callable[[Any], Counterpart]:
    return lambda m: Counterpart(L.Activation(name, **{key: getattr(m, key) for key in options}))


_MAKERS: dict[type, Callable[[Any], Counterpart | None]] = {
    nn.Linear: _linear,
    nn.Embedding: _embedding,
    nn.BatchNorm1d: lambda m: _batch_norm(m, 2, 3),
    nn.BatchNorm2d: lambda m: _batch_norm(m, 4),
    nn.BatchNorm3d: lambda m: _batch_norm(m, 5),
    nn.LayerNorm: lambda m: Counterpart(
        L.LayerNorm(**_last_axes(m), **_affine(m)), sized_by=m.normalized_shape
    ),
    nn.RMSNorm: lambda m: Counterpart(
        L.RMSNorm(**_last_axes(m), eps=m.eps, affine=m.weight is not None),
        sized_by=m.normalized_shape,
    ),
    nn.GroupNorm: lambda m: Counterpart(
        L.GroupNorm(m.num_groups, **_affine(m)), sized_by=(1, m.num_channels)
    ),
    nn.PReLU: lambda m: Counterpart(
        L.PReLU(channels=None if m.num_parameters == 1 else "first"), sized_by=(1, m.num_parameters)
    ),
    nn.Flatten: lambda m: (
        Counterpart(L.Flatten(), range(2, 64)) if (m.start_dim, m.end_dim) == (1, -1) else None
    ),
    nn.Dropout: lambda m: Counterpart(L.Dropout(m.p)),
    nn.AlphaDropout: lambda m: Counterpart(L.AlphaDropout(m.p)),
    nn.Identity: _activation("linear"),
    nn.CELU: _activation("celu", "alpha"),
    nn.ELU: _activation("elu", "alpha"),
    nn.GELU: lambda m: _activation("gelu" if m.approximate == "none" else "gelu_tanh")(m),
    nn.Hardsigmoid: _activation("hard_sigmoid"),
    nn.Hardswish: _activation("hard_silu"),
    nn.LeakyReLU: _activation("leaky_relu", "negative_slope"),
    nn.Mish: _activation("mish"),
    nn.ReLU: _activation("relu"),
    nn.ReLU6: _activation("relu6"),
    nn.SELU: _activation("selu"),
    nn.Sigmoid: _activation("sigmoid"),
    nn.SiLU: _activation("silu"),
    nn.Tanh: _activation("tanh"),
}
_RANKED: dict[str, Callable[..., Counterpart | None]] = {
    "Conv": lambda m, rank: _convolution(m),
    "ConvTranspose": lambda m, rank: _convolution(m),
    "MaxPool": _max_pool,
    "AvgPool": _avg_pool,
    "AdaptiveAvgPool": lambda m, rank: Counterpart(L.AdaptiveAvgPool(m.output_size), [rank + 2]),
    "Dropout": lambda m, rank: Counterpart(L.SpatialDropout(m.p), [rank + 2]),
    "InstanceNorm": lambda m, rank: Counterpart(
        L.InstanceNorm(**_affine(m, affine=False)), [rank + 2], (1, m.num_features)
    ),
}
_MAKERS |= {
    getattr(nn, f"{name}{rank}d"): partial(make, rank=rank)
    for name, make in _RANKED.items()
    for rank in (1, 2, 3)
}
# A subclass that overrides only these computes what its base does.
_HARMLESS = ("__init__", "reset_parameters", "extra_repr", "__repr__", "__doc__", "__module__")


def counterpart(module: nn.Module, copy: Callable[[Tensor], Tensor]) -> Counterpart | None:
    """The layer for a stock module, holding a `copy` of each weight, or None if there is none."""
    kinds = type(module).__mro__
    stock = next((kind for kind in kinds if kind in _MAKERS), None)
    if stock is None or is_patched(module) or module._modules:
        return None
    overridden = (name for kind in kinds[: kinds.index(stock)] for name in vars(kind))
    if any(callable(getattr(stock, name, None)) and name not in _HARMLESS for name in overridden):
        return None
    try:
        found = _MAKERS[stock](module)
    except (TypeError, ValueError):  # an option that only torch's layer takes
        return None
    if found is None:
        return None
    layer, weights = found.layer, module.state_dict(keep_vars=True)
    if not layer._declared:
        layer.declare(Spec(found.sized_by, torch.get_default_dtype()))
    if _layout(layer.state_dict(keep_vars=True)) != _layout(weights) or len(weights) != len(
        [*module.parameters(), *module.buffers()]
    ):
        return None
    for name, tensor in weights.items():
        setattr(layer, name, copy(tensor))
    layer._declared, layer._unallocated = True, set()
    return found


def _layout(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: (x.shape, isinstance(x, nn.Parameter)) for name, x in weights.items()}


def _changed(options: dict[str, Any], **defaults: Any) -> dict[str, Any]:
    """The options that differ from their defaults, so that a layer's `repr` stays short."""
    return {key: _brief(value) for key, value in options.items() if _brief(value) != defaults[key]}


def _brief(value: Any) -> Any:
    return value[0] if isinstance(value, tuple | list) and len(set(value)) == 1 else value
