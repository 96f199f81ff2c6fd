"""Operations that rearrange, join and split axes."""

from typing import Any

import torch

from ...functional.reshaping import concatenate_shape, reshaped
from ...shapes.broadcasting import axis_index
from ...shapes.dims import Dim, product
from ...shapes.errors import ShapeError, format_shape
from ...shapes.requirements import agree, divisible
from ...shapes.spec import Spec
from .table import Shape, axes_in, counts_in, replaced, rule, sizes_in

MOST_PARTS = 10_000


@rule("reshape view")
def reshape(x: Any, *sizes: Any, shape: Any = None) -> Any:
    if sizes and isinstance(sizes[0], torch.dtype):
        return NotImplemented
    return reshaped(x.shape, sizes_in(sizes if shape is None else [shape]))


@rule("reshape_as view_as")
def reshape_as(x: Any, other: Any) -> Shape:
    return reshaped(x.shape, other.shape)


@rule("flatten")
def flatten(x: Any, start_dim: int = 0, end_dim: int = -1) -> Shape:
    shape = x.shape or (1,)
    start, end = axis_index(start_dim, shape), axis_index(end_dim, shape) + 1
    if start >= end:
        raise ShapeError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return (*shape[:start], product(shape[start:end]), *shape[end:])


@rule("unflatten")
def unflatten(x: Any, dim: int, sizes: Any) -> Shape:
    axis = axis_index(dim, x.shape)
    return replaced(x.shape, axis, *reshaped(x.shape[axis : axis + 1], sizes_in([sizes])))


@rule("permute")
def permute(x: Any, *order: Any, dims: Any = None) -> Shape:
    axes = axes_in(sizes_in(order if dims is None else [dims]), x.shape)
    if len(axes) != x.ndim:
        raise ShapeError(f"{format_shape(x.shape)} has {x.ndim} axes, but {len(axes)} were ordered")
    return tuple(x.shape[axis] for axis in axes)


@rule("transpose swapaxes swapdims")
def transpose(x: Any, dim0: int, dim1: int) -> Shape:
    a, b = axis_index(dim0, x.shape), axis_index(dim1, x.shape)
    return replaced(replaced(x.shape, a, x.shape[b]), b, x.shape[a])


@rule("t")
def t(x: Any) -> Any:
    return tuple(reversed(x.shape)) if x.ndim <= 2 else NotImplemented


@rule("movedim moveaxis")
def movedim(x: Any, source: Any, destination: Any) -> Any:
    if not isinstance(source, int):
        return NotImplemented
    shape = list(x.shape)
    shape.insert(axis_index(destination, x.shape), shape.pop(axis_index(source, x.shape)))
    return tuple(shape)


@rule("flip")
def flip(x: Any, *axes: Any, dims: Any = None) -> Shape:
    axes_in(sizes_in(axes if dims is None else [dims]), x.shape)
    return tuple(x.shape)


@rule("unsqueeze")
def unsqueeze(x: Any, dim: int) -> Shape:
    axis = axis_index(dim, x.shape, spare=1)
    return (*x.shape[:axis], 1, *x.shape[axis:])


@rule("squeeze")
def squeeze(x: Any, dim: Any = None) -> Shape:
    axes = range(x.ndim) if dim is None else axes_in(dim, x.shape)
    for axis in axes:
        if isinstance(x.shape[axis], Dim):
            raise ShapeError(
                f"the rank of {format_shape(x.shape)} would depend on whether {x.shape[axis]} is 1",
                hint="name the axis of size 1 to remove, as in .squeeze(-1)",
            )
    return tuple(size for axis, size in enumerate(x.shape) if axis not in axes or size != 1)


