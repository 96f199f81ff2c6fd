"""Operations that make a tensor from sizes."""

from typing import Any

import torch

from ...shapes.dims import Dim
from ...shapes.errors import ShapeError, format_dtype
from ...shapes.requirements import at_least
from ...shapes.spec import Spec
from .table import counts_in, rule


@rule("zeros ones empty rand randn")
def blank(*size: Any, dtype: Any = None, device: Any = None) -> Spec:
    return Spec(counts_in(size), dtype or torch.get_default_dtype())


@rule("full")
def full(size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Spec:
    return Spec(counts_in([size]), dtype or _dtype_of(fill_value))


@rule("new_zeros new_ones new_empty")
def new_blank(x: Any, *size: Any, dtype: Any = None, device: Any = None) -> Spec:
    return Spec(counts_in(size), dtype or x.dtype)


@rule("new_full")
def new_full(x: Any, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None) -> Spec:
    return Spec(counts_in([size]), dtype or x.dtype)


@rule("zeros_like ones_like empty_like rand_like randn_like full_like")
def like(x: Any, fill_value: Any = None, *, dtype: Any = None, device: Any = None) -> Spec:
    return Spec(x.shape, dtype or x.dtype)


@rule("one_hot")
def one_hot(x: Any, num_classes: Any = -1) -> Spec:
    if num_classes == -1:
        raise ShapeError("the number of classes would depend on the data", hint="pass num_classes")
    if x.dtype != torch.int64:
        raise ShapeError(f"expected int64 indices, got {format_dtype(x.dtype)}")
    return Spec((*x.shape, num_classes), torch.int64)


@rule("eye")
def eye(n: Any, m: Any = None, *, dtype: Any = None, device: Any = None) -> Spec:
    return Spec((n, n if m is None else m), dtype or torch.get_default_dtype())


@rule("arange")
def arange(
    start: Any, end: Any = None, step: Any = 1, *, dtype: Any = None, device: Any = None
) -> Any:
    start, end = (0, start) if end is None else (start, end)
    if not all(isinstance(v, int | Dim) for v in (start, end)) or type(step) is not int or step < 1:
        return NotImplemented
    if not at_least(end, start):
        raise ShapeError(f"cannot count up from {start} to {end}")
    return Spec([(end - start + step - 1) // step], dtype or torch.int64)


def _dtype_of(number: Any) -> torch.dtype:
    if isinstance(number, float):
        return torch.get_default_dtype()
    return torch.bool if isinstance(number, bool) else getattr(number, "dtype", torch.int64)
