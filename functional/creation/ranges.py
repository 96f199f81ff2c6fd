"""Evenly spaced values and grids of them, as NumPy makes them."""

from __future__ import annotations

import math
from typing import Any, Literal, cast, overload

import numpy as np
import torch
from torch import Tensor

from ...shapes.broadcasting import axis_index, broadcast
from ...shapes.errors import ShapeError, format_dtype, format_shape, unknown_name
from ...shapes.spec import Spec
from ...shapes.symbolic import Symbolic
from ..operation import holds_symbolic, operation
from .constants import checked_shape
from .conversion import (
    Device,
    DType,
    as_dtype,
    as_tensor,
    common_device,
    common_dtype,
    floating,
    is_number,
)


def arange(
    start: Any = None,
    stop: Any = None,
    step: Any = None,
    dtype: DType = None,
    *,
    device: Device = None,
) -> Tensor:
    """Count from `start` up to but not including `stop`, or from 0 if only one is given.

    `step` is 1 by default. A range that runs the wrong way is empty, where torch's raises. The
    default dtype follows the arguments, and gradients reach `start` and `step`.

    Examples:
        >>> F.arange(3), F.arange(1, 0, -0.5)
        (tensor([0, 1, 2]), tensor([1.0000, 0.5000]))
    """
    given = [value for value in (start, stop, step) if value is not None]
    if start is None and stop is None:
        raise TypeError("arange: expected a stop")
    natural = common_dtype(*given)
    dtype = as_dtype(dtype) or (
        natural if natural in (torch.bool, floating(natural)) else torch.int64
    )
    device = common_device(*given) if device is None else device
    start, stop = (0, start) if stop is None else (start, stop)
    start, step = 0 if start is None else start, 1 if step is None else step
    if holds_symbolic(given):
        options = {"dtype": dtype, "device": device}
        return cast(Tensor, Symbolic.record(torch.arange, (start, stop, step), options))

    first, last, stride = [_scalar(value) for value in (start, stop, step)]
    count = _count(first, last, stride)
    if dtype == torch.bool:
        if count > 2:
            raise ValueError(f"arange: a bool range holds at most 2 values, but this has {count}")
        return torch.tensor([first != 0, first + stride != 0], device=device)[:count]
    if dtype != floating(dtype):
        if isinstance(first + stride, float):  # NumPy steps by the first two values, truncated.
            first, stride = int(first), int(first + stride) - int(first)
        if count and not _fits_in(dtype, first, first + (count - 1) * stride):
            raise ValueError(f"arange: {format_dtype(dtype)} cannot hold {first} up to {last}")
        return torch.arange(count, device=device).mul(stride).add(first).to(dtype)

    exact = _exact_dtype(device)
    start, step = [as_tensor(value, dtype=exact, device=device) for value in (start, step)]
    return torch.arange(count, dtype=exact, device=device).mul(step).add(start).to(dtype)


def _linspace_shape(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DType = None,
    axis: int = 0,
    *,
    device: Device = None,
) -> Spec | tuple[Spec, Spec]:
    (num,) = checked_shape("linspace", [num])
    ends = broadcast(*[as_tensor(end) for end in (start, stop) if not is_number(end)])
    axis, natural = axis_index(axis, ends, spare=1), floating(common_dtype(start, stop))
    values = Spec((*ends[:axis], num, *ends[axis:]), as_dtype(dtype) or natural)
    return (values, Spec(ends, natural)) if retstep else values


@overload
def linspace(
    start: Any,
    stop: Any,
    num: int = ...,
    endpoint: bool = ...,
    retstep: Literal[False] = ...,
    dtype: DType = ...,
    axis: int = ...,
    *,
    device: Device = ...,
) -> Tensor: ...


@overload
def linspace(
    start: Any,
    stop: Any,
    num: int = ...,
    endpoint: bool = ...,
    retstep: bool = ...,
    dtype: DType = ...,
    axis: int = ...,
    *,
    device: Device = ...,
) -> Any: ...


