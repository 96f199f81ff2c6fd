"""Turns nested state into JSON and a flat set of tensors, and back, without pickle.

Plain JSON stands for itself. Anything else is an object with one key that starts with `$`.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .placement import is_sharded


def encode(value: Any, tensors: dict[str, Tensor], path: str = "") -> Any:
    """Return the JSON form of `value`, and put its tensors in `tensors` under their paths."""

    def child(key: object, item: Any) -> Any:
        return encode(item, tensors, f"{path}/{key}" if path else str(key))

    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": repr(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"$array": [value.dtype.name, value.shape, child("", value.ravel().tolist())]}
    if isinstance(value, Tensor):
        while path in tensors:
            path += "'"
        tensors[path] = value.detach().to_dense() if value.is_sparse else value.detach()
        return {
            "$sparse" if value.is_sparse else "$sharded" if is_sharded(value) else "$tensor": path
        }
    if isinstance(value, (list, tuple)):
        items = [child(index, item) for index, item in enumerate(value)]
        return items if isinstance(value, list) else {"$tuple": items}
    if isinstance(value, Mapping):
        tag = "$counter" if isinstance(value, Counter) else "$dict"
        if tag == "$dict" and all(isinstance(k, str) and not k.startswith("$") for k in value):
            return {key: child(key, item) for key, item in value.items()}
        return {tag: [[child("", key), child(key, item)] for key, item in value.items()]}
    raise TypeError(
        f"a checkpoint cannot hold {path}, which is a {type(value).__name__}\n"
        "  hint: state is numbers, strings, tensors, arrays, and lists, tuples and dicts of them"
    )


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


def sharded_names(value: Any) -> set[str]:
    """The tensors in encoded state that were DTensors."""
    if isinstance(value, dict):
        return {value["$sharded"]} if "$sharded" in value else sharded_names([*value.values()])
    return set().union(*map(sharded_names, value)) if isinstance(value, list) else set()


_ARRAY_DTYPES = {np.dtype(code).name for code in "?bhilqBHILQefd"}
