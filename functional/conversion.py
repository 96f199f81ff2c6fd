"""Turns numbers, lists and arrays into tensors."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

Device = torch.device | str | int | None

# The leaves, other than tensors, that stand for one.
NUMERIC = (int, float, complex, np.ndarray, np.number, np.bool_)


def as_tensor(value: Any, *, dtype: torch.dtype | None = None, device: Device = None) -> Tensor:
    """`torch.as_tensor`, which also takes any NumPy array and keeps a listed tensor's gradient.

    Tensors, and symbols that stand for them, pass through unless they must be cast or moved.
    """
    if is_tensor_like(value):
        tensor: Tensor = value if device is None else value.to(device=device)
        return tensor if dtype is None else tensor.to(dtype)
    if isinstance(value, np.ndarray) and not torch.compiler.is_compiling():
        # torch cannot view an array that is reversed, byte-swapped or read-only.
        reversed_axes = min(value.strides, default=0) < 0
        if reversed_axes or not (value.flags.writeable and value.dtype.isnative):
            value = np.array(value, dtype=value.dtype.newbyteorder("="), order="C")
    elif isinstance(value, list | tuple) and (inner := _first_array(value)) is not None:
        device = inner.device if device is None and isinstance(inner, Tensor) else device
        return torch.stack([as_tensor(item, dtype=dtype, device=device) for item in value])
    return torch.as_tensor(value, dtype=dtype, device=device)


def is_tensor_like(value: object) -> bool:
    """Whether torch's functions accept `value` as a tensor: it is one, or a symbol."""
    return isinstance(value, Tensor) or hasattr(type(value), "__torch_function__")


def _first_array(value: object) -> object:
    if not isinstance(value, list | tuple):
        return value if isinstance(value, Tensor | np.ndarray) else None
    for item in value:
        if (found := _first_array(item)) is not None:
            return found
    return None
