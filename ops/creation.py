"""Operators that make a tensor from sizes."""

from typing import Any

import torch

from ..shapes.dims import Dim
from ..shapes.errors import ShapeError
from ..shapes.expressions import NamedNumber
from ..shapes.requirements import at_least
from ..shapes.spec import Spec
from .signature import as_sizes
from .table import operators

_EXACT = 1024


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
@operators("linspace", "start end steps dtype device", dtype="same")
@operators("logspace", "start end steps base dtype device", dtype="same")
@operators("hann_window hamming_window tril_indices triu_indices")
def counted(
    start: Any = None, end: Any = None, step: Any = 1, steps: Any = None, dtype: Any = None
) -> Spec | None:
    start, end = (0, start) if end is None else (0 if start is None else start, end)
    if not all(isinstance(v, int | float | NamedNumber) for v in (start, end)):
        return None
    if steps is not None:
        return Spec(as_sizes([steps]), dtype or torch.get_default_dtype())
    bounds = (start, end, step)
    is_floating = any(isinstance(v, float) for v in bounds)
    if is_floating:
        if (dtype and not _is_floating(dtype)) or not all(map(_is_exact, bounds)):
            return None
        start, end, step = (v * _EXACT if isinstance(v, Dim) else int(v * _EXACT) for v in bounds)
    if not all(isinstance(v, int | Dim) for v in (start, end)) or type(step) is not int or step < 1:
        return None
    if not at_least(end, start):
        raise ShapeError(f"cannot count up from {bounds[0]} to {bounds[1]}")
    natural = torch.get_default_dtype() if is_floating else torch.int64
    return Spec([(end - start + step - 1) // step], dtype or natural)


def _is_exact(number: Any) -> bool:
    """True for a size, or a number such as 0.5, which a range can count by without rounding."""
    if isinstance(number, NamedNumber):
        return isinstance(number, Dim)
    return isinstance(number, int | float) and float(number * _EXACT).is_integer()


def _is_floating(dtype: Any) -> bool:
    return dtype is float or getattr(dtype, "is_floating_point", False)


@operators("eye", "n m dtype device", dtype="same")
def eye(n: Any, m: Any = None, dtype: Any = None) -> Spec:
    return Spec(as_sizes((n, n if m is None else m)), dtype or torch.get_default_dtype())


def _dtype_of(value: Any) -> torch.dtype:
    if isinstance(value, NamedNumber):
        value = 0 if isinstance(value, Dim) else 0.0
    if not isinstance(value, Spec | torch.Tensor):
        value = torch.full((), value)
    return value.dtype  # type: ignore[no-any-return]
