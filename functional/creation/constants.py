"""`empty`, `zeros`, `ones` and `full`, and their `_like` forms."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ...shapes.errors import ShapeError, format_shape
from ...shapes.expressions import NamedNumber
from ..trees.containers import deep_new
from .conversion import NUMERIC, Device, DType, as_dtype, as_tensor, is_tensor_like

Sizes = int | Sequence[int]


def empty(shape: Sizes, dtype: DType = None, *, device: Device = None) -> Tensor:
    """Allocate a tensor and leave its values unset."""
    return torch.empty(checked_shape("empty", shape), dtype=as_dtype(dtype), device=device)


def zeros(shape: Sizes, dtype: DType = None, *, device: Device = None) -> Tensor:
    """Make a tensor of zeros."""
    return torch.zeros(checked_shape("zeros", shape), dtype=as_dtype(dtype), device=device)


def ones(shape: Sizes, dtype: DType = None, *, device: Device = None) -> Tensor:
    """Make a tensor of ones."""
    return torch.ones(checked_shape("ones", shape), dtype=as_dtype(dtype), device=device)


def full(shape: Sizes, fill_value: Any, dtype: DType = None, *, device: Device = None) -> Tensor:
    """Make a tensor filled with a number, or with a tensor that broadcasts to `shape`.

    The default dtype is that of `fill_value`, and gradients reach it.

    Examples:
        >>> F.full((2, 2), [1, 2])
        tensor([[1, 2],
                [1, 2]])
    """
    return _full("full", checked_shape("full", shape), fill_value, dtype, device)


def empty_like(
    tree: Any,
    dtype: DType = None,
    *,
    shape: Sizes | None = None,
    device: Device = None,
) -> Any:
    """As `zeros_like`, with the values left unset."""
    return _like("empty_like", torch.empty_like, tree, dtype, shape, device)


def zeros_like(
    tree: Any,
    dtype: DType = None,
    *,
    shape: Sizes | None = None,
    device: Device = None,
) -> Any:
    """Make zeros like a tensor, or like each leaf of a container.

    A list is a container here, not an array, and a number or array leaf gives a tensor. The dtype,
    shape and device are each leaf's own, unless given.

    Examples:
        >>> F.zeros_like({"w": torch.ones(2), "step": 7})
        {'w': tensor([0., 0.]), 'step': tensor(0)}
    """
    return _like("zeros_like", torch.zeros_like, tree, dtype, shape, device)


def ones_like(
    tree: Any,
    dtype: DType = None,
    *,
    shape: Sizes | None = None,
    device: Device = None,
) -> Any:
    """As `zeros_like`, with ones."""
    return _like("ones_like", torch.ones_like, tree, dtype, shape, device)


def full_like(
    tree: Any,
    fill_value: Any,
    dtype: DType = None,
    *,
    shape: Sizes | None = None,
    device: Device = None,
) -> Any:
    """As `zeros_like`, with `fill_value`, which is cast to each leaf's dtype as in NumPy.

    Examples:
        >>> F.full_like([torch.zeros(2), None], 7)
        [tensor([7., 7.]), None]
    """

    def fill(like: Tensor, **options: Any) -> Tensor:
        if isinstance(fill_value, int | float | complex | NamedNumber):
            return torch.full_like(like, cast(Any, fill_value), **options)
        if not isinstance(like, Tensor):  # A symbol's sizes are not known yet.
            zero = torch.zeros_like(like, **options)
            return zero + as_tensor(fill_value, dtype=zero.dtype)
        place = options.get("device", like.device)
        return _full("full_like", like.shape, fill_value, as_dtype(dtype) or like.dtype, place)

    return _like("full_like", fill, tree, dtype, shape, device)


fulls_like = full_like


def checked_shape(who: str, shape: Sizes) -> tuple[int, ...]:
    """Return `shape` as a tuple, refusing negative sizes. Symbolic sizes pass as they are."""
    is_array = isinstance(shape, (np.ndarray, Tensor)) and shape.ndim > 0
    sizes: Any = shape if is_array or isinstance(shape, Sequence) else [shape]
    checked = tuple([_plain_size(who, size) for size in sizes])
    if any(isinstance(size, int) and size < 0 for size in checked):
        raise ShapeError(f"sizes must not be negative, got {format_shape(checked)}", who=who)
    return checked


def _plain_size(who: str, size: Any) -> Any:
    if size is None or isinstance(size, (float, np.floating, str, tuple, list)):
        raise TypeError(f"{who}: sizes must be integers, got {size!r}")
    return operator.index(size) if isinstance(size, (Tensor, np.integer)) else size


def _full(
    who: str, shape: tuple[int, ...], fill_value: Any, dtype: DType, device: Device
) -> Tensor:
    if type(fill_value) in (bool, int, float, complex) or isinstance(fill_value, NamedNumber):
        return torch.full(shape, cast(Any, fill_value), dtype=as_dtype(dtype), device=device)
    fill = as_tensor(fill_value, dtype=dtype, device=device)
    aligned = zip(reversed(fill.shape), reversed(shape), strict=False)
    if fill.ndim > len(shape) or any(have != 1 and have != want for have, want in aligned):
        fact = f"cannot broadcast fill_value {format_shape(fill.shape)} to {format_shape(shape)}"
        raise ShapeError(fact, who=who)
    return fill.expand(shape).clone(memory_format=torch.contiguous_format)


def _like(
    who: str,
    make: Callable[..., Tensor],
    tree: Any,
    dtype: DType,
    shape: Sizes | None,
    device: Device,
) -> Any:
    given = {"dtype": as_dtype(dtype), "device": device}
    options = {name: value for name, value in given.items() if value is not None}
    sizes = None if shape is None else checked_shape(who, shape)

    def like(leaf: Any) -> Tensor:
        if not (is_tensor_like(leaf) or isinstance(leaf, NUMERIC)):
            raise TypeError(
                f"{who}: expected tensors, arrays or numbers, got {type(leaf).__name__}"
            )
        tensor = as_tensor(leaf)
        return make(tensor if sizes is None else tensor.new_empty(sizes), **options)

    return deep_new(tree, like)
