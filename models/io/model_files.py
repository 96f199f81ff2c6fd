"""Saves a model as one safetensors file, and loads it without the code that made it."""

from __future__ import annotations

import json
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...graph import Model
from ...graph.allocation import replace_contents
from ...graph.module_state import restoring_generators
from ...shapes.eager import is_sharded
from ...shapes.errors import format_dtype, format_shape
from ...shapes.torch_internals import swappable
from ..freezing import keep_statistics, keeps_statistics
from ..rewriting.adapted_layers import without_alphas
from ..rewriting.replay import keep_dtype, require_model
from . import limits
from .comparison import first_difference, unsaved_buffers
from .converted import UNSAVED
from .filesystem import PathLike, local_path
from .fingerprints import remember_base, remembered_base
from .from_json import rebuild
from .json_values import MissingClassError
from .safetensors_files import TensorFile, write_tensors
from .to_json import Description
from .weight_files import is_torch_file
from .weights import dtype_kind, require_built, tied_names

VERSION = 2
_KEY = "ranvier"
_SEED = 0x52414E56
_DTYPES = {format_dtype(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


def save(model: Model, path: PathLike) -> None:
    """Write `model`'s architecture and weights to one safetensors file. Hooks are not saved.

    The model is first rebuilt from its description and compared, so a file that is written loads
    as this model. If anything fails, a file already at `path` is left whole.

    Raises:
        ValueError: If the model holds code, as a `Lambda` or your own torch module does, or a
            layer has an attribute that its constructor would not give it again.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rv.save(rv.Sequential("batch 4", L.Dense(2)), f"{folder}/model.safetensors")
        ...     rv.load(f"{folder}/model.safetensors")(torch.ones(3, 4)).shape
        torch.Size([3, 2])
    """
    require_model(model, "save")
    path = local_path(path, "rv.save")
    require_built(model)
    description = Description(model)
    state = model.state_dict(keep_vars=True)
    for name, value in (state | description.buffers).items():
        _require_values(name, value)
    groups = tied_names(state)
    modules = dict(model.named_modules(remove_duplicate=False))
    document = {
        "version": VERSION,
        "layers": description.layers,
        "tied": {alias: names[0] for names in groups for alias in names[1:]},
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
        "frozen_statistics": [path for path, m in modules.items() if keeps_statistics(m)],
        "eval": [path for path, module in modules.items() if not module.training],
        "buffer_dtypes": {
            f"{owner}.{name}".lstrip("."): format_dtype(buffer.dtype)
            for owner, module in modules.items()
            for name, buffer in unsaved_buffers(module).items()
        },
    }
    if base := remembered_base(model):
        document["lora_base"] = base
    text = json.dumps(document, separators=(",", ":"), allow_nan=False)
    tensors = {names[0]: state[names[0]].detach() for names in groups} | description.buffers
    try:
        rebuilt = _on_meta(_parsed(text), tensors.__getitem__, description.classes)
        problem = first_difference(model, rebuilt) or _first_mismatch(rebuilt, tensors)
    except limits.LimitError as error:
        raise ValueError(f"cannot save the model: {error}") from None
    except Exception as error:
        raise ValueError(f"cannot save the model, as it could not be rebuilt: {error}") from error
    if problem is not None:
        raise ValueError(
            f"cannot save the model, as it would not load as it is now: {problem}. A file holds "
            "only constructor arguments, parameters and persistent buffers. Keep the value in one "
            "of those, change layers with rv.rewrite, or save model.state_dict() and read it with "
            "rv.load_weights."
        )
    write_tensors(path, tensors, {"format": "pt", _KEY: text})


def load(path: PathLike, *, classes: Iterable[type] = (), device: Any = None) -> Model:
    """Rebuild a model that `save` wrote, with its names, ties, dtypes, modes and frozen state.

    Nothing that the file names is imported, evaluated or unpickled, and no weight is allocated
    until the architecture is known to match the file's tensors, and those their checksums.

    Args:
        classes: Your own layers, and any named tuples or dataclasses, that the model uses.
        device: By default, torch's default device. `"meta"` reads no weights.

    Raises:
        ValueError: If the file is damaged, is not Ranvier's, or is from a later release.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     rv.save(rv.Sequential("batch 4", L.Dense(2)), f"{folder}/model.safetensors")
        ...     rv.load(f"{folder}/model.safetensors", device="meta").dense_0.weight.is_meta
        True
    """
    path, known = local_path(path, "rv.load"), _by_name(classes)
    device = torch.get_default_device() if device is None else torch.device(device)
    if is_torch_file(path):
        raise ValueError(f"{path} is a torch file, not a saved model; see rv.load_weights")
    file = TensorFile(path)
    if "ranvier.adapter" in file.metadata:
        raise ValueError(f"{path} is an adapter, not a whole model; see rv.load_adapter")
    if _KEY not in file.metadata:
        raise ValueError(
            f"{path} holds tensors but no architecture, so rv.save did not write it; compose "
            "the model, and call rv.load_weights(model, path)"
        )
    with _as_load_error(path):
        document = _parsed(file.metadata[_KEY])
        model = _on_meta(document, file.tensors.__getitem__, known)
        if problem := _first_mismatch(model, file.tensors):
            raise ValueError(problem)
        if document["version"] > 1 and file.checksum is None:
            raise ValueError("it is damaged: its checksums are missing")
    state = {k: x for k, x in model.state_dict(keep_vars=True).items() if k in file.tensors}
    # A constant has no initializer, so it is read even for a model on the meta device.
    places = {name: old.device if device.type == "meta" else device for name, old in state.items()}
    file.verify(name for name, place in places.items() if place.type != "meta")
    file.verify(name for name in file.tensors if name.startswith(UNSAVED))
    with swappable(model):
        for name, old in state.items():
            replace_contents(old, file.tensors[name].to(places[name], copy=True))
    for module in model.modules():
        if isinstance(module, Model):
            keep_dtype(module)
        for name, buffer in module._buffers.items():
            if buffer is not None and device.type != "meta":  # one that its constructor computes
                module._buffers[name] = buffer.to(device)
    return model


def _parsed(text: str) -> dict[str, Any]:
    limits.at_most(len(text), limits.TEXT, "bytes of description")
    document: dict[str, Any] = json.loads(text)
    version = document["version"]
    if type(version) is not int or version < 1:
        raise ValueError(f"its version is {version!r}")
    if version > VERSION:
        raise ValueError(
            f"it has format version {version}, and this release reads up to {VERSION}; "
            "upgrade Ranvier to a newer one"
        )
    return document


def _on_meta(
    document: Mapping[str, Any], read: Callable[[str], Tensor], classes: Mapping[str, type]
) -> Model:
    """Rebuild the model on the meta device: everything except its weights' values."""
    with _seeded() if classes else nullcontext():
        model = rebuild(document["layers"], read, classes)
    remember_base(model, document.get("lora_base"))
    modules = dict(model.named_modules(remove_duplicate=False))
    state = model.state_dict(keep_vars=True)
    for alias, name in document["tied"].items():
        if alias in state and name in state and state[alias].shape == state[name].shape:
            owner, _, key = alias.rpartition(".")
            setattr(modules[owner], key, state[name])
    frozen, in_eval = set(document["frozen"]), set(document["eval"])
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in frozen and any(dtype_kind(parameter)))
    for path in modules.keys() & document["frozen_statistics"]:
        keep_statistics(modules[path])
    for path, module in modules.items():
        module.training = path not in in_eval
    for name, dtype in document.get("buffer_dtypes", {}).items():
        owner, _, key = name.rpartition(".")
        if owner in modules and (buffer := unsaved_buffers(modules[owner]).get(key)) is not None:
            modules[owner]._buffers[key] = buffer.to(_DTYPES[dtype])
    return model


@contextmanager
def _seeded() -> Iterator[None]:
    """Have the user's constructors draw the same numbers in `load` as in the check of `save`."""
    with restoring_generators():
        torch.default_generator.manual_seed(_SEED)
        random.seed(_SEED)
        np.random.seed(_SEED)
        yield


def _first_mismatch(model: nn.Module, tensors: Mapping[str, Tensor]) -> str | None:
    """How the sizes that the architecture claims differ from those of the tensors, if they do."""
    state = without_alphas(model, model.state_dict(keep_vars=True))
    tensors = {k: x for k, x in without_alphas(model, tensors).items() if not k.startswith(UNSAVED)}
    claimed = {names[0]: state[names[0]] for names in tied_names(state)}
    for name in (*claimed, *tensors):
        if name not in tensors:
            return f"the architecture needs {name}, which is not among the tensors"
        if name not in claimed:
            return f"the architecture has no place for {name}"
        ours, theirs = claimed[name], tensors[name]
        if ours.shape != theirs.shape:
            shapes = f"{format_shape(ours.shape)}, but the tensor is {format_shape(theirs.shape)}"
            return f"the architecture makes {name} {shapes}"
        if dtype_kind(ours) != dtype_kind(theirs):
            return f"{name} cannot be {format_dtype(theirs.dtype)}"
    return None


def _require_values(name: str, value: Any) -> None:
    if type(value) not in (Tensor, nn.Parameter) or value.layout != torch.strided:
        kind = "sharded; gather it first" if is_sharded(value) else "not a plain tensor"
        raise ValueError(f"cannot save {name}: it is {kind}")
    if value.is_meta:
        raise ValueError(f"cannot save {name}: it is on the meta device; call rv.initialize(model)")


def _by_name(classes: Iterable[type]) -> dict[str, type]:
    known: dict[str, type] = {}
    for cls in [classes] if isinstance(classes, type) else classes:
        if not isinstance(cls, type):
            raise TypeError(f"classes= takes classes, not {cls!r}")
        if known.setdefault(cls.__name__, cls) is not cls:
            raise ValueError(f"two of the classes are named {cls.__name__}")
    return known


@contextmanager
def _as_load_error(path: Path) -> Iterator[None]:
    """Turn any error in the block into a `ValueError` that names the file."""
    try:
        yield
    except MissingClassError as error:
        raise ValueError(
            f"{path} uses the class {error}, which is not one of Ranvier's; "
            f"pass it as rv.load(path, classes=[{error}])"
        ) from None
    except ValueError as error:
        raise ValueError(f"cannot load {path}: {error}") from None
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error)[:200]}"
        raise ValueError(f"cannot load {path}: its description is damaged ({cause})") from error
