"""Jacobians and Hessians of functions and modules, on `torch.func`."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..creation.conversion import plain
from ..trees.containers import deep_unflatten
from .flat_call import Argnums, FlatCall, Tensors, transformed

# The blocks of a Jacobian, as [output leaf][primal], and the aux tensors.
Blocks = tuple[Sequence[Sequence[Tensor]], Tensors]


def jacrev(
    fn: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """Make a function that returns the Jacobian of `fn`, row by row: best for few outputs.

    A Jacobian has the output's shape followed by the input's. With containers it is nested as
    `[output][argument]`. Every entry sees the same dropout masks.

    Args:
        fn: A function or a module.
        argnums: As in `grad`.
        has_aux: Whether `fn` returns `(output, aux)`. The result is then `(jacobian, aux)`.
        chunk_size: How many rows to compute at once, which bounds memory. By default, all.

    Examples:
        >>> F.jacrev(lambda x: x**3)(torch.tensor([1.0, 2.0]))
        tensor([[ 3.,  0.],
                [ 0., 12.]])
    """
    return _jacobian("jacrev", _by_rows, fn, argnums, has_aux, chunk_size)


def jacfwd(
    fn: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """As `jacrev`, column by column: best for few inputs. `chunk_size` counts columns.

    Examples:
        >>> F.jacfwd(nn.Linear(2, 5))(torch.ones(2)).shape
        torch.Size([5, 2])
    """
    return _jacobian("jacfwd", _by_columns, fn, argnums, has_aux, chunk_size)


def hessian(
    fn: Callable[..., Any],
    argnums: Argnums = 0,
    has_aux: bool = False,
    *,
    chunk_size: int | None = None,
) -> Callable[..., Any]:
    """As `jacrev`, for second derivatives, nested as `[output][argument][argument]`.

    Examples:
        >>> F.hessian(lambda x: x[0] ** 2 * x[1])(torch.tensor([1.0, 2.0]))
        tensor([[4., 2.],
                [2., 0.]])
    """
    first = _jacobian("hessian", _by_rows, fn, argnums, has_aux, chunk_size)
    second = _jacobian("hessian", _by_columns, first, argnums, has_aux, chunk_size)
    return transformed("hessian", fn, second)


def _jacobian(
    who: str,
    compute: Callable[[FlatCall, int | None], Blocks],
    fn: Callable[..., Any],
    argnums: Argnums,
    has_aux: bool,
    chunk_size: int | None,
) -> Callable[..., Any]:
    chunk_size = plain(chunk_size)
    if chunk_size is not None and not (isinstance(chunk_size, int) and chunk_size > 0):
        raise ValueError(f"{who}: chunk_size must be a positive integer, got {chunk_size!r}")

    def jacobian(*args: Any, **kwargs: Any) -> Any:
        call = FlatCall(who, fn, args, kwargs, argnums, has_aux)
        call.check_real("arguments", call.primals)
        blocks, aux_tensors = compute(call, chunk_size)
        result = deep_unflatten(call.output_structure, [call.per_argument(row) for row in blocks])
        return (result, call.output_and_aux(aux_tensors)[1]) if has_aux else result

    return transformed(who, fn, jacobian)


def _by_rows(call: FlatCall, chunk_size: int | None) -> Blocks:
    outputs, pullback, aux_tensors = call.pull()
    call.check_real("outputs", outputs)
    chunks = [torch.vmap(pullback)(_basis(outputs, *span)) for span in _spans(outputs, chunk_size)]
    columns = [_cut(parts, outputs, 0) for parts in zip(*chunks, strict=True)]
    return list(zip(*columns, strict=True)), aux_tensors


def _by_columns(call: FlatCall, chunk_size: int | None) -> Blocks:
    spans = _spans(call.primals, chunk_size)
    # Batching on the last axis would save a move, but vmap then mis-sizes constant outputs.
    out_dims: Any = (0, None)
    push = torch.vmap(call.pushforward(), out_dims=out_dims, randomness="same")
    chunks = []
    for index, span in enumerate(spans):
        # Uncompiled, each chunk runs the function again, and must draw the same random numbers.
        again = index < len(spans) - 1 and not torch.compiler.is_compiling()
        with _fork_rng(call.primals) if again else contextlib.nullcontext():
            chunk, aux_tensors = push(_basis(call.primals, *span))
        chunks.append([part.movedim(0, -1) for part in chunk])
    return [_cut(parts, call.primals, -1) for parts in zip(*chunks, strict=True)], aux_tensors


def _spans(tensors: Tensors, chunk_size: int | None) -> list[tuple[int, int]]:
    """Divide the elements of all `tensors` into chunks. `vmap` needs at least one element."""
    total = max(1, sum([tensor.numel() for tensor in tensors]))
    if chunk_size is None:
        return [(0, total)]
    return list(itertools.pairwise([*range(0, total, chunk_size), total]))


def _basis(tensors: Tensors, start: int, stop: int) -> Tensors:
    """Rows `start:stop` of the identity matrix over all elements, split to match `tensors`."""
    parts, offset = [], 0
    for tensor in tensors:
        rows = torch.arange(start - offset, stop - offset, device=tensor.device)
        hot = rows.unsqueeze(1) == torch.arange(tensor.numel(), device=tensor.device)
        parts.append(hot.to(tensor.dtype).reshape(stop - start, *tensor.shape))
        offset += tensor.numel()
    return tuple(parts)


def _cut(chunks: Sequence[Tensor], tensors: Tensors, dim: int) -> list[Tensor]:
    """Join chunks along the first or last axis, then cut that axis into the shapes of `tensors`."""
    whole = chunks[0] if len(chunks) == 1 else torch.cat(list(chunks), dim)
    blocks, offset = [], 0
    for tensor in tensors:
        shape = whole.shape[:-1] + tensor.shape if dim else tensor.shape + whole.shape[1:]
        blocks.append(whole.narrow(dim, offset, tensor.numel()).reshape(shape))
        offset += tensor.numel()
    return blocks


def _fork_rng(tensors: Tensors) -> contextlib.AbstractContextManager[None]:
    devices = list({t.device for t in tensors if t.device.type not in ("cpu", "meta")})
    return torch.random.fork_rng(devices, device_type=devices[0].type if devices else "cpu")
