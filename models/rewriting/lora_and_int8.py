"""Low-rank adaptation and int8 weights, as rewrites."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ... import layers as L
from ...functional.options import positive
from ...graph import Layer, Model, Weight
from ..freezing import freeze, unfreeze
from ..globs import layers_matching
from ..io.fingerprints import fingerprint, has_adapter, remember_base
from .adapted_layers import ADAPTED, QUANTIZED, LowRank, as_dense
from .replay import require_model, variant
from .rewrite import rewrite


def lora(
    model: Model, rank: int = 8, *, only: str | Sequence[str] = (), alpha: float | None = None
) -> Model:
    """A frozen copy of `model` in which `Dense` and `Conv` layers learn a low-rank update.

    Each gains `lora_a` and `lora_b`, and acts as if `alpha / rank * lora_b @ lora_a` were added to
    its weight. `lora_b` starts at zero, so at first the copy gives the same outputs.
    `save_adapter` writes what it has learned, without the weights of `model`.

    Args:
        only: A glob or several that pick the layers, as for `freeze`. By default all are.
        alpha: By default, `rank`.

    Examples:
        >>> tuned = rv.lora(rv.Sequential("batch 64", L.Dense(64, name="head")), rank=2)
        >>> {name: p.numel() for name, p in tuned.named_parameters() if p.requires_grad}
        {'head.lora_a': 128, 'head.lora_b': 128}
    """
    require_model(model, "lora")
    rank = positive("rank", rank)
    scale = rank if alpha is None else alpha
    if not 0 < scale < math.inf:
        raise ValueError(f"alpha must be a positive number; got {alpha!r}")
    chosen = layers_matching(model, only, ADAPTED, "Dense or Conv layer to adapt")
    tuned = with_adapters(model, dict.fromkeys(chosen, (rank, scale)))
    if not has_adapter(model):
        remember_base(tuned, fingerprint(model))
    return unfreeze(freeze(tuned), "*.lora_[ab]")


def with_adapters(model: Model, settings: Mapping[str, tuple[int, float]]) -> Model:
    """A copy of `model` in which the layers at these paths have this rank and `alpha`."""

    def adapt(path: str, layer: Any) -> Layer | None:
        if path not in settings:
            return None
        rank, alpha = settings[path]
        # An adapter may have been trained on a tied head that `quantize` had made a `Dense`.
        layer = as_dense(layer) if isinstance(layer, L.TiedHead) else layer
        new = variant(layer, ADAPTED[type(layer)], rank=rank, alpha=alpha)
        new.set_rank(rank, alpha)
        weight = layer._parameters.get("weight_int8", layer._parameters.get("weight"))
        new.declare_update(weight.shape)
        return new

    return rewrite(model, adapt)


def merge_lora(model: Model) -> Model:
    """A copy of `model` with each low-rank update added into its weight, so it costs no time.

    The weights stay frozen. A quantized one comes back as floating point.

    Examples:
        >>> tuned = rv.lora(rv.Sequential("batch 64", L.Dense(64, name="head")))
        >>> list(rv.merge_lora(tuned).state_dict())
        ['head.weight', 'head.bias']
    """
    require_model(model, "merge_lora")
    layers_matching(model, (), ADAPTED.values(), "low-rank update to merge; see rv.lora")
    return rewrite(model, lambda _, layer: merged(layer) if isinstance(layer, LowRank) else None)


def merged(layer: LowRank) -> Layer:
    new = variant(
        layer, L.Dense if isinstance(layer, L.Dense) else L.Conv, without=("rank", "alpha")
    )
    with torch.no_grad():
        weight = layer.merged(layer.weight)
    old, bias = layer._parameters.get("weight"), layer._parameters.get("bias")
    new._weights = {"weight": Weight(weight.shape, layer.weight_init), **new._weights}
    new._parameters = {"weight": nn.Parameter(weight, old is not None and old.requires_grad)}
    if bias is not None:
        new._parameters["bias"] = bias
    del new._weights["lora_a"], new._weights["lora_b"], new.rank, new.alpha, new.lora_alpha
    return new


def quantize(model: Model, *, only: str | Sequence[str] = ()) -> Model:
    """A copy of `model` that keeps its weight matrices, kernels and tables as int8.

    Each row has a scale of its own. Arithmetic stays in floating point, so this saves memory, not
    time. Biases and norms are kept as they are.

    Args:
        only: A glob or several that pick the layers, as for `freeze`. By default all are.

    Examples:
        >>> rv.quantize(rv.Sequential("batch 64", L.Dense(8, name="head"))).head.weight_int8.dtype
        torch.int8
    """
    require_model(model, "quantize")
    chosen = layers_matching(model, only, {*QUANTIZED, L.TiedHead}, "layer to quantize")
    done: dict[Tensor, tuple[nn.Parameter, nn.Parameter]] = {}

    def shrink(path: str, layer: Any) -> Layer | None:
        if path not in chosen:
            return None
        layer = as_dense(layer) if isinstance(layer, L.TiedHead) else layer
        new = variant(layer, QUANTIZED[type(layer)])
        try:
            new.shrink(done)
        except ValueError as error:
            raise ValueError(f"cannot quantize {path}: it {error}") from None
        return new

    return rewrite(model, shrink)
