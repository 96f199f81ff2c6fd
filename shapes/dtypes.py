"""Dtypes and kinds of dtype, by name."""

from typing import Any

import torch

from .errors import format_dtype, unknown_name

_ALL = tuple(dict.fromkeys(v for v in vars(torch).values() if isinstance(v, torch.dtype)))

# The first of each kind is its default.
KINDS = {
    "float": (torch.float32, *(dtype for dtype in _ALL if dtype.is_floating_point)),
    "int": (torch.int64, *(d for d in _ALL if format_dtype(d).startswith(("int", "uint")))),
    "complex": (torch.complex64, *(dtype for dtype in _ALL if dtype.is_complex)),
}
DTYPES = {format_dtype(dtype): (dtype,) for dtype in _ALL} | KINDS
_COMMON = (*KINDS, "bool", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64")


def dtype_name(dtype: Any) -> str:
    """The name of a torch or NumPy dtype, a kind, or `float`, `int`, `bool` or `complex`."""
    name = dtype.__name__ if isinstance(dtype, type) else format_dtype(dtype)
    if name not in DTYPES and isinstance(alias := vars(torch).get(name), torch.dtype):
        return format_dtype(alias)  # `long`, `half` and the like
    if name not in DTYPES:
        raise unknown_name("dtype", name, _COMMON)
    return name


def has_dtype(dtype: Any, name: str) -> bool:
    """Whether a torch or NumPy dtype is the one, or of the kind, called `name`."""
    if isinstance(dtype, torch.dtype):
        return dtype in DTYPES[name]
    return getattr(torch, dtype.name, None) in DTYPES[name]


def representative(name: str) -> torch.dtype:
    """The dtype of that name, or the default dtype of that kind."""
    return torch.get_default_dtype() if name == "float" else DTYPES[name][0]
