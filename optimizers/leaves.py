"""Helpers for the leaves of a container of updates, and for mapping a function over them.

Half-precision leaves are computed in float32, and the results are cast back.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..functional.trees.nodes import Path, format_path
from ..functional.trees.paths import leaves_by_path, map_with_paths
from ..shapes.errors import ShapeError, format_dtype, format_shape

Scalar = float | Tensor

HALF = (torch.float16, torch.bfloat16)


def as_tensor(leaf: Any) -> Tensor:
    """Turn a tensor, array or number into a real floating-point tensor."""
    if isinstance(leaf, Tensor):
        tensor = leaf
    elif isinstance(leaf, np.ndarray | np.generic):
        tensor = torch.from_numpy(np.array(leaf, order="C"))
    elif isinstance(leaf, int | float):
        tensor = torch.tensor(leaf)
    else:
        raise TypeError(
            f"optimizers work on containers of tensors, arrays and numbers, not on "
            f"{type(leaf).__name__}; for a module, use as_optimizer or dict(named_parameters())"
        )
    if tensor.is_floating_point():
        return tensor
    if tensor.is_complex():
        raise TypeError(f"optimizers take real leaves, not {format_dtype(tensor.dtype)}")
    return tensor.to(torch.get_default_dtype())


def widen(tensor: Tensor) -> Tensor:
    """Cast half precision to float32, and leave other dtypes as they are."""
    return tensor.float() if tensor.dtype in HALF else tensor


def map_updates(fn: Callable[[Tensor], Tensor], updates: Any) -> Any:
    """Apply `fn` to each update."""

    def apply(path: Path, leaf: Any) -> Tensor:
        update = as_tensor(leaf)
        return fn(widen(update)).to(update.dtype)

    return map_with_paths(apply, updates)


def map_with_params(who: str, fn: Callable[[Tensor, Any], Any], updates: Any, params: Any) -> Any:
    """Apply `fn(update, param)` to each update. Without `params`, `param` is `None`."""
    by_path = leaves_by_path(params)

    def apply(path: Path, leaf: Any) -> Tensor:
        update, param = as_tensor(leaf), None
        if params is not None:
            if path not in by_path:
                raise ValueError(f"{who}: the update at {format_path(path)} has no parameter")
            param = widen(as_tensor(by_path[path]))
            check_shape(who, path, update, param, "parameter")
        return as_tensor(fn(widen(update), param)).to(update.dtype)

    return map_with_paths(apply, updates)


def cast_like(updates: Any, like: Mapping[Path, Any]) -> Any:
    """Cast each update to the dtype of the leaf at its path in `like`, if there is one."""

    def cast(path: Path, leaf: Any) -> Any:
        return as_tensor(leaf).to(as_tensor(like[path]).dtype) if path in like else leaf

    return map_with_paths(cast, updates)


def check_shape(who: str, path: Path, update: Tensor, other: Tensor, kind: str) -> None:
    """Refuse an update that would be broadcast against its parameter or state."""
    if update.shape != other.shape:
        raise ShapeError(
            f"the update at {format_path(path)} has shape {format_shape(update.shape)}, "
            f"but its {kind} has shape {format_shape(other.shape)}",
            who=who,
        )


def require_params(who: str, params: Any) -> None:
    """Raise a `ValueError` if `update` was called without the parameters."""
    if params is None:
        raise ValueError(f"{who} needs the parameters: call update(updates, state, params)")


def zero_count() -> Tensor:
    """A step counter. A CPU scalar works with tensors on any device, and reads without a sync."""
    return torch.zeros((), dtype=torch.int64, device="cpu")


def root(x: Tensor) -> Tensor:
    """A square root whose derivative at 0 is 0 rather than infinite."""
    return x.clamp(min=torch.finfo(x.dtype).tiny).sqrt()


def floored(x: Tensor, floor: Scalar) -> Tensor:
    """`x.clamp(min=floor)`, except that `floor` may be a CPU tensor when `x` is on a GPU."""
    return torch.maximum(x, floor) if isinstance(floor, Tensor) else x.clamp(min=floor)
