"""Loops over the indices of a vector's nonzero entries, as in a mixture of experts.

The body is recorded for every index. What it writes in place counts only where the entry is not
zero, and nothing else that it makes may be used afterwards.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ....ops.table import operation_name
from ..errors import ConversionError
from .recorder import LOOP_HINT
from .trace import Call, Value


class Indices(Tensor):
    """A placeholder for the result of `nonzero`, which can be looped over."""

    loop: Callable[[], Iterator[Tensor]]

    def __iter__(self) -> Iterator[Tensor]:
        return self.loop()


def searched_vector(value: Value) -> Value | None:
    """The vector of a fixed length whose nonzero entries `value` lists, if there is one."""
    call = value.source
    if not isinstance(call, Call) or operation_name(call.target) not in ("nonzero", "where"):
        return None
    vector, *others = call.inputs
    is_fixed = vector.ndim == 1 and isinstance(vector.shape[0], int)
    return vector if is_fixed and not others and len(call.args) == 1 else None


def each_index(mode: Any, vector: Tensor, ndim: int) -> Iterator[Tensor]:
    """Yield every index of `vector`, with `ndim` axes, as the traced code asks for them."""
    record = mode.record
    if record.iteration is not None:
        mode.refuse(ConversionError("it nests or leaves a loop over nonzero entries", LOOP_HINT))
    record.trace.index_loops += 1
    for index in range(mode.skips_first_index, vector.shape[0]):
        record.iteration = record.trace.index_loops, index
        record.is_run = mode.read(vector[index] != 0)
        yield torch.full((1,) * ndim, index)
    record.iteration = None