@rule("expand broadcast_to")
def expand(x: Any, *size: Any) -> Shape:
    sizes = counts_in(size, least=-1)
    spare = len(sizes) - x.ndim
    pairs = list(zip(x.shape, sizes[max(spare, 0) :], strict=False))
    if (
        spare < 0
        or -1 in sizes[:spare]
        or not all(a == 1 or b == -1 or agree(a, b) for a, b in pairs)
    ):
        raise ShapeError(f"cannot expand {format_shape(x.shape)} to {format_shape(sizes)}")
    return (*sizes[:spare], *(a if b == -1 else b for a, b in pairs))


@rule("expand_as")
def expand_as(x: Any, other: Any) -> Shape:
    return expand(x, other.shape)


@rule("repeat")
def repeat(x: Any, *size: Any) -> Shape:
    times = counts_in(size)
    if len(times) < x.ndim:
        raise ShapeError(f"{format_shape(x.shape)} needs {x.ndim} repeat counts, got {len(times)}")
    padded = (1,) * (len(times) - x.ndim) + tuple(x.shape)
    return tuple(size * count for size, count in zip(padded, times, strict=True))


@rule("repeat_interleave")
def repeat_interleave(x: Any, repeats: Any, dim: int) -> Any:
    if not isinstance(repeats, int | Dim) or dim is None:
        return NotImplemented
    axis = axis_index(dim, x.shape)
    return replaced(x.shape, axis, x.shape[axis] * repeats)


@rule("cat concat concatenate")
def cat(tensors: Any, dim: int = 0) -> Spec:
    return concatenate_shape(tensors, dim)


@rule("stack")
def stack(tensors: Any, dim: int = 0) -> Spec:
    first = tensors[0]
    for x in tensors:
        if x.ndim != first.ndim or not all(map(agree, x.shape, first.shape)):
            pairs = enumerate(zip(first.shape, x.shape, strict=False))
            axis = next((axis for axis, (a, b) in pairs if a != b), None)
            raise ShapeError(
                f"cannot stack {format_shape(first.shape)} with {format_shape(x.shape)}",
                blame=[] if axis is None else [(first, axis), (x, axis)],
            )
    return concatenate_shape([Spec(unsqueeze(x, dim), x.dtype) for x in tensors], dim)


@rule("split")
def split(x: Any, split_size: Any, dim: int = 0) -> tuple[Spec, ...]:
    axis = axis_index(dim, x.shape)
    size, parts = x.shape[axis], split_size
    if isinstance(parts, tuple | list):
        if not agree(sum(counts_in([parts])), size):
            raise ShapeError(
                f"parts {format_shape(parts)} add up to {sum(parts)}, but axis {axis} of "
                f"{format_shape(x.shape)} is {size}",
                blame=[(x, axis)],
            )
    else:
        whole = _count(size // split_size, x)
        parts = [split_size] * whole + [size - whole * split_size] * (size != whole * split_size)
    return tuple(Spec(replaced(x.shape, axis, part), x.dtype) for part in parts or [0])


@rule("chunk")
def chunk(x: Any, chunks: int, dim: int = 0) -> Any:
    size, chunks = x.shape[axis_index(dim, x.shape)], _count(chunks, x)
    if isinstance(size, int):
        return split(x, -(-size // chunks) or [0] * chunks, dim)
    if not divisible(size, chunks):
        raise ShapeError(f"{size} does not divide into {chunks} equal chunks; use split")
    return split(x, [size // chunks] * chunks, dim)


@rule("unbind")
def unbind(x: Any, dim: int = 0) -> list[Spec] | tuple[Spec, ...]:
    axis = axis_index(dim, x.shape)
    return (
        tuple(Spec(replaced(x.shape, axis), x.dtype) for _ in range(_count(x.shape[axis], x))) or []
    )


def _count(parts: Any, x: Any) -> int:
    if isinstance(parts, Dim):
        raise TypeError(
            f"{format_shape(x.shape)} would split into {parts} parts; that must be fixed"
        )
    if parts > MOST_PARTS:
        raise ShapeError(f"{format_shape(x.shape)} would split into over {MOST_PARTS:,} parts")
    return int(parts)
