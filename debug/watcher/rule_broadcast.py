"""Broadcasts that pair every sample with every other: `(6, 1)` against `(6,)`.

Pairwise distances and rankings make the same call, so one is reported only when all its pairs
are summed away, or reach a loss, with nothing in between that treats them as a table.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...shapes.errors import format_shape
from .axes import Axes, Event, Role
from .records import Fate, Kind, Record, Suspicion
from .step import Step

_PLAIN = frozenset({"add", "sub", "mul", "div", "neg", "abs", "pow", "square", "eq", "ne"})
_SQUARING = frozenset({"pow", "square"})


@dataclass(frozen=True)
class Outer(Suspicion):
    """Two tensors that differ only by an axis of size one were broadcast into a table."""

    fact: str
    hint: str
    column: Event
    inserted: bool  # the axis of size one was put there on purpose
    likely: bool  # and yet this looks like a prediction against its target

    def combined(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        size = math.prod(self.event.after)
        for record in operands:
            suspected = any(isinstance(each, Outer) for each in record.suspicions)
            if not suspected and math.prod(record.shape) >= size:
                return None
        if not self.inserted:
            return self
        if step.op in _SQUARING and self.event.op == "sub" and len(self.event.after) == 2:
            return replace(self, likely=True)
        return self if step.op in _PLAIN else None

    def consumed(self, step: Step, record: Record, axes: Axes, fate: Fate) -> Suspicion | None:
        if fate is not Fate.SUMMED:
            return None
        if math.prod(step.event.after) > 1:
            return None if self.inserted else self
        if self.likely:
            self.confirm(step)
        return None

    def judged(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        # A table that is held against a table of targets was meant to be one.
        if prediction.shape != target.shape:
            self.confirm(step)

    def confirm(self, step: Step) -> None:
        fact = f"{self.fact}, and {step} takes in every pair"
        step.flag("broadcast", fact, self.hint, at=self.event, causes=[self.column])

    def remark(self) -> str:
        return f"{self.fact} at {self.event.place}; {self.hint}"


def _column_and_flat(first: Record, second: Record) -> tuple[Record, Record] | None:
    """The two, longer first, if they differ only by axes of size one and yet do not line up."""
    flat, column = sorted((first, second), key=lambda record: len(record.axes))
    extra = len(column.axes) - len(flat.axes)
    alike = [n for n in flat.shape if n > 1] == [n for n in column.shape if n > 1]
    return (column, flat) if extra and alike and column.shape[extra:] != flat.shape else None


def _hint(column: Record, flat: Record) -> str:
    dim = max(i for i, size in enumerate(column.shape) if size == 1) if 1 in column.shape else 0
    fix = f"squeeze({dim}) on {column}, or unsqueeze({dim}) on {flat}"
    kept = column.axes[dim].role is Role.KEPT and column.axes[dim].born.op not in ("gather", "topk")
    return f"give both one shape: {'drop keepdim=True, or use ' * kept}{fix}"


def suspect_outer(step: Step, first: Record, second: Record, result: Record) -> bool:
    """Whether an elementwise operation made a table of pairs, which is then under suspicion."""
    found = _column_and_flat(first, second)
    if found is None:
        return False
    column, flat = found
    if column.source is flat.source or Kind.RULER in (column.kind, flat.kind):
        return True
    if math.prod(result.shape) == math.prod(column.shape):
        return True
    inserted = any(axis.role is Role.INSERTED for axis in column.axes)
    if inserted and step.op not in _PLAIN:
        return True
    one_sided = column.learned != flat.learned or (
        step.tensor(column).requires_grad != step.tensor(flat).requires_grad
    )
    fact = f"{step.op} broadcasts {first} against {second} into {format_shape(result.shape)}"
    hint = _hint(column, flat)
    result.suspect(
        Outer(step.event, fact, hint, column.shaped, inserted, one_sided or not inserted)
    )
    return True


def check_loss(step: Step, prediction: Record, target: Record) -> bool:
    """Report a loss that stretches both its prediction and its target."""
    pairs = list(zip(prediction.shape[::-1], target.shape[::-1], strict=False))
    longer = max(prediction.shape, target.shape, key=len)
    shape = (*longer[: len(longer) - len(pairs)], *(max(pair) for pair in reversed(pairs)))
    if math.prod(shape) == max(math.prod(prediction.shape), math.prod(target.shape)):
        return False
    found = _column_and_flat(prediction, target)
    if found is None and math.prod(prediction.shape) != math.prod(target.shape):
        return False
    step.flag(
        "broadcast",
        f"{step.op} broadcasts a prediction of {prediction} against a target of {target} into "
        f"{format_shape(shape)}, so each prediction is held against other samples' targets",
        _hint(*found) if found else "give both one shape",
        causes=[prediction.shaped, target.shaped],
    )
    return True


def check_target(step: Step, target: Record) -> None:
    """Report a target that became a table on its way to a loss whose prediction is none."""
    for suspicion in target.suspicions:
        if isinstance(suspicion, Outer):
            suspicion.judged(step, step.first, target, ())
