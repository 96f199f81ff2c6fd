"""Puts a slice of a named axis in the form that the shape rule for indexing expects.

That rule takes a bound's sign from large sizes, and requires a slice to fit. But `table[64 - n :]`
and `x[:, :512]` are written for small sizes.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ....functional.trees.leaves import tensors_in
from ....shapes.callsite import user_site
from ....shapes.dims import Dim, Size, evaluate, names_in
from ....shapes.requirements import Requirement
from ..errors import ConversionError
from .sizes import NEEDS_VALUES, SizeLog, formula_of
from .trace import Trace

_LENGTH_CAP = 32  # a smaller bound is taken to be meant to fit


def with_plain_slices(
    index: tuple[Any, ...], shape: tuple[Size, ...], log: SizeLog, trace: Trace
) -> tuple[Any, ...]:
    """An index that picks the same at sizes like the examples. `trace` gains what that needs."""

    def bound(given: Any, size: Size, sign: int) -> Any:
        value = formula_of(given)
        if not names_in([value, size]) <= log.examples.keys():
            return given
        if isinstance(value, Dim):
            is_negative_later = evaluate(value, dict.fromkeys(value.names, 2**20)) < 0
            if is_negative_later != (evaluate(value, log.examples) < 0):
                return log.number(value + size if given < 0 else value - size)
        is_cap = isinstance(value, int) and isinstance(size, Dim) and sign * value >= _LENGTH_CAP
        if is_cap and sign * value >= evaluate(size, log.examples):
            who = f"the slice at {user_site()}"
            trace.requirements.append(Requirement(abs(value), ">=", size, who))
            return None
        return given

    def plain(at: int, item: slice) -> slice:
        if tensors_in(item.start, item.stop, item.step):
            raise ConversionError("it slices by a tensor's value", NEEDS_VALUES)
        is_from_the_end = any(earlier is ... for earlier in index[:at])
        axis = len(shape) - _axes(index[at:]) if is_from_the_end else _axes(index[:at])
        if not 0 <= axis < len(shape):
            return item
        return slice(
            bound(item.start, shape[axis], -1), bound(item.stop, shape[axis], 1), item.step
        )

    return tuple(plain(at, x) if isinstance(x, slice) else x for at, x in enumerate(index))


def _axes(items: tuple[Any, ...]) -> int:
    """How many axes these parts of an index use up."""
    masks = [x.ndim - 1 for x in items if isinstance(x, Tensor) and x.dtype == torch.bool]
    return sum(masks) + sum(not (x is None or x is ... or isinstance(x, bool)) for x in items)
