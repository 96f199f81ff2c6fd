"""Turns nested state into JSON and a flat set of tensors, and back, without pickle.

JSON's own types are stored as they are. Any other is an object whose one key starts with `$`.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...shapes.eager import is_sharded


def encode(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Return the JSON form of `value`, and put its tensors in `tensors` under their paths.

    A tensor that occurs twice, as a tied weight does, is put there once.
    """
    return _encode(value, "", partial(_store, tensors, {}))


def _encode(value: Any, path: str, store: Callable[[Tensor, str], str]) -> Any:
    def child(key: object, item: Any) -> Any:
        return _encode(item, f"{path}/{key}" if path else str(key), store)

    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": [value.dtype.name, value.shape, child("", value.ravel().tolist())]}
    if isinstance(value, Tensor) and not (value.is_quantized or value.is_nested):
        if value.layout == torch.strided:
            return {"$sharded" if is_sharded(value) else "$tensor": store(value, path)}
        parts = child("parts", _sparse_parts(value.detach()))
        return {"$sparse_parts": [str(value.layout), list(value.shape), parts]}
    if isinstance(value, (list, tuple)):
        items = [child(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, OrderedDict) and (versions := getattr(value, "_metadata", None)):
        return {"$state_dict": [_encode(dict(value), path, store), child("_metadata", versions)]}
    if isinstance(value, Mapping):
        tag = "$counter" if isinstance(value, Counter) else "$dict"
        if tag == "$dict" and all(isinstance(k, str) and not k.startswith("$") for k in value):
            return {key: child(key, item) for key, item in value.items()}
        return {tag: [[child("", key), child(key, item)] for key, item in value.items()]}
    kind = "quantized or nested tensor" if isinstance(value, Tensor) else type(value).__name__
    raise TypeError(
        f"a checkpoint cannot hold {path}, which is a {kind}\n"
        "  hint: state is numbers, strings, tensors, arrays, and containers of them"
    )


def _store(tensors: dict[str, Tensor], names: dict[Any, str], tensor: Any, path: str) -> str:
    tensor = local = tensor.detach()
    if is_sharded(tensor):
        if any(placement.is_partial() for placement in tensor.placements):
            from torch.distributed.tensor import Replicate

            tensor = tensor.redistribute(placements=[Replicate()] * tensor.device_mesh.ndim)
        local = tensor.to_local()
    # The key holds the storage and not its address, which is 0 for every empty shard.
    memory = local.untyped_storage(), local.storage_offset(), local.stride()
    key = *memory, tensor.shape, tensor.dtype, local.is_conj(), local.is_neg()
    if key not in names:
        while path in tensors:
            path += "'"
        names[key], tensors[path] = path, tensor
    return names[key]


def decode(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return [decode(item, tensors) for item in value]
    match value:
        case {"$float": str(text)}:
            return float(text)
        case {"$array": [str(dtype), list(shape), list(items)]} if dtype in _ARRAY_DTYPES:
            return np.array(decode(items, tensors), dtype).reshape(shape)
        case {"$tensor": str(name)} | {"$sharded": str(name)}:
            return tensors[name]
        case {"$sparse": str(name)}:
            return tensors[name].to_sparse(1)
        case {"$sparse_parts": [str(layout), list(shape), list(parts)]}:
            return _sparse_tensor(_SPARSE_LAYOUTS[layout], shape, decode(parts, tensors))
        case {"$state_dict": [items, versions]}:
            return with_versions(decode(items, tensors), decode(versions, tensors))
        case {"$tuple": list(items)}:
            return tuple(decode(items, tensors))
        case {"$dict": list(pairs)}:
            return dict(decode(pairs, tensors))
        case {"$counter": list(pairs)}:
            return Counter(dict(decode(pairs, tensors)))
        case dict() if any(key.startswith("$") for key in value):
            raise ValueError(f"it holds an unknown kind of value, {next(iter(value))!r}")
        case dict():
            return {key: decode(item, tensors) for key, item in value.items()}
    return value


def with_versions(items: Mapping[str, Any], versions: Any) -> dict[str, Any]:
    """A state dict that tells `load_state_dict` which version of each module made it."""
    state = OrderedDict(items)
    vars(state)["_metadata"] = versions
    return state


def sharded_names(value: Any) -> set[str]:
    """The tensors in encoded state that were DTensors."""
    if isinstance(value, dict):
        return {value["$sharded"]} if "$sharded" in value else sharded_names([*value.values()])
    return set().union(*map(sharded_names, value)) if isinstance(value, list) else set()


def _sparse_parts(x: Tensor) -> list[Any]:
    if x.layout == torch.sparse_coo:  # coalescing it would change the order of later sums
        return [x._indices(), x._values(), x.is_coalesced()]
    if x.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [x.crow_indices(), x.col_indices(), x.values()]
    return [x.ccol_indices(), x.row_indices(), x.values()]


def _sparse_tensor(layout: torch.layout, shape: list[int], parts: list[Any]) -> Tensor:
    options: dict[str, Any] = {"size": shape, "device": "cpu", "check_invariants": True}
    if layout == torch.sparse_coo:
        return torch.sparse_coo_tensor(parts[0], parts[1], is_coalesced=parts[2], **options)
    return torch.sparse_compressed_tensor(*parts, layout=layout, **options)


_ARRAY_DTYPES = {np.dtype(code).name for code in "?bhilqBHILQefd"}
_SPARSE_LAYOUTS = {
    f"torch.sparse_{name}": getattr(torch, f"sparse_{name}")
    for name in ("coo", "csr", "csc", "bsr", "bsc")
}
