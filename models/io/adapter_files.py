"""Saves what fine-tuning has changed in a model, and puts that on the same base again."""

from __future__ import annotations

import copy
import glob
import json
import math
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ...graph import Layer, Model
from ...graph.module_state import restoring_generators
from ...shapes.errors import printable
from ..freezing import freeze, keeps_statistics, unfreeze
from ..rewriting.adapted_layers import LowRank, unadapted, without_alphas
from ..rewriting.lora_and_int8 import with_adapters
from ..rewriting.replay import require_model
from ..rewriting.rewrite import rewrite
from . import allowlist, limits
from .arguments import construct
from .base_differences import differences, ties
from .filesystem import PathLike, local_path
from .fingerprints import (
    Fingerprint,
    describe_layers,
    distinct_weights,
    fingerprint,
    has_adapter,
    has_values,
    int8_parts,
    is_cast_of,
    remember_base,
    remembered_base,
    unquantized_name,
)
from .json_values import decode
from .safetensors_files import TensorFile, write_tensors
from .weight_files import is_torch_file
from .weights import load_weights

VERSION = 1
_KEY = "ranvier.adapter"


def save_adapter(model: Model, path: PathLike, *, base: Model | None = None) -> None:
    """Write a model's low-rank updates to a safetensors file, without the weights of its base.

    The file also holds every other weight that is trainable, or that has changed since `rv.lora`,
    such as a new head or a batch norm's statistics. If anything fails, a file already at `path` is
    left whole.

    Args:
        base: The model that the adapter will be loaded onto. By default it is the one that
            `rv.lora` was given. Pass it if its weights were loaded only after `rv.lora`.

    Examples:
        >>> import tempfile
        >>> base = rv.Sequential("batch 64", L.Dense(64, name="head"))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rv.save_adapter(rv.lora(base, rank=2, alpha=4), f"{folder}/adapter.safetensors")
        ...     rv.load_adapter(base, f"{folder}/adapter.safetensors").head.alpha
        4.0
    """
    require_model(model, "save_adapter")
    path = local_path(path, "rv.save_adapter")
    adapters = {
        where: layer for where, layer in model.named_modules() if isinstance(layer, LowRank)
    }
    if not adapters:
        raise ValueError("the model has no adapter to save; see rv.lora, or save it with rv.save")
    weights = distinct_weights(model)
    _require_values(weights, "the model")
    before = remembered_base(model) if base is None else _fingerprint_of(base, "save_adapter")
    if before is None:
        raise ValueError(
            "cannot tell what fine-tuning has changed, as this model has no record of its base's "
            "weights; pass the model that was adapted as rv.save_adapter(model, path, base=...)"
        )

    layers = describe_layers(model)
    new_layers = list(_new_layers(model, layers, before))
    changed = {
        unquantized_name(name)
        for name, x in weights.items()
        if x.requires_grad
        or name.rpartition(".")[0] in new_layers
        or not is_cast_of(before["weights"].get(name), x)
    }
    unchanged = set(map(unquantized_name, weights)) - changed
    document = {
        "version": VERSION,
        "adapters": {k: {"rank": v.rank, "alpha": float(v.alpha)} for k, v in adapters.items()},
        "layers": layers,
        "new_layers": new_layers,
        "tied": ties(model),
        "base": {k: v for k, v in before["weights"].items() if unquantized_name(k) in unchanged},
        "trainable": _trainable(model),
    }
    tensors = {name: x for name, x in weights.items() if unquantized_name(name) in changed}
    tensors |= {f"{where}.lora_alpha": layer.lora_alpha for where, layer in adapters.items()}
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    limits.at_most(len(text), limits.TEXT, "bytes of description")
    write_tensors(path, tensors, {"format": "pt", _KEY: text})


def load_adapter(base: Model, path: PathLike) -> Model:
    """A copy of `base` with the adapter that `save_adapter` wrote. `base` is left as it was.

    The base may have been cast, quantized or moved since. The copy has its dtype, device and mode,
    and trains the weights that the saved model trained.

    Raises:
        ValueError: If the file is damaged or is not an adapter, or if `base` is not the model that
            was adapted. The message names the first layer or weight that differs.

    Examples:
        >>> import tempfile
        >>> base = rv.Sequential("batch 64", L.Dense(64, name="head"))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rv.save_adapter(rv.lora(base), f"{folder}/adapter.safetensors")
        ...     rv.load_adapter(base.half(), f"{folder}/adapter.safetensors").head.lora_a.dtype
        torch.float16
    """
    before = _fingerprint_of(base, "load_adapter")
    path = local_path(path, "rv.load_adapter")
    file = _open(path)
    try:
        with restoring_generators():  # new weights are drawn, only to be overwritten
            model = _adapted(base, _parsed(file.metadata[_KEY]), file.tensors)
    except ValueError as error:
        lines = map(printable, f"cannot load the adapter {path}: {error}".split("\n"))
        raise ValueError("\n".join(lines)) from None
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"cannot load the adapter {path}: its description is damaged ({error!r:.200})"
        ) from error
    remember_base(model, before)
    return model


