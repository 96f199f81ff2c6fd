"""The layers that `lora` and `quantize` put in place of a model's own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ... import functional as F, layers as L
from ...functional.options import positive
from ...functional.windows import PerAxis
from ...graph import Layer, Weight
from ...runtime.fused import DenseStack
from .replay import variant


class LowRank(Layer):
    """Adds `alpha / rank * lora_b @ lora_a` to a layer's `weight`. It starts at zero.

    Its state dict records `alpha` as `lora_alpha`, only so that loading it under another is an
    error. That is no buffer, which a cast would round and which older state dicts would lack.
    """

    weight: Any
    lora_alpha: Tensor

    def set_rank(self, rank: int, alpha: float) -> None:
        self.rank, self.alpha = positive("rank", rank), alpha

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "alpha":
            self.lora_alpha = torch.tensor(value, dtype=torch.float32, device="cpu")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, *args: Any) -> None:
        super()._save_to_state_dict(destination, prefix, *args)
        destination[f"{prefix}lora_alpha"] = self.lora_alpha

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        key, errors = f"{prefix}lora_alpha", args[-1]
        if problem := self.wrong_alpha(key, state.pop(key, None)):
            errors.append(problem)
        else:
            super()._load_from_state_dict(state, prefix, *args)

    def wrong_alpha(self, key: str, stored: Any) -> str | None:
        """What is wrong with a state dict's `lora_alpha`, which may have been cast to bfloat16."""
        if stored is None or getattr(stored, "is_meta", False):
            return None
        if math.isclose(float(stored), self.alpha, rel_tol=2**-8):
            return None
        return (
            f"wrong alpha: {key} is {float(stored):g}, but the model's is {self.alpha:g}; "
            f"make the model with rv.lora(..., alpha={float(stored):g})"
        )

    def declare(self, x: Any) -> None:
        super().declare(x)
        self.declare_update(self.weight.shape)

    def declare_update(self, shape: torch.Size) -> None:
        self.lora_a: Any = Weight((self.rank, shape[1:].numel()), "lecun_uniform")
        self.lora_b: Any = Weight((shape[0], self.rank), "zeros")

    def merged(self, weight: Tensor) -> Tensor:
        update: Tensor = (self.lora_b @ self.lora_a).reshape(weight.shape)
        return weight + self.alpha / self.rank * update


class LoRADense(LowRank, L.Dense):
    """A `Dense` with a low-rank update."""

    def __init__(self, units: int, *, rank: int, alpha: float, **options: Any) -> None:
        L.Dense.__init__(self, units, **options)
        self.set_rank(rank, alpha)

    def forward(self, x: Tensor) -> Tensor:
        # Two thin products, so that no gradient as large as the weight is ever computed.
        y = F.dense(x, self.weight, self.bias)
        y = y + F.dense(F.dense(x, self.lora_a) * (self.alpha / self.rank), self.lora_b)
        return y if self.activation is None else self.activation(y)


class LoRAConv(LowRank, L.Conv):
    """A `Conv` with a low-rank update."""

    def __init__(
        self, filters: int, kernel_size: PerAxis, *, rank: int, alpha: float, **options: Any
    ) -> None:
        L.Conv.__init__(self, filters, kernel_size, **options)
        self.set_rank(rank, alpha)

    def _convolve(self, x: Tensor, weight: Tensor) -> Tensor:
        return super()._convolve(x, self.merged(weight))


class Int8(Layer):
    """Keeps each `weight` as `weight_int8`, with one `weight_scale` for each row.

    Reading `weight` gives their product, so a layer's own `forward` works unchanged.
    """

    def declare(self, *args: Any, **kwargs: Any) -> None:
        if (declare := super().declare) is not None:
            declare(*args, **kwargs)
        self.shrink({})

    def shrink(self, done: dict[Tensor, tuple[nn.Parameter, nn.Parameter]]) -> None:
        """Convert the weights. Those in `done` were converted for a layer that shares them."""
        for name, weight in list(self._parameters.items()):
            if weight is not None and name.startswith("weight") and weight.ndim > 1:
                if weight not in done:
                    done[weight] = rounded(weight.detach())
                del self._parameters[name]
                self._weights.pop(name, None)
                self._unallocated.discard(name)
                self._parameters[f"{name}_int8"], self._parameters[f"{name}_scale"] = done[weight]

    def __getattr__(self, name: str) -> Any:
        parameters: Any = self._parameters
        if f"{name}_int8" not in parameters:
            return super().__getattr__(name)
        integers, scale = parameters[f"{name}_int8"], parameters[f"{name}_scale"]
        return integers.to(scale.dtype) * scale


