"""Operators that rearrange, repeat, join and split axes."""

from collections.abc import Sequence
from typing import Any

import torch

from ..functional.reshaping import concatenate_shape, part_count, reshaped, stack_shape
from ..shapes.dims import Dim, data_dependent_names, product
from ..shapes.errors import ShapeError, format_dtype, format_shape
from ..shapes.requirements import Requirement, agree, divisible, note
from ..shapes.spec import Spec
from .selection import is_composing, total_of
from .signature import (
    New,
    Removal,
    Repeated,
    Resized,
    Role,
    Signature,
    as_sizes,
    axes_of,
    axis_of,
    replacing,
    unary,
)
from .table import operators

# A reshape cuts across axes, so no labels describe it. These rules give the shape alone.


@operators("reshape view", "input *shape|size", dtype="same")
@operators("reshape_as view_as", "input other", dtype="same")
@operators("ravel", "input shape=-1", dtype="same")
@operators("atleast_1d atleast_2d atleast_3d", "input")
def reshape(input: Any, shape: Any = (), other: Any = None) -> Spec | None:
    if isinstance(shape, tuple) and any(isinstance(size, torch.dtype) for size in shape):
        return None
    sizes = as_sizes(shape if other is None else other.shape, least=None)
    if -1 not in sizes and data_dependent_names(sizes) != data_dependent_names(input.shape):
        # The call states a size that depends on values, so only the data can contradict it.
        note(Requirement(product(input.shape), "==", product(as_sizes(sizes))))
        return Spec(sizes, input.dtype)
    return Spec(reshaped(input.shape, sizes), input.dtype)


@operators("flatten", "input start_dim end_dim", dtype="same")
def flatten(input: Any, start_dim: int = 0, end_dim: int = -1) -> Spec:
    shape, start, end = input.shape, axis_of(start_dim, input), axis_of(end_dim, input) + 1
    if start >= end:
        raise ShapeError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return Spec((*shape[:start], product(shape[start:end]), *shape[end:]), input.dtype)


@operators("unflatten", "input dim sizes", dtype="same")
def unflatten(input: Any, dim: int, sizes: Any) -> Spec:
    shape, axis = input.shape, _cut_axis(dim, input)
    parts = reshaped(shape[axis : axis + 1], as_sizes(sizes, least=None))
    return Spec((*shape[:axis], *parts, *shape[axis + 1 :]), input.dtype)


@operators("squeeze", "input *dim", dtype="same")
def squeeze(input: Any, dim: Any = None) -> Spec:
    shape = input.shape
    axes = range(input.ndim) if dim in (None, (None,)) else axes_of(dim, input)
    for size in (size for axis, size in enumerate(shape) if axis in axes):
        if isinstance(size, Dim):
            raise ShapeError(
                f"the rank of {format_shape(shape)} would depend on whether {size} is 1",
                hint="name the axis of size 1 to remove, as in .squeeze(-1)",
            )
    return Spec([n for axis, n in enumerate(shape) if axis not in axes or n != 1], input.dtype)


@operators("unsqueeze", "input dim", dtype="same")
def unsqueeze(input: Any, dim: int) -> Signature:
    axis = axis_of(dim, input, spare=1)
    return unary(input, [*range(axis), New(1, Role.INSERTED), *range(axis, input.ndim)])


@operators("permute", "input *dims", dtype="same")
@operators("T H", "input")
def permute(input: Any, dims: Any = None) -> Signature:
    axes = range(input.ndim)[::-1] if dims is None else axes_of(dims, input)
    if len(axes) != input.ndim:
        shape = format_shape(input.shape)
        raise ShapeError(f"{shape} has {input.ndim} axes, but {len(axes)} were ordered")
    return unary(input, axes)


@operators("t", "input", dtype="same")
def t(input: Any) -> Signature | None:
    return permute(input) if input.ndim <= 2 else None


@operators("transpose|swapaxes|swapdims", "input dim0|axis0 dim1|axis1", dtype="same")
@operators("mT mH adjoint", "input dim0=-2 dim1=-1")
def transpose(input: Any, dim0: int, dim1: int) -> Signature:
    a, b = axis_of(dim0, input), axis_of(dim1, input)
    return unary(input, [{a: b, b: a}.get(axis, axis) for axis in range(input.ndim)])


@operators("movedim|moveaxis", "input source destination", dtype="same")
def movedim(input: Any, source: Any, destination: Any) -> Signature:
    sources, places = axes_of(source, input), axes_of(destination, input)
    if len(sources) != len(places):
        raise ShapeError(f"cannot move the axes {source} to the places {destination}")
    order = [axis for axis in range(input.ndim) if axis not in sources]
    for place, axis in sorted(zip(places, sources, strict=True)):
        order.insert(place, axis)
    return unary(input, order[: input.ndim])


@operators("expand broadcast_to", "input *size|shape", dtype="same")
@operators("expand_as", "input other", dtype="same")
def expand(input: Any, size: Any = (), other: Any = None) -> Signature:
    sizes = as_sizes(size if other is None else other.shape, least=-1)
    spare = len(sizes) - input.ndim
    pairs = list(zip(input.shape, sizes[max(spare, 0) :], strict=False))
    fit = all(old == 1 or new == -1 or agree(old, new) for old, new in pairs)
    if spare < 0 or -1 in sizes[:spare] or not fit:
        raise ShapeError(f"cannot expand {format_shape(input.shape)} to {format_shape(sizes)}")
    return _copies(input, [*sizes[:spare], *(old if new == -1 else new for old, new in pairs)])


