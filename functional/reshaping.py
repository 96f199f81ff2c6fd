"""Flattening, reshaping, permuting, joining and splitting."""

from __future__ import annotations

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
from .options import positive, reduced_axes, reduced_shape, require_same_shape, require_tensors

MOST_PARTS = 10_000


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

    Examples:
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
    # Raised outside `except` because torch 2.11 cannot compile `raise ShapeError(...) from None`.
    raise ShapeError(fact, blame=[(x, 1)] if x.ndim == 2 else [])


@operation(reshape_shape)
def reshape(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape each sample: `(batch, ...)` gives `(batch, *shape)`, so samples never mix.

    Examples:
        >>> F.reshape(torch.ones(2, 12), (3, -1)).shape
        torch.Size([2, 3, 4])
    """
    return x.reshape(reshape_shape(x, shape))  # torch cannot work out -1 for an empty batch


def permute_shape(x: Any, dims: Sequence[int]) -> tuple[Any, ...]:
    if len(dims) != x.ndim:
        raise ShapeError(
            f"{format_shape(dims)} does not order the {x.ndim} axes of {format_shape(x.shape)}",
            hint="include the batch, which is axis 0" if len(dims) == x.ndim - 1 else None,
        )
    return tuple([x.shape[axis] for axis in reduced_axes(dims, x.shape)])


@operation(permute_shape)
def permute(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Reorder the axes. As in torch, `dims` lists them all, the batch included.

    Examples:
        >>> F.permute(torch.ones(2, 3, 4), (0, 2, 1)).shape
        torch.Size([2, 4, 3])
    """
    return x.permute(*dims)


def squeeze_shape(x: Any, dim: int | Sequence[int]) -> tuple[Any, ...]:
    if dim is None:
        raise TypeError("say which axis to squeeze: without one, a batch of one would vanish too")
    for axis in reduced_axes(dim, x.shape):
        if x.shape[axis] != 1:
            raise ShapeError(
                f"axis {axis} of {format_shape(x.shape)} is {x.shape[axis]}, not 1",
                hint="to drop a longer axis, index it or reduce it",
                blame=[(x, axis)],
            )
    return reduced_shape(x.shape, dim, False)


@operation(squeeze_shape)
def squeeze(x: Tensor, dim: int | Sequence[int]) -> Tensor:
    """Remove one axis of size 1, or several. Unlike in torch, any other size is an error.

    Examples:
        >>> F.squeeze(torch.ones(1, 1), -1).shape
        torch.Size([1])
    """
    return x.squeeze(reduced_axes(dim, x.shape))


def split_shape(x: Any, parts: int | Sequence[int], dim: int) -> tuple[Spec, ...]:
    axis = axis_index(dim, x.shape)
    size, where = x.shape[axis], f"axis {axis} of {format_shape(x.shape)}"
    if isinstance(parts, (tuple, list)):
        if not (parts and all(at_least(part, 0) for part in parts) and agree(sum(parts), size)):
            fact = f"{where} is {size}, so it has no parts of sizes {format_shape(parts)}"
            raise ShapeError(fact, blame=[(x, axis)])
    elif not divisible(size, part_count(positive("parts", parts), x)):
        raise ShapeError(
            f"{where} does not divide into {parts} equal parts",
            hint="list the size of each part",
            blame=[(x, axis)],
        )
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return tuple([Spec((*before, part, *after), x.dtype) for part in _sizes_of(parts, size)])


@operation(split_shape)
def split(x: Tensor, parts: int | Sequence[int], dim: int) -> tuple[Tensor, ...]:
    """Cut `dim` into parts of the given sizes, or, unlike in torch, into that many equal ones.

    Examples:
        >>> F.split(torch.arange(6), 2, 0)
        (tensor([0, 1, 2]), tensor([3, 4, 5]))
    """
    return tuple(x.split_with_sizes(_sizes_of(parts, x.shape[dim]), dim))


def stack_shape(tensors: Sequence[Any], dim: int) -> Spec:
    require_tensors(tensors)
    first = tensors[0]
    shape, dtype = list(first.shape), first.dtype
    for x in tensors[1:]:
        require_same_shape("cannot stack these tensors: they", first, x)
        dtype = dtype if x.dtype == dtype else torch.promote_types(dtype, x.dtype)
    shape.insert(axis_index(dim, shape, spare=1), len(tensors))
    return Spec(shape, dtype)


@operation(stack_shape)
def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Join tensors of one shape along a new axis.

    Examples:
        >>> F.stack([torch.ones(4, 3), torch.ones(4, 3)], 1).shape
        torch.Size([4, 2, 3])
    """
    return torch.stack(list(tensors), dim)


def concatenate_shape(tensors: Sequence[Any], dim: int) -> Spec:
    require_tensors(tensors)
    first = tensors[0]
    joined = axis_index(dim, first.shape)
    shape, dtype = list(first.shape), first.dtype
    for x in tensors[1:]:
        sizes = x.shape
        if len(sizes) != len(shape):
            raise ShapeError(
                f"{_cannot_join(first, x, dim)}: the ranks are {first.ndim} and {x.ndim}"
            )
        for axis, size in enumerate(sizes):
            if axis != joined and size != shape[axis] and not agree(shape[axis], size):
                raise _misaligned(first, x, dim, axis)
        shape[joined] += sizes[joined]
        dtype = dtype if x.dtype == dtype else torch.promote_types(dtype, x.dtype)
    return Spec(shape, dtype)


@operation(concatenate_shape)
def concatenate(tensors: Sequence[Tensor], dim: int) -> Tensor:
    """Join tensors along `dim`. Every other axis must agree.

    Examples:
        >>> F.concatenate([torch.ones(2, 3), torch.ones(2, 1)], 1).shape
        torch.Size([2, 4])
    """
    return torch.cat(list(tensors), dim)


def _cannot_join(a: Any, b: Any, dim: int) -> str:
    return f"cannot join {format_shape(a.shape)} and {format_shape(b.shape)} along axis {dim}"


def _misaligned(a: Any, b: Any, dim: int, axis: int) -> ShapeError:
    others = [i for i in range(a.ndim) if i != axis and not agree(a.shape[i], b.shape[i])]
    return ShapeError(
        f"{_cannot_join(a, b, dim)}: axis {axis} is {a.shape[axis]} and {b.shape[axis]}",
        hint=None if others else f"join along axis {axis} with dim={axis}, or make it equal",
        blame=[(a, axis), (b, axis)],
    )


def _sizes_of(parts: Any, size: Any) -> list[Any]:
    return list(parts) if isinstance(parts, (tuple, list)) else [size // parts] * parts


def part_count(parts: Any, x: Any) -> int:
    """How many parts a split makes. On a symbol each is a node, so there cannot be too many."""
    if isinstance(parts, Dim):
        raise TypeError(
            f"{format_shape(x.shape)} would split into {parts} parts; that must be fixed"
        )
    if parts > MOST_PARTS and isinstance(x, Spec):
        raise ShapeError(f"{format_shape(x.shape)} would split into over {MOST_PARTS:,} parts")
    return int(parts)
