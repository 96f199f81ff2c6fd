"""The attention cache of fixed size: `(keys, values, length)`, where `length` is a tensor.

In eager mode on the CPU, `length` is read and the cache is sliced. Anywhere else a read would wait
for the device or break the graph, so the slots past `length` are masked.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ...shapes.eager import is_eager_on_cpu
from ...shapes.errors import ShapeError, format_dtype, format_shape
from ...shapes.spec import Spec
from ...shapes.torch_internals import assert_async
from ..nonfinite import norm


def check_count(what: str, count: Any) -> None:
    """Check that `count` is an integer tensor with no axes."""
    if not isinstance(count, (Tensor, Spec)):
        raise TypeError(f"{what} is a tensor, such as torch.tensor(0), not {type(count).__name__}")
    if count.ndim or count.dtype not in (torch.int64, torch.int32):
        raise ShapeError(
            f"expected {what} to be one integer for the whole batch, with no axes; "
            f"got {format_dtype(count.dtype)} {format_shape(count.shape)}",
            hint="give each sample its own numbering with positions=, and its padding with mask=",
        )


def read(count: Any) -> Any:
    """A tensor's value as an `int` if reading it is free. Anything else is returned as it is."""
    return count.item() if type(count) is Tensor and is_eager_on_cpu(count) else count


def with_room(length: Tensor, added: int, capacity: int) -> int | Tensor:
    """`read(length)`, after checking that `added` more positions fit in the cache."""
    used: int | Tensor = read(length)
    if isinstance(used, Tensor):
        fits = (used >= 0) & (used <= capacity - added)
        assert_async(fits, "the cache is full, or its length is negative")
    elif used < 0:
        raise ShapeError(f"a cache's length cannot be negative; got {used}")
    elif used + added > capacity:
        raise ShapeError(
            f"the cache is full: it has room for {capacity} positions, and needs {used + added}",
            hint="allocate it for the prompt and all that will be generated",
        )
    return used


def slots(start: int | Tensor, count: int, capacity: int, device: torch.device) -> Tensor:
    """`count` indices from `start`, kept in range so that only `with_room` reports an overflow."""
    return (torch.arange(count, device=device) + start).clamp(0, capacity - 1)


def write(cache: Sequence[Tensor], key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Write after the positions in use, in place. Only the length that it returns is new."""
    keys, values, length = cache
    if keys is values:
        raise ValueError("a preallocated cache is written in place, so it needs two tensors")
    added, capacity = key.shape[2], keys.shape[2]
    start = with_room(length, added, capacity)
    if isinstance(start, Tensor):
        index = slots(start, added, capacity, keys.device)
        keys.index_copy_(2, index, key.to(keys.dtype))
        values.index_copy_(2, index, value.to(values.dtype))
        return keys, values, length + added
    keys.narrow(2, start, added).copy_(key)
    values.narrow(2, start, added).copy_(value)
    return keys, values, length.new_full((), start + added)


def used_mask(length: Tensor, queries: int, key: Tensor, causal: bool) -> Tensor:
    """`(1, 1, query or 1, key)`: True at the slots in use, up to each query's own if `causal`."""
    index = torch.arange(key.shape[2], device=key.device).reshape(1, 1, 1, -1)
    if causal and queries != 1:
        index = index + torch.arange(queries - 1, -1, -1, device=key.device)[:, None]
    return index < length


def attend_in_one_pass(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """Attention for a few queries, as sums that the compiler fuses, so that it copies no key.

    Unlike a matrix product, these can leave out a hidden value that is not finite.
    """
    wide = query.to(torch.promote_types(query.dtype, torch.float32))
    scores = (wide[:, :, :, None] * key[:, :, None]).sum(-1)
    scores = scores * (query.shape[3] ** -0.5 if scale is None else scale)
    if mask.dtype != torch.bool:
        scores, mask = scores + mask, mask != -torch.inf
    weights = torch.where(mask, scores, -torch.inf).softmax(-1)
    terms = torch.where(mask[..., None], weights[..., None] * value[:, :, None], 0)
    return terms.sum(3).to(query.dtype)


def clear_hidden(key: Tensor, value: Tensor, mask: Tensor) -> None:
    """Zero in place the slots that one query's `mask` hides, unless they are finite."""
    hidden = ~mask if mask.dtype == torch.bool else mask == -torch.inf
    for x in (key, value):
        x.masked_fill_(hidden.mT & ~norm(x, -1).isfinite()[..., None], 0)