def _fingerprint_of(base: Model, who: str) -> Fingerprint | None:
    require_model(base, who)
    if has_adapter(base):
        raise ValueError(
            "the base already has an adapter; pass the model that rv.lora was given, or if this "
            "adapter was trained on top of that one, rv.merge_lora(base)"
        )
    _require_values(distinct_weights(base), "the base")
    return fingerprint(base)


def _require_values(weights: Mapping[str, Any], whose: str) -> None:
    for name, x in weights.items():
        if getattr(x, "is_meta", False):
            raise ValueError(f"{name} of {whose} is on the meta device; load its weights first")
        if not has_values(x):
            raise ValueError(f"{name} of {whose} is sharded, or is otherwise not a plain tensor")


def _new_layers(model: Model, layers: Mapping[str, Any], before: Fingerprint) -> Iterator[str]:
    """The paths of the layers that have taken another's place, and that loading can make again."""
    tied = ties(model)
    for where, module in model.named_modules():
        layer, weight = layers[where], f"{where}.weight"
        was_tied = weight not in before["weights"] and "weight" in module._parameters
        if where in before["layers"] and (layer != before["layers"][where] or was_tied):
            is_built_in = type(unadapted(module)) is allowlist.layers().get(layer["class"])
            is_alone = not module._modules and weight not in {*tied, *tied.values()}
            holds_code = any(isinstance(v, dict) and "code" in v for v in layer["options"].values())
            if is_built_in and is_alone and not holds_code:
                yield where


def _trainable(model: Model) -> list[str]:
    """The names that `unfreeze` must be given: parameters, and statistics that keep running."""
    return [name for name, p in model.named_parameters() if p.requires_grad] + [
        f"{where}.running_mean"
        for where, module in model.named_modules()
        if module._buffers.get("running_mean") is not None and not keeps_statistics(module)
    ]


def _open(path: Path) -> TensorFile:
    if is_torch_file(path):
        raise ValueError(f"{path} is a torch file, not an adapter; see rv.load_weights")
    file = TensorFile(path)
    if "ranvier" in file.metadata:
        raise ValueError(f"{path} is a whole model, not an adapter; open it with rv.load")
    if _KEY not in file.metadata:
        raise ValueError(
            f"{path} holds tensors, but rv.save_adapter did not write it; see rv.load_weights"
        )
    if file.checksum is None:
        raise ValueError(f"{path} is damaged: its checksums are missing")
    file.verify()
    return file


def _parsed(text: str) -> dict[str, Any]:
    limits.at_most(len(text), limits.TEXT, "bytes of description")
    document: dict[str, Any] = json.loads(text)
    if document["version"] not in range(1, VERSION + 1):
        raise ValueError(
            f"it has format version {document['version']!r}, and this release reads up to "
            f"{VERSION}; upgrade Ranvier to a newer one"
        )
    return document


def _adapted(base: Model, document: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Model:
    layers, new_layers = document["layers"], set(document["new_layers"])
    if new_layers:
        replaced = partial(
            rewrite, fn=lambda k, _: _constructed(layers[k]) if k in new_layers else None
        )
        _refuse_unheld_weights(replaced(_without_values(base)), new_layers, tensors)
        base = replaced(base)
    if difference := next(differences(base, document, tensors), None):
        raise ValueError(f"it was made for another base\n  {difference}")

    settings = {k: (v["rank"], v["alpha"]) for k, v in document["adapters"].items()}
    for where, (rank, alpha) in settings.items():
        if len(tensors[f"{where}.lora_a"]) != rank or not 0 < alpha < math.inf:
            raise ValueError(f"it is damaged: {where} cannot have rank {rank} and alpha {alpha}")
    model = freeze(with_adapters(base, settings))
    wanted = distinct_weights(model)
    values = _quantized_like(wanted, without_alphas(model, tensors))
    from_base = set(map(unquantized_name, document["base"]))
    kept = {name: x for name, x in wanted.items() if unquantized_name(name) in from_base}
    load_weights(model, kept | values)  # with all the names, so that it reports a missing one
    trainable = [glob.escape(name) for name in document["trainable"] if name in wanted]
    return unfreeze(model, *trainable) if trainable else model


def _without_values(model: Model) -> Model:
    """A copy whose parameters are on the meta device, where a new layer of any size is free."""
    empty = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    return copy.deepcopy(model, empty)


def _refuse_unheld_weights(model: Model, paths: set[str], tensors: Mapping[str, Tensor]) -> None:
    weights = (p for path in paths for p in model.get_submodule(path).parameters())
    if sum(p.numel() for p in weights) > sum(x.numel() for x in tensors.values()):
        raise ValueError("it is damaged: its new layers have more weights than it holds")


def _constructed(description: Mapping[str, Any]) -> Layer:
    options = {k: decode(v, lambda *_: None, {}) for k, v in description["options"].items()}
    layer: Layer = construct(allowlist.layers()[description["class"]], options)
    return layer


def _quantized_like(wanted: Mapping[str, Tensor], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The `given` weights, each as int8 if that is how it is `wanted`, and otherwise floating."""
    values = dict(given)
    for name in dict.fromkeys(map(unquantized_name, given)):
        if name in given and f"{name}_int8" in wanted:
            values |= int8_parts(name, values.pop(name))
        elif name in wanted and f"{name}_int8" in given:
            values[name] = values.pop(f"{name}_int8") * values.pop(f"{name}_scale")
    return values
