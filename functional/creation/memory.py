"""Copies, views of raw buffers, and other tensors made for their layout in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from ...shapes.errors import ShapeError, format_dtype, format_shape
from ..options import Dims, reduced_axes, reduced_shape
from .constants import Sizes, checked_shape
from .conversion import Device, DType, as_dtype, as_tensor, plain


def copy(a: Any, dtype: DType = None, *, device: Device = None) -> Tensor:
    """Copy `a` into new, contiguous memory. Gradients flow through the copy."""
    return as_tensor(a, dtype=dtype, device=device).clone(memory_format=torch.contiguous_format)


def as_contiguous(a: Any, dtype: DType = None, *, device: Device = None) -> Tensor:
    """Return `a` as a contiguous tensor, copying only if its layout, dtype or device must change.

    Examples:
        >>> x = torch.ones(2, 3)
        >>> F.as_contiguous(x) is x, F.as_contiguous(x.T).stride()
        (True, (2, 1))
    """
    return as_tensor(a, dtype=dtype, device=device).contiguous()


def ascontiguousarray(a: Any, dtype: DType = None, *, device: Device = None) -> Tensor:
    """As `as_contiguous`, except that a scalar gets shape `(1,)`, as in NumPy."""
    tensor = as_contiguous(a, dtype, device=device)
    return tensor.unsqueeze(0) if tensor.ndim == 0 else tensor


def required_bytes(
    shape: Sizes, dtype: DType = None, *, strides: Sequence[int] | None = None, offset: int = 0
) -> int:
    """Say how long a buffer must be for `from_data` to view it with these arguments.

    Examples:
        >>> F.required_bytes((2, 3), torch.float32, strides=(16, 4), offset=8)
        36
    """
    dtype = as_dtype(dtype) or torch.get_default_dtype()
    return offset + _layout("required_bytes", shape, dtype, strides, offset)[2]


def from_data(
    buffer: Any,
    shape: Sizes,
    dtype: DType = None,
    *,
    strides: Sequence[int] | None = None,
    offset: int = 0,
    device: Device = None,
) -> Tensor:
    """View a buffer's bytes as a tensor, so that writing to one changes the other.

    torch has no read-only tensors, so a read-only buffer such as `bytes` is copied.

    Args:
        buffer: A contiguous tensor, array, `bytearray`, `mmap` or other buffer. Gradients reach a
            tensor that is viewed in its own dtype.
        shape: The view's shape. It must not reach outside the buffer.
        dtype: How to read the bytes. By default the buffer's own, which is uint8 for raw bytes.
        strides: The step along each axis, in bytes: a multiple of the item size, and not negative.
            By default the view is contiguous.
        offset: How many bytes to skip.
        device: Where to copy the result, if not where the buffer is.

    Examples:
        >>> F.from_data(bytearray(range(8)), (2, 2), strides=(4, 2), offset=1)
        tensor([[1, 3],
                [5, 7]], dtype=torch.uint8)
    """
    # The array holds the memoryview, which keeps the buffer from being resized or closed.
    source = buffer if isinstance(buffer, Tensor) else np.asarray(memoryview(buffer))
    if not (source.is_contiguous() if isinstance(source, Tensor) else source.flags.c_contiguous):
        raise ValueError("from_data: the buffer must be contiguous; pass as_contiguous(buffer)")
    dtype = cast(torch.dtype, as_dtype(source.dtype if dtype is None else dtype))
    length = math.prod(source.shape) * source.itemsize

    sizes, steps, span = _layout("from_data", shape, dtype, strides, offset)
    if offset + span > length:
        raise ValueError(
            f"from_data: {format_dtype(dtype)} of shape {format_shape(sizes)} at offset {offset} "
            f"needs {offset + span} bytes, but the buffer has {length}"
        )
    view = _items(source, dtype, offset, span).as_strided(sizes, steps)
    return as_tensor(view, device=device)


def empty_reduced(
    shape: Sizes | Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType = None,
    device: Device = None,
) -> Tensor:
    """Allocate a tensor for a reduction's result. With `keepdim`, reduced axes have stride 0.

    Args:
        shape: The shape to be reduced, or a tensor, which also gives the default dtype and device.
        dim: The axes to reduce: `None` for all, `()` for none.
        keepdim: Whether reduced axes stay, with size 1.
        dtype: The result's dtype.
        device: The result's device.

    Examples:
        >>> result = F.empty_reduced((2, 3, 4), 1, keepdim=True)
        >>> result.shape, result.stride()
        (torch.Size([2, 1, 4]), (4, 0, 1))
    """
    allocate = shape.new_empty if isinstance(shape, Tensor) else torch.empty
    sizes = checked_shape("empty_reduced", shape.shape if isinstance(shape, Tensor) else shape)
    try:
        axes = reduced_axes(dim, sizes)
    except ShapeError as error:
        error.within("empty_reduced")
        raise
    result = allocate(reduced_shape(sizes, dim, keepdim), dtype=as_dtype(dtype), device=device)
    if not keepdim:
        return result
    strides = [0 if axis in axes else stride for axis, stride in enumerate(result.stride())]
    return result.as_strided(result.shape, strides)


def _layout(
    who: str, shape: Sizes, dtype: torch.dtype, strides: Sequence[int] | None, offset: int
) -> tuple[tuple[int, ...], list[int], int]:
    """The sizes, the strides in items, and how many bytes they span."""
    sizes, item = checked_shape(who, shape), dtype.itemsize
    if not isinstance(plain(offset), int):
        raise TypeError(f"{who}: offset must be a whole number of bytes, got {offset!r}")
    if offset < 0:
        raise ValueError(f"{who}: offset must not be negative, got {offset}")
    if strides is None:
        strides = [item * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    got = format_shape(strides)
    if len(strides) != len(sizes):
        raise ValueError(
            f"{who}: expected a stride for each axis of {format_shape(sizes)}, got {got}"
        )
    if any(stride < 0 for stride in strides):
        raise ValueError(f"{who}: strides must not be negative, got {got}")
    if any(stride % item for stride in strides):
        fact = f"strides are in bytes, and must be multiples of {item} for {format_dtype(dtype)}"
        raise ValueError(f"{who}: {fact}, got {got}")
    steps = [int(stride) // item for stride in strides]
    last = sum((size - 1) * step for size, step in zip(sizes, steps, strict=True))
    return sizes, steps, 0 if 0 in sizes else (last + 1) * item


def _items(source: Any, dtype: torch.dtype, offset: int, span: int) -> Tensor:
    """`span` bytes of a tensor or array, from `offset`, as a vector of `dtype`."""
    if span == 0:
        return torch.empty(0, dtype=dtype, device=getattr(source, "device", "cpu"))
    if not isinstance(source, Tensor):
        raw = source.reshape(-1).view(np.uint8)[offset : offset + span]
        return torch.frombuffer(raw if raw.flags.writeable else raw.copy(), dtype=dtype)
    item = dtype.itemsize
    if (source.storage_offset() * source.itemsize + offset) % item:
        raise ValueError(f"from_data: offset {offset} is not aligned to the item size, {item}")
    if dtype == source.dtype:
        return source.flatten()[offset // item : (offset + span) // item]
    return source.flatten().view(torch.uint8)[offset : offset + span].view(dtype)