@operation(_linspace_shape)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DType = None,
    axis: int = 0,
    *,
    device: Device = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Make `num` evenly spaced values from `start` to `stop`.

    Args:
        start: A number, or a tensor of them. Gradients reach it.
        stop: Likewise. It broadcasts with `start`.
        num: How many values.
        endpoint: Whether the last value is `stop`, or one step short of it.
        retstep: Whether to return `(values, step)`.
        dtype: Floating by default, even for integer arguments. An integer dtype rounds down.
        axis: Where the new axis goes, if `start` or `stop` has axes.
        device: By default, that of the arguments.

    Examples:
        >>> F.linspace(0, 1, 4, endpoint=False)
        tensor([0.0000, 0.2500, 0.5000, 0.7500])
    """
    natural = floating(common_dtype(start, stop))
    dtype = as_dtype(dtype) or natural
    device = common_device(start, stop) if device is None else device
    exact = torch.promote_types(_exact_dtype(device), natural)
    start, stop = [as_tensor(value, dtype=exact, device=device) for value in (start, stop)]

    gaps = num - 1 if endpoint else num
    step = (stop - start) / max(gaps, 1)
    values = torch.arange(num, device=device).reshape(num, *[1] * step.ndim) * step + start
    if endpoint and num > 1:
        values[-1] = stop
    if dtype != floating(dtype) and dtype != torch.bool:
        values = values.floor()
    values = values.movedim(0, axis).to(dtype).contiguous()
    return (values, (step if gaps > 0 else step * math.nan).to(natural)) if retstep else values


def meshgrid(
    *vectors: Any,
    indexing: Literal["xy", "ij"] = "xy",
    sparse: bool = False,
    copy: bool = True,
    dtype: DType = None,
    device: Device = None,
) -> tuple[Tensor, ...]:
    """Make a grid of coordinates for each vector. Each keeps its dtype, and is flattened first.

    Args:
        *vectors: The coordinates along each axis.
        indexing: `"ij"` gives the axes in order. `"xy"` swaps the first two, as plots expect.
        sparse: Whether to leave the other axes at size 1, ready to broadcast.
        copy: Whether each grid gets its own memory, or is a view of its vector.
        dtype: A dtype for all the grids.
        device: By default, that of the first tensor.

    Examples:
        >>> x, y = F.meshgrid([1, 2, 3], [4, 5])
        >>> y
        tensor([[4, 4, 4],
                [5, 5, 5]])
    """
    if indexing not in ("xy", "ij"):
        raise unknown_name("indexing", indexing, ("xy", "ij"))
    device = common_device(*vectors) if device is None else device
    lines = [as_tensor(vector, dtype=dtype, device=device).flatten() for vector in vectors]
    order = list(range(len(lines)))
    if indexing == "xy":
        order[:2] = order[:2][::-1]

    grids = []
    for index, line in enumerate(lines):
        grid = line.reshape([line.shape[0] if other == index else 1 for other in order])
        grid = grid if sparse else grid.expand([lines[other].shape[0] for other in order])
        grids.append(grid.clone(memory_format=torch.contiguous_format) if copy else grid)
    return tuple(grids)


def _scalar(value: Any) -> Any:
    if not isinstance(value, (Tensor, np.ndarray, np.generic)):
        return value
    if value.ndim:
        raise ShapeError(f"expected scalars, got shape {format_shape(value.shape)}", who="arange")
    return value.item()


def _count(start: Any, stop: Any, step: Any) -> int:
    if step == 0:
        raise ValueError("arange: step must not be zero")
    if not isinstance(start + stop + step, float):
        return max(0, int(-((start - stop) // step)))
    steps = (stop - start) / step
    if not (math.isfinite(steps) and math.isfinite(step)):
        raise ValueError(f"arange: cannot count from {start} to {stop} in steps of {step}")
    return max(0, math.ceil(steps))


def _fits_in(dtype: torch.dtype, *values: int) -> bool:
    limits = torch.iinfo(dtype)
    return dtype == torch.int64 or all(limits.min <= value <= limits.max for value in values)


def _exact_dtype(device: Device) -> torch.dtype:
    """float64 if the device has it, so that the result is rounded only once, at the end."""
    return torch.float32 if torch.empty(0, device=device).is_mps else torch.float64