@operators("repeat", "input *times|repeats", dtype="same")
@operators("tile", "input *times|dims pad=True", dtype="same")
def repeat(input: Any, times: Any, pad: bool = False) -> Signature:
    times = as_sizes(times)
    if len(times) < input.ndim and not pad:
        given = format_shape(input.shape)
        raise ShapeError(f"{given} needs {input.ndim} repeat counts, got {len(times)}")
    rank = max(len(times), input.ndim)
    shape, times = ((1,) * (rank - len(each)) + tuple(each) for each in (input.shape, times))
    return _copies(input, [size * count for size, count in zip(shape, times, strict=True)])


def _copies(x: Any, sizes: Sequence[Any]) -> Signature:
    spare = len(sizes) - x.ndim
    new = [New(size, Role.INSERTED) for size in sizes[:spare]]
    return unary(x, [*new, *(Repeated(axis, size) for axis, size in enumerate(sizes[spare:]))])


@operators("repeat_interleave", "input repeats dim", dtype="same")
def repeat_interleave(input: Any, repeats: Any, dim: int | None = None) -> Signature | None:
    if not input.ndim or (dim is None and input.ndim > 1):
        return None
    axis = axis_of(dim or 0, input)
    if isinstance(repeats, int | Dim):
        size = input.shape[axis] * as_sizes(repeats)[0]
    elif not (hasattr(repeats, "shape") and is_composing([input, repeats])):
        return None
    elif repeats.ndim > 1 or repeats.dtype not in (torch.int64, torch.int32):
        got = f"{format_dtype(repeats.dtype)} {format_shape(repeats.shape)}"
        raise ShapeError(f"the repeats must be a vector of integers, got {got}")
    elif tuple(repeats.shape) in ((), (1,)):
        size = input.shape[axis] * total_of(repeats, "sum")
    else:
        Signature([(input, range(input.ndim)), (repeats, [axis])], exact=[axis]).sizes()
        size = total_of(repeats, "sum")
    return unary(input, replacing(input, axis, Repeated(axis, size, interleaved=True)))


@operators("cat|concat|concatenate", "tensors dim", dtype="same")
def cat(tensors: Any, dim: int = 0) -> Spec:
    return concatenate_shape(tensors, dim)


@operators("stack", "tensors dim", dtype="same")
def stack(tensors: Any, dim: int = 0) -> Spec:
    return stack_shape(tensors, dim)


_SPLIT: Any = {"dtype": "same", "removal": Removal.SELECTED}


@operators("split split_with_sizes", "input size|split_size|split_sizes dim", **_SPLIT)
def split(input: Any, size: Any, dim: int = 0) -> Signature:
    axis = _cut_axis(dim, input)
    total, sizes = input.shape[axis], as_sizes(size)
    if not isinstance(size, Sequence):
        (size,) = as_sizes(size, least=1)
        whole = part_count(total // size, input)
        sizes = (size,) * whole + (total - whole * size,) * (total != whole * size)
    elif not agree(sum(sizes), total):
        raise ShapeError(
            f"parts {format_shape(sizes)} add up to {sum(sizes)}, but axis {axis} of "
            f"{format_shape(input.shape)} is {total}",
            blame=[(input, axis)],
        )
    return unary(input, parts=[replacing(input, axis, Resized(axis, n)) for n in sizes or [0]])


@operators("chunk", "input chunks dim", **_SPLIT)
def chunk(input: Any, chunks: int, dim: int = 0) -> Signature:
    size, chunks = (
        input.shape[_cut_axis(dim, input)],
        part_count(as_sizes(chunks, least=1)[0], input),
    )
    if isinstance(size, int):
        return split(input, -(-size // chunks) or [0] * chunks, dim)
    if not divisible(size, chunks):
        raise ShapeError(f"{size} does not divide into {chunks} equal chunks; use split")
    return split(input, [size // chunks] * chunks, dim)


@operators("unbind", "input dim", dtype="same", removal=Removal.PICKED)
def unbind(input: Any, dim: int = 0) -> Signature:
    axis = _cut_axis(dim, input)
    return unary(input, parts=[replacing(input, axis)] * part_count(input.shape[axis], input))


@operators("tensor_split hsplit vsplit narrow glu diff pad", "input", removal=Removal.SELECTED)
def resize(input: Any) -> Signature:
    return unary(input, [Resized(axis) for axis in range(input.ndim)])


@operators("unfold", "input dim|dimension|kernel_size size step")
def unfold(input: Any, dim: Any, dilation: Any = None) -> Signature | None:
    if dilation is not None:  # the function, which is im2col. The method cuts windows.
        return unary(input, [*range(input.ndim - 3), New(), New()])
    axis = axis_of(dim, input)
    return unary(input, [*replacing(input, axis, Resized(axis))[: input.ndim], New()])


def _cut_axis(dim: Any, x: Any) -> int:
    if x.ndim == 0:
        raise ShapeError("a scalar has no axis to split")
    return axis_of(dim, x)
