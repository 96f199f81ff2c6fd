"""Brings a state dict from an older version of a module up to date, as `load_state_dict` would.

Modules do that in their load hooks, which also copy the values in. So the hooks run on a copy of
the model whose tensors are on the meta device, and the model itself does not change.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


def upgraded(
    model: nn.Module, given: dict[str, Any], versions: Mapping[str, Any], unmatched: Iterable[str]
) -> dict[str, Any]:
    """`given`, with the names and values that the modules' load hooks make of it.

    Args:
        versions: The `_metadata` of the stored state dict, which only torch's own files keep.
        unmatched: The names that only one side has. With no version, their modules count as old.

    Raises:
        RuntimeError: If `load_state_dict` would.
    """
    wanted = model.state_dict(keep_vars=True)
    current = getattr(wanted, "_metadata", {})
    old = _modules_of(unmatched) & _modules_of(given)
    assumed = {
        path: versions.get(path, {} if path in old else now) for path, now in current.items()
    }
    if assumed == current:
        return given

    state: Any = OrderedDict(
        (name, value.detach() if isinstance(value, Tensor) else value)
        for name, value in given.items()
        if not (name in wanted and name.endswith("_extra_state"))  # which would be set twice
    )
    state._metadata = {path: dict(entry) for path, entry in assumed.items()}
    copy = _meta_copy(model)
    missing, unexpected = copy.load_state_dict(state, strict=False, assign=True)
    if given.keys() <= {*unexpected}:  # no name matched; the hooks only added defaults
        return given

    kept = {*wanted, *unexpected}
    loaded = dict(copy.named_parameters(remove_duplicate=False))
    loaded |= dict(copy.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
    found = wanted.keys() - {*missing}
    changed = {name: x for name, x in loaded.items() if name in found and not x.is_meta}
    return {name: value for name, value in given.items() if name in kept} | changed


def _modules_of(names: Iterable[str]) -> set[str]:
    """The path of every module that holds one of these tensors, at any depth."""
    paths = [name.split(".") for name in names]
    return {".".join(path[:depth]) for path in paths for depth in range(len(path))}


def _meta_copy(module: nn.Module) -> nn.Module:
    def placeholder(tensor: Tensor) -> Tensor:
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    copy = object.__new__(type(module))
    vars(copy).update(
        # Assigning a weight may also change a list of them, as it does in `nn.LSTM`.
        {k: v.copy() if isinstance(v, list | dict | set) else v for k, v in vars(module).items()},
        _modules={k: None if m is None else _meta_copy(m) for k, m in module._modules.items()},
        _parameters={
            name: None if p is None else nn.Parameter(placeholder(p), requires_grad=False)
            for name, p in module._parameters.items()
        },
        # Batch norm keeps its own count of batches if none is stored, so scalars stay real.
        _buffers={
            name: None if b is None else placeholder(b) if b.ndim else b.clone()
            for name, b in module._buffers.items()
        },
    )
    return copy
