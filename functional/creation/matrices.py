"""Identity, triangular and diagonal matrices, as NumPy makes them.

`k` picks a diagonal: 0 is the main one, a positive `k` lies above it and a negative one below.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...shapes.errors import ShapeError, format_shape
from .constants import checked_shape
from .conversion import Device, DType, as_dtype, as_tensor


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: DType = None, *, device: Device = None
) -> Tensor:
    """Make an `(N, M)` matrix, square by default, with ones on diagonal `k`.

    Examples:
        >>> F.eye(2, 3, k=1)
        tensor([[0., 1., 0.],
                [0., 0., 1.]])
    """
    return _ones("eye", N, M, dtype, device).tril(k).triu(k)


def identity(n: int, dtype: DType = None, *, device: Device = None) -> Tensor:
    """Make the `(n, n)` identity matrix."""
    return _ones("identity", n, n, dtype, device).tril().triu()


def tri(
    N: int, M: int | None = None, k: int = 0, dtype: DType = None, *, device: Device = None
) -> Tensor:
    """Make an `(N, M)` matrix, square by default, with ones on and below diagonal `k`.

    Examples:
        >>> F.tri(2, dtype=torch.bool)
        tensor([[ True, False],
                [ True,  True]])
    """
    return _ones("tri", N, M, dtype, device).tril(k)


def tril(m: Any, k: int = 0, *, dtype: DType = None, device: Device = None) -> Tensor:
    """Zero all above diagonal `k` of the last two axes. A vector is first repeated as rows.

    Examples:
        >>> F.tril(torch.tensor([1, 2]))
        tensor([[1, 0],
                [1, 2]])
    """
    return _matrices("tril", as_tensor(m, dtype=dtype, device=device)).tril(k)


def triu(m: Any, k: int = 0, *, dtype: DType = None, device: Device = None) -> Tensor:
    """As `tril`, zeroing all below diagonal `k`."""
    return _matrices("triu", as_tensor(m, dtype=dtype, device=device)).triu(k)


def diag(v: Any, k: int = 0, *, dtype: DType = None, device: Device = None) -> Tensor:
    """Put a vector on diagonal `k` of a square matrix, or copy diagonal `k` out of any matrix.

    Examples:
        >>> F.diag(torch.tensor([[1, 2, 3], [4, 5, 6]]), 1)
        tensor([2, 6])
    """
    tensor = as_tensor(v, dtype=dtype, device=device)
    if tensor.ndim not in (1, 2):
        raise ShapeError(
            f"expected a vector or a matrix, got rank {tensor.ndim}: {format_shape(tensor.shape)}",
            who="diag",
            hint="for batches, use torch.diag_embed or torch.diagonal",
        )
    return tensor.diag_embed(k) if tensor.ndim == 1 else tensor.diagonal(k).clone()


def diagflat(v: Any, k: int = 0, *, dtype: DType = None, device: Device = None) -> Tensor:
    """Flatten `v` and put it on diagonal `k` of a square matrix."""
    return diag(as_tensor(v, dtype=dtype, device=device).flatten(), k)


def _ones(who: str, rows: int, columns: int | None, dtype: DType, device: Device) -> Tensor:
    shape = checked_shape(who, (rows, rows if columns is None else columns))
    return torch.ones(shape, dtype=as_dtype(dtype), device=device)


def _matrices(who: str, tensor: Tensor) -> Tensor:
    if tensor.ndim == 0:
        raise ShapeError("expected a vector or matrices, got shape ()", who=who)
    return tensor.expand(tensor.shape[0], -1) if tensor.ndim == 1 else tensor
