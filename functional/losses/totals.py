"""The sum and the count behind each loss and metric, so that batches can be combined exactly.

A mean of batch means is wrong when the batches count different numbers of things: kept tokens,
class weights, predicted positives. Each loss and metric therefore ends in `ratio` or `total`, and a
training loop reads the sum and the count from a `Ledger`. Outside one, nothing is recorded.
"""

from __future__ import annotations

import threading
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ...shapes.errors import unknown_name

Reduction = Literal["mean", "sum", "none"]


class Tally(NamedTuple):
    """A result that is `total / count`, or just `total` if `count` is `None`."""

    total: Tensor
    count: Tensor | int | None  # type: ignore[assignment]


class _Active(threading.local):
    ledger: Ledger | None = None


_active = _Active()


class Ledger:
    """Records the sum and count of each loss and metric computed inside its `with` block."""

    def __init__(self) -> None:
        self.entries: list[tuple[Tensor, Tally]] = []

    def __enter__(self) -> Ledger:
        self._outer, _active.ledger = _active.ledger, self
        return self

    def __exit__(self, *error: object) -> None:
        _active.ledger = self._outer

    def find(self, value: Tensor) -> Tally | None:
        """The tally of `value`, if it came straight from a loss or a metric."""
        for result, tally in self.entries:
            # After `loss += penalty` the tensor is the same, but the tally no longer describes it.
            if result is value and (value.is_inference() or value._version == 0):
                return tally
        return None


def ratio(numerator: Tensor, count: Tensor | int) -> Tensor:
    """`numerator / count`, which is 0 when nothing was counted."""
    if not isinstance(count, Tensor):
        divisor: Tensor | int = max(count, 1)
    elif count.is_floating_point():
        divisor = count.masked_fill(count == 0, 1)
    else:
        divisor = count.clamp_min(1)
    return _recorded(numerator / divisor, Tally(numerator, count))


def total(values: Tensor) -> Tensor:
    """The sum of `values`, which adds up over batches."""
    result = values.sum()
    return _recorded(result, Tally(result, None))


def reduce(losses: Tensor, reduction: Reduction) -> Tensor:
    """The mean of `losses`, their sum, or all of them."""
    if reduction == "mean":
        return ratio(losses.sum(), losses.numel())
    if reduction == "sum":
        return total(losses)
    if reduction == "none":
        return losses
    raise unknown_name("reduction", reduction, ("mean", "sum", "none"))


def _recorded(result: Tensor, tally: Tally) -> Tensor:
    if not torch.compiler.is_compiling() and _active.ledger is not None:
        _active.ledger.entries.append((result, tally))
    return result
