"""Torch's stock modules as a class name and constructor arguments, which their attributes give."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping
from inspect import Parameter
from typing import Any

import torch
from torch import nn

from ...shapes.signatures import signature_of
from . import allowlist

_NOT_SETTINGS = ("self", "device", "dtype", "_weight", "_freeze", "init", "args", "kwargs")
_RECURRENT = "input_size hidden_size num_layers bias batch_first dropout bidirectional"


def _attributes(module: nn.Module, names: str) -> dict[str, Any]:
    return {name: getattr(module, name) for name in names.split()}


def _attention(m: nn.MultiheadAttention) -> dict[str, Any]:
    options = _attributes(m, "embed_dim num_heads dropout add_zero_attn kdim vdim batch_first")
    return options | {"bias": m.in_proj_bias is not None, "add_bias_kv": m.bias_k is not None}


def _transformer_layer(m: Any) -> dict[str, Any]:
    return _attributes(m, "activation norm_first") | {
        "d_model": m.self_attn.embed_dim,
        "nhead": m.self_attn.num_heads,
        "dim_feedforward": m.linear1.out_features,
        "dropout": m.dropout.p,
        "layer_norm_eps": m.norm1.eps,
        "batch_first": m.self_attn.batch_first,
        "bias": m.linear1.bias is not None,
    }


_SPECIAL: dict[type, Callable[[Any], dict[str, Any]]] = {
    nn.Sequential: lambda m: {"modules": dict(m._modules)},
    nn.RNN: lambda m: _attributes(m, f"{_RECURRENT} nonlinearity"),
    nn.GRU: lambda m: _attributes(m, _RECURRENT),
    nn.LSTM: lambda m: _attributes(m, f"{_RECURRENT} proj_size"),
    nn.MultiheadAttention: _attention,
    nn.TransformerEncoderLayer: _transformer_layer,
    nn.TransformerDecoderLayer: _transformer_layer,
    nn.TransformerEncoder: lambda m: (
        _attributes(m, "num_layers norm enable_nested_tensor mask_check")
        | {"encoder_layer": m.layers[0]}
    ),
    nn.TransformerDecoder: lambda m: (
        _attributes(m, "num_layers norm") | {"decoder_layer": m.layers[0]}
    ),
    nn.Transformer: lambda m: (
        _attributes(m, "d_model nhead batch_first")
        | {"custom_encoder": m.encoder, "custom_decoder": m.decoder}
    ),
}


def constructor_arguments(module: nn.Module) -> dict[str, Any]:
    """Arguments that make `module` again. Defaults are left out, as another torch may lack them."""
    if type(module) in _SPECIAL:
        return _SPECIAL[type(module)](module)
    arguments = {}
    for name, parameter in signature_of(type(module).__init__).parameters.items():
        if name in _NOT_SETTINGS:
            continue
        value = getattr(module, name, parameter.default)
        if name == "bias" and not isinstance(value, bool):
            value = value is not None or module.weight is None
        if parameter.default is Parameter.empty or value != parameter.default:
            arguments[name] = value
    return arguments


def construct_module(name: str, arguments: Mapping[str, Any]) -> nn.Module:
    """Make one of the modules that a file may name, on the meta device."""
    if (cls := allowlist.torch_modules().get(name)) is None:
        raise ValueError(f"it names the torch module {name!r}, which a file may not")
    if cls is nn.Sequential:
        return nn.Sequential(OrderedDict(arguments["modules"]))
    if not arguments.keys().isdisjoint(_NOT_SETTINGS):
        raise ValueError(f"{name} is given more than its settings")
    if cls is nn.Transformer and not (arguments["custom_encoder"] and arguments["custom_decoder"]):
        raise ValueError("a Transformer is given no encoder or no decoder")
    with torch.device("meta"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the user saw them when the module was first made
        return cls(**arguments)