class QuantizedEmbedding(Int8, L.Embedding):
    """An `Embedding` that scales only the rows that it looks up."""

    def forward(self, indices: Tensor) -> Tensor:
        scales = F.embedding(indices, self.weight_scale)
        return F.embedding(indices, self.weight_int8).to(scales.dtype) * scales


def rounded(weight: Tensor) -> tuple[nn.Parameter, nn.Parameter]:
    """Symmetric rounding to [-127, 127]. They are parameters so that `.to()` keeps their ties."""
    if weight.is_meta:
        scale = weight.new_empty((len(weight),) + (1,) * (weight.ndim - 1))
        integers = weight.new_empty(weight.shape, dtype=torch.int8)
    else:
        wide = weight.to(torch.promote_types(weight.dtype, torch.float32))
        row = tuple(range(1, weight.ndim))
        largest = torch.maximum(wide.amax(row, keepdim=True), -wide.amin(row, keepdim=True)).abs()
        if not largest.isfinite().all():
            raise ValueError("has weights that are not finite")
        scale = (largest / 127).to(weight.dtype)
        integers = (wide / scale).nan_to_num_(0).round_().clamp_(-127, 127).to(torch.int8)
    return nn.Parameter(integers, requires_grad=False), nn.Parameter(scale, requires_grad=False)


_QUANTIZABLE = (
    *(L.Dense, L.Bilinear, L.Conv, L.ConvTranspose, L.DepthwiseConv),
    *(L.RNN, L.GRU, L.LSTM, L.ConvLSTM, L.Bidirectional),
    *(L.RNNCell, L.GRUCell, L.LSTMCell, L.ConvLSTMCell),
)

QUANTIZED: dict[type, type[Int8]] = {
    base: type(f"Quantized{base.__name__}", (Int8, base), {"__module__": __name__})
    for base in (*_QUANTIZABLE, LoRADense, LoRAConv, DenseStack)
}
globals().update({cls.__name__: cls for cls in QUANTIZED.values()})  # where pickle looks
QUANTIZED[L.Embedding] = QuantizedEmbedding

ADAPTED: dict[type, type[LowRank]] = {L.Dense: LoRADense, L.Conv: LoRAConv}
ADAPTED |= {QUANTIZED[base]: QUANTIZED[cls] for base, cls in ADAPTED.items()}  # type: ignore[misc]

_PLAIN: dict[type, type] = {new: base for base, new in (*ADAPTED.items(), *QUANTIZED.items())}


def unadapted(module: nn.Module) -> nn.Module:
    """A module with the class and arguments that this one has without adapter or int8 weights."""
    if type(module) is L.TiedHead:
        return as_dense(module)
    if isinstance(module, Layer) and type(module) in _PLAIN:
        return unadapted(variant(module, _PLAIN[type(module)], without=("rank", "alpha")))
    return module


def as_dense(head: L.TiedHead) -> L.Dense:
    """The same head as a `Dense` that shares the weight, and so needs no `Embedding`."""
    dense = L.Dense(len(head.weight), bias=head.bias is not None, name=head.name)
    dense.weight, dense.bias, dense._declared = head.weight, head.bias, True
    dense._weights, dense._site = dict(head._weights), head._site
    return dense


def without_alphas(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """A state dict without the `lora_alpha` of `model`'s adapters, which older ones lack."""
    alphas = _alpha_keys(model)
    return {name: value for name, value in state.items() if name not in alphas}


def wrong_alphas(model: nn.Module, state: Mapping[str, Any]) -> Iterator[str]:
    """A message for each of `model`'s adapters that has another `alpha` in the state dict."""
    layers = _alpha_keys(model).items()
    return filter(None, (layer.wrong_alpha(key, state.get(key)) for key, layer in layers))


def _alpha_keys(model: nn.Module) -> dict[str, LowRank]:
    """Found through the state dict, since a wrapper may leave its own name out of the keys."""
    layers = {id(m.lora_alpha): m for m in model.modules() if isinstance(m, LowRank)}
    state = model.state_dict(keep_vars=True) if layers else {}
    return {key: layers[id(value)] for key, value in state.items() if id(value) in layers}
