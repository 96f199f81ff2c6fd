"""Operators that make a tensor from sizes."""

from typing import Any

import torch

from ..shapes.dims import Dim
from ..shapes.errors import ShapeError
from ..shapes.requirements import at_least
from ..shapes.spec import Spec
from .signature import as_sizes
from .table import operators


@operators("zeros ones empty rand randn", "*size dtype device", dtype="same")
@operators("full", "size fill_value dtype device", dtype="same")
@operators("new_zeros new_ones new_empty", "input *size dtype device", dtype="same")
@operators("new_full", "input size fill_value dtype device", dtype="same")
def factory(size: Any, input: Any = None, fill_value: Any = 0.0, dtype: Any = None) -> Spec:
    return Spec(as_sizes(size), dtype or _dtype_of(fill_value if input is None else input))


@operators(
    "zeros_like ones_like empty_like rand_like randn_like", "input dtype device", dtype="same"
)
@operators("full_like", "input fill_value dtype device", dtype="same")
@operators("randint_like")
def like(input: Any, dtype: Any = None) -> Spec:
    return Spec(input.shape, dtype or input.dtype)


@operators("arange", "start end step dtype device", dtype="same")
@operators("linspace logspace hann_window hamming_window tril_indices triu_indices")
def counted(start: Any = None, end: Any = None, step: Any = 1, dtype: Any = None) -> Spec | None:
    start, end = (0, start) if end is None else (0 if start is None else start, end)
    if not all(isinstance(v, int | Dim) for v in (start, end)) or type(step) is not int or step < 1:
        return None
    if not at_least(end, start):
        raise ShapeError(f"cannot count up from {start} to {end}")
    return Spec([(end - start + step - 1) // step], dtype or torch.int64)


@operators("eye", "n m dtype device", dtype="same")
def eye(n: Any, m: Any = None, dtype: Any = None) -> Spec:
    return Spec(as_sizes((n, n if m is None else m)), dtype or torch.get_default_dtype())


def _dtype_of(value: Any) -> torch.dtype:
    if not isinstance(value, Spec | torch.Tensor):
        value = torch.full((), 0 if isinstance(value, Dim) else value)
    return value.dtype  # type: ignore[no-any-return]
