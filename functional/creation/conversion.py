"""Turns numbers, lists and arrays into tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...shapes.expressions import Expression, NamedNumber

Device = torch.device | str | int | None
DType = torch.dtype | np.dtype[Any] | type | str | None

# The types that are converted to a tensor where one is expected.
NUMERIC = (int, float, complex, np.ndarray, np.number, np.bool_)


def as_tensor(value: Any, *, dtype: DType = None, device: Device = None) -> Tensor:
    """`torch.as_tensor`, which also takes any NumPy array and keeps gradients through lists.

    Tensors, and symbols that stand for them, pass through unless they must be cast or moved.
    """
    if type(value) is Tensor and dtype is None and device is None:
        return value
    dtype = as_dtype(dtype)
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


def converted(values: Tensor | Sequence[float] | float, like: Tensor) -> Tensor:
    """`values` with the dtype and device of `like`. A copy to a GPU does not wait for its work."""
    source = like.device if torch.compiler.is_compiling() else "cpu"  # a constant is copied once
    tensor = torch.as_tensor(values, dtype=like.dtype, device=getattr(values, "device", source))
    return moved(tensor, like.device)


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    # `non_blocking` is safe only on CUDA, which has read the source or keeps it alive on return.
    return tensor.to(device, non_blocking=device.type == "cuda")


def as_dtype(dtype: DType) -> torch.dtype | None:
    """Convert a dtype, given in any form that torch or NumPy takes, to a `torch.dtype`."""
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    if isinstance(dtype, int):
        raise TypeError(f"expected a dtype, got {dtype}; a shape is one argument, such as (2, 3)")
    if isinstance(dtype, str) and dtype == "bfloat16":  # NumPy has none.
        return torch.bfloat16
    return torch.from_numpy(np.empty(0, dtype)).dtype


def plain(value: Any) -> Any:
    """The Python number that a NumPy scalar holds. Anything else is returned as it is."""
    return value.item() if isinstance(value, np.generic) else value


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


def floating(dtype: torch.dtype) -> torch.dtype:
    """`dtype`, or torch's default float in place of an integer or bool."""
    return dtype if dtype.is_floating_point or dtype.is_complex else torch.get_default_dtype()


def common_dtype(*values: Any) -> torch.dtype:
    """The promoted dtype. As in torch, a Python number affects its kind but not its width."""
    dtype = torch.bool
    for value in values:
        if not is_number(value):
            dtype = torch.promote_types(dtype, as_tensor(value).dtype)
    numbers = [value for value in values if is_number(value)]
    if any(isinstance(number, complex) for number in numbers):
        return torch.promote_types(floating(dtype), torch.complex64)
    if any(isinstance(number, (float, Expression)) for number in numbers):
        return floating(dtype)
    if dtype == torch.bool and not all(isinstance(number, bool) for number in numbers):
        return torch.int64
    return dtype


def common_device(*values: Any) -> torch.device | None:
    """The device of the first tensor among `values`, if there is one."""
    for value in values:
        if isinstance(value, Tensor):
            return value.device
    return None


def is_number(value: object) -> bool:
    """Whether `value` is a Python number, or a symbolic size."""
    return isinstance(value, (int, float, complex, torch.SymInt, NamedNumber))
