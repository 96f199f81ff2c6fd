"""Flattening, reshaping and joining."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..shapes.broadcasting import axis_index
from ..shapes.dims import Dim, product
from ..shapes.errors import ShapeError, format_shape
from ..shapes.requirements import agree, at_least, divisible
from ..shapes.spec import Spec
from .operation import operation


def reshaped(shape: Sequence[Any], target: Sequence[Any]) -> tuple[Any, ...]:
    """`target` with its -1 worked out, if it holds as many elements as `shape`."""
    known = [size for size in target if isinstance(size, Dim) or size != -1]
    if len(known) < len(target) - 1 or not all(at_least(size, 0) for size in known):
        raise ShapeError(f"{format_shape(target)} may hold one -1, and no other negative size")
    total, part = product(shape), product(known)
    if len(known) == len(target):
        if agree(total, part):
            return tuple(target)
        reason = f"they hold {total} and {part} elements"
    elif divisible(total, part):
        return tuple([total // part if size == -1 else size for size in target])
    else:
        reason = f"{total} elements do not divide by {part}"
    raise ShapeError(f"cannot reshape {format_shape(shape)} to {format_shape(target)}: {reason}")


def flatten_shape(x: Any) -> tuple[Any, ...]:
    if x.ndim < 2:
        raise ShapeError(
            f"expected a batch axis and at least one more, got {format_shape(x.shape)}"
        )
    return (x.shape[0], product(x.shape[1:]))


@operation(flatten_shape)
def flatten(x: Tensor) -> Tensor:
    """Merge every axis but the batch: `(batch, ...)` gives `(batch, features)`.

    Example:
        >>> F.flatten(torch.ones(2, 3, 4)).shape
        torch.Size([2, 12])
    """
    return x.flatten(1)


def reshape_shape(x: Any, shape: Sequence[int]) -> tuple[Any, ...]:
    if x.ndim == 0:
        raise ShapeError("expected a batch axis, got a scalar")
    try:
        return (x.shape[0], *reshaped(x.shape[1:], shape))
    except ShapeError as error:
        fact = f"for each sample of {format_shape(x.shape)}, {error.fact}"
        raise ShapeError(fact, blame=[(x, 1)] if x.ndim == 2 else []) from None


@operation(reshape_shape)
def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape each sample: `(batch, ...)` gives `(batch, *shape)`, so samples never mix.

    Example:
        >>> F.reshape(torch.ones(2, 12), (3, -1)).shape
        torch.Size([2, 3, 4])
    """
    return x.reshape(reshape_shape(x, shape))  # torch cannot work out -1 for an empty batch


def concatenate_shape(tensors: Sequence[Any], dim: int) -> Spec:
    if not isinstance(tensors, (tuple, list)) or not tensors:
        raise TypeError("expected a list of the tensors to join")
    first = tensors[0]
    joined = axis_index(dim, first.shape)
    for x in tensors[1:]:
        if x.ndim != first.ndim:
            raise ShapeError(
                f"{_cannot_join(first, x, dim)}: the ranks are {first.ndim} and {x.ndim}"
            )
        axes = [a for a in range(x.ndim) if a != joined and not agree(first.shape[a], x.shape[a])]
        if axes:
            axis = axes[0]
            only = len(axes) == 1 and first.shape[joined] == x.shape[joined]
            raise ShapeError(
                f"{_cannot_join(first, x, dim)}: axis {axis} is {first.shape[axis]} and {x.shape[axis]}",
                hint=f"make axis {axis} equal, or join along it with dim={axis}" if only else None,
                blame=[(first, axis), (x, axis)],
            )
    size = sum(x.shape[joined] for x in tensors)
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    return Spec((*first.shape[:joined], size, *first.shape[joined + 1 :]), dtype)


@operation(concatenate_shape)
def concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Join tensors along `dim`. Every other axis must agree.

    Example:
        >>> F.concatenate([torch.ones(2, 3), torch.ones(2, 1)], 1).shape
        torch.Size([2, 4])
    """
    return torch.cat(list(tensors), dim)


def _cannot_join(a: Any, b: Any, dim: int) -> str:
    return f"cannot join {format_shape(a.shape)} and {format_shape(b.shape)} along axis {dim}"
