"""Torch calls that are recorded as other calls: to save them, or to make what they mean explicit.

Each function here runs while calls are being recorded. It returns `NotImplemented` to have the call
recorded as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..errors import ConversionError


def _to(x: Tensor, *args: Any, copy: bool = False, **kwargs: Any) -> Any:
    """Keep only the dtype, since a model keeps all of its tensors on its input's device."""
    targets = (*args, kwargs.get("dtype"), kwargs.get("other"), kwargs.get("tensor"))
    dtypes: Any = [
        getattr(t, "dtype", t) for t in targets if isinstance(t, Tensor | torch.dtype | type)
    ]
    if len(args) == 1 and dtypes and dtypes[0] is args[0] and not kwargs and not copy:
        return NotImplemented
    y = x.to(dtypes[0]) if dtypes else x
    return y.clone() if copy else y


def _type(x: Tensor, dtype: Any = None, **_: Any) -> Any:
    if dtype is None:
        return f"torch.{_STORAGE_NAMES[x.dtype]}Tensor"
    if isinstance(dtype, str):
        names = {f"{name}Tensor": kind for kind, name in _STORAGE_NAMES.items()}
        return x.to(names[dtype.rpartition(".")[2]])
    return x.to(getattr(dtype, "dtype", dtype))


_STORAGE_NAMES = {
    getattr(torch, name.lower()): name
    for name in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Short", "Bool")
} | {torch.uint8: "Byte", torch.int8: "Char"}


def _as_tensor(data: Any, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return data.to(dtype=dtype) if isinstance(data, Tensor) else torch.tensor(data, dtype=dtype)


def _tensor(data: Any, dtype: Any = None, **_: Any) -> Any:
    if isinstance(data, Tensor):
        return data.detach().to(dtype=dtype, copy=True)
    if isinstance(data, list | tuple) and data and all(isinstance(x, Tensor) for x in data):
        return torch.stack([x.detach().reshape(()) for x in data]).to(dtype=dtype)
    if isinstance(data, np.ndarray | np.generic):
        return torch.tensor(torch.from_numpy(np.array(data)), dtype=dtype)
    return NotImplemented


def _new(x: Tensor, *args: Any, **_: Any) -> Any:
    if len(args) == 1 and not isinstance(args[0], torch.Size | int | torch.SymInt):
        return x.new_tensor(args[0])
    return x.new_zeros(*args or [0])


def _squeeze(x: Tensor, *dims: Any, dim: Any = None) -> Any:
    """Compare each size with 1 here, so that the model requires a named one to be larger."""
    dim = dim if not dims else dims[0] if len(dims) == 1 else dims
    axes = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    if x.ndim == 0 or all(isinstance(x.shape[axis], int) for axis in axes):
        return NotImplemented
    gone = {axis % x.ndim for axis in axes if x.shape[axis] == 1}
    return x[tuple(0 if axis in gone else slice(None) for axis in range(x.ndim))]


def _cat(tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """Torch skips an empty vector, whatever the rank of the others."""
    kept = [x for x in tensors if x.ndim != 1 or not isinstance(x.shape[0], int) or x.shape[0]]
    return torch.cat(kept, *args, **kwargs) if 0 < len(kept) < len(tensors) else NotImplemented


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    axes = [axis for axis in range(v.ndim) if axis != dim]
    norms: Tensor = torch.linalg.vector_norm(v, dim=axes, keepdim=True) if axes else v.abs()
    return v * (g / norms)


def _embedding(*_: Any, max_norm: float | None = None, **__: Any) -> Any:
    if max_norm is not None:
        raise ConversionError("an embedding with max_norm changes its weight in place")
    return NotImplemented


def _instance_norm(*_: Any, running_mean: Any = None, **__: Any) -> Any:
    if running_mean is not None:
        raise ConversionError("an instance norm with track_running_stats updates its buffers")
    return NotImplemented


def _with_implicit_dim(name: str) -> Callable[..., Any]:
    """Old code leaves out the `dim` of a softmax, which torch then picks by the rank."""

    def call(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs.get("dim", 0) is not None:
            return NotImplemented
        return getattr(nn.functional, name)(x, **kwargs | {"dim": int(x.ndim not in (0, 1, 3))})

    return call


def _traced_inside(function: Any) -> Callable[..., Any]:
    """A copy of one of torch's Python functions that runs its body under a function mode too."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, function.__name__, function.__defaults__)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    "to": _to,
    "type": _type,
    "cpu": lambda x, *_, **__: x,
    "cuda": lambda x, *_, **__: x,
    "as_tensor": _as_tensor,
    "tensor": _tensor,
    "scalar_tensor": lambda s, dtype=None, **_: torch.full((), s, dtype=dtype or torch.float32),
    "new_tensor": lambda x, data, dtype=None, **_: torch.tensor(data, dtype=dtype or x.dtype),
    "new": _new,
    "squeeze": _squeeze,
    "cat": _cat,
    **{name: _with_implicit_dim(name) for name in ("softmax", "log_softmax", "softmin")},
    "multi_head_attention_forward": _traced_inside(nn.functional.multi_head_attention_forward),
    "_has_compatible_shallow_copy_type": lambda *_: True,  # `Module.to` asks this
    "_weight_norm": _weight_norm,
    "embedding": _embedding,
    "instance_norm": _instance_norm,
    "sym_max": lambda a, b: max(a, b),
    "sym_min": lambda a, b: min(a, b),
    "sym_not": lambda a: not a,
    "sym_int": math.trunc,
    "sym_float": lambda a: a * 1.0,
    "reversed": lambda x: x.flip(0),
    "deepcopy": lambda x, memo: x.detach().clone(),
    "rmatmul": lambda x, other: other @ x,
    # These are attributes.
    "T": lambda x: x.permute(*reversed(range(x.ndim))) if x.ndim else x,
    "H": lambda x: x.T.conj(),
    "mT": lambda x: x.transpose(-2, -1),
    "mH": lambda x: x.mT.conj(),
    "data": lambda x: x.detach(),
}
