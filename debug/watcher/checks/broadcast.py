"""Broadcasts that pair every sample with every other: `(6, 1)` against `(6,)`.

Pairwise distances and rankings make the same call, so one is reported only when all its pairs
are summed away, or reach a loss, with nothing in between that uses them as a matrix of pairs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....ops.signature import Removal, Role
from ....shapes.errors import format_shape
from ..axes import Axes, Event, Shape, broadcast
from ..records import Kind, Record, Suspicion
from ..step import Step, is_readable
from .subscriptions import check

_PLAIN = frozenset({"add", "sub", "mul", "div", "neg", "abs", "pow", "square", "eq", "ne"})
_MARGINS = frozenset({"relu", "clamp", "clamp_min", "softplus", "log_sigmoid"})
_TOTALS = frozenset({"norm", "vector_norm", "count_nonzero"})
_PICKS = frozenset({"gather", "topk", "multinomial"})
_SQUARING = frozenset({"pow", "square"})


@dataclass(frozen=True)
class Outer(Suspicion):
    """Two tensors that differ only by an axis of size one were broadcast into all pairs."""

    fact: str
    hint: str
    column: Event
    samples: Axes
    doubtful: bool  # the axis of size one was put there on purpose, or no model is involved
    likely: bool  # and yet this looks like a prediction against its target

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        size = math.prod(self.event.after)
        for record in operands:
            suspected = any(isinstance(each, Outer) for each in record.suspicions)
            if not suspected and math.prod(record.shape) >= size:
                return None
        if not self.doubtful:
            return self
        if step.op in _SQUARING and self.event.op == "sub" and len(self.event.after) == 2:
            return replace(self, likely=True)
        is_margin = self.event.op == "mul" and step.op in _MARGINS
        return self if step.op in _PLAIN or is_margin else None

    def on_removal(
        self, step: Step, record: Record, axes: Axes, removal: Removal
    ) -> Suspicion | None:
        if step.op == "linear" and len(record.axes) > 2 and not self.doubtful:
            return self
        is_total = step.op in _TOTALS and not (step.event.after or self.doubtful)
        if removal is not Removal.SUMMED and not is_total:
            return None
        if math.prod(step.event.after) > 1:
            return None if self.doubtful and len(self.event.after) > 2 else self
        if self.likely:
            self.confirm(step)
        return None

    def confirm(self, step: Step) -> None:
        fact = f"{self.fact}, and {step} takes in every pair"
        unless = self._is_tabled if self.doubtful else None
        # A layer's output inherits `shaped` from its input, which did not make the column.
        causes = [self.column] * (self.column.before is not None or 1 in self.column.after)
        step.flag("broadcast", fact, self.hint, at=self.event, causes=causes, unless=unless)

    def _is_tabled(self) -> bool:
        """Whether one side is also paired with itself, as in an energy distance."""
        return any(axis.root.tabled for axis in self.samples)

    def remark(self) -> str:
        return f"{self.fact} at {self.event.place}; {self.hint}"


def _column_and_flat(first: Record, second: Record) -> tuple[Record, Record] | None:
    """The two, longer first, if they differ only by axes of size one and yet do not line up."""
    flat, column = sorted((first, second), key=lambda record: len(record.axes))
    extra = len(column.axes) - len(flat.axes)
    alike = [n for n in flat.shape if n > 1] == [n for n in column.shape if n > 1]
    return (column, flat) if extra and alike and column.shape[extra:] != flat.shape else None


def _hint(column: Record, flat: Record) -> str:
    """The call that gives one the shape of the other."""
    spare = (i for i in range(len(column.axes)) if _without(column.shape, i) == flat.shape)
    dim = max(spare, default=None)
    if dim is None:
        return f"give both one shape: view{flat.shape} on {column}, or view{column.shape} on {flat}"
    fix = f"squeeze({dim}) on {column}, or unsqueeze({dim}) on {flat}"
    kept = column.axes[dim].role is Role.KEPT and column.axes[dim].born.op not in _PICKS
    return f"give both one shape: {'drop keepdim=True, or use ' * kept}{fix}"


def _without(shape: Shape, dim: int) -> Shape | None:
    return shape[:dim] + shape[dim + 1 :] if shape[dim] == 1 else None


def suspect_outer(step: Step, first: Record, second: Record, result: Record) -> bool:
    """Whether an elementwise operation broadcast into all pairs. If so, it may be suspected."""
    found = _column_and_flat(first, second)
    if found is None:
        return False
    column, flat = found
    if column.source is flat.source:
        for axis in flat.axes:
            axis.root.tabled = True
        return True
    # A range is broadcast on purpose, unless it was also the model's input, as in fitting a curve.
    is_fit = column.learned != flat.learned and flat.axes[:1] == column.axes[:1]
    if Kind.RANGE in (column.kind, flat.kind) and not (is_fit and step.op == "sub"):
        return True
    if math.prod(result.shape) == math.prod(column.shape):
        return True
    if len(flat.axes) == 1 and flat.axes[0].role in (Role.WEIGHT, Role.FEATURE):
        return True  # one value per unit, of which there happen to be as many as samples
    inserted = any(axis.role is Role.INSERTED for axis in column.axes)
    if inserted and step.op not in _PLAIN:
        return True
    one_sided = column.learned != flat.learned or (
        step.tensor(column).requires_grad != step.tensor(flat).requires_grad
    )
    fact = f"{step.op} broadcasts {first} against {second} into {format_shape(result.shape)}"
    hint = _hint(column, flat)
    doubtful = inserted or not result.learned
    likely = one_sided or not inserted
    result.suspect(Outer(step.event, fact, hint, column.shaped, result.axes, doubtful, likely))
    return True


@check("getitem")
def _column_of_indices(step: Step) -> None:
    """Suspect `x[arange(n), labels]` with the labels in a column, which picks `n` from each row."""
    if not len(step.removed) == len(step.records) - 1 == 2:
        return
    (_, rows, columns), result = step.records, step.result
    counted = rows.kind is Kind.RANGE and columns.kind is not Kind.RANGE
    if counted and len(rows.axes) == 1 and columns.shape == (*rows.shape, 1) != (1, 1):
        fact = f"indexing broadcasts {rows} against {columns} into {result}"
        hint = _hint(columns, rows)
        result.suspect(
            Outer(step.event, fact, hint, columns.shaped, (), doubtful=False, likely=True)
        )


def check_loss(step: Step, prediction: Record, target: Record) -> bool:
    """Report a loss that stretches its prediction, or stretches its target over a layer's units.

    One target may rightly serve a whole batch or ensemble.
    """
    shape = tuple(axis.size for axis in broadcast([prediction.axes, target.axes]))
    for suspicion in (*prediction.suspicions, *target.suspicions):
        # All pairs were meant if the targets have that shape too.
        if isinstance(suspicion, Outer) and prediction.shape != target.shape:
            suspicion.confirm(step)
            return True
    if math.prod(shape) == math.prod(target.shape) == math.prod(prediction.shape):
        return False
    stretched = 1 < math.prod(prediction.shape) < math.prod(shape)
    if len(prediction.axes) == len(target.axes):
        pairs = zip(prediction.axes, shape, strict=True)
        stretched &= any(axis.size < n and axis.role is not Role.INSERTED for axis, n in pairs)
    labels = [size for size in target.shape if size > 1]
    per_sample = len(shape) == 2 and labels == list(shape[:1]) and len(prediction.axes) == 2
    if not (stretched or (per_sample and prediction.axes[1].is_feature)):
        return False
    found = _column_and_flat(prediction, target)
    step.flag(
        "broadcast",
        f"{step.op} broadcasts a prediction of {prediction} against a target of {target} into "
        f"{format_shape(shape)}, so predictions meet targets that are not theirs",
        _hint(*found) if found else "give both one shape",
        causes=[prediction.shaped, target.shaped],
    )
    return True


@check("sub")
def _no_pairs(step: Step) -> None:
    """Report `a[:, None] - a[:, None]`, which is zero, where every pair was meant."""
    if len(step.records) != 2 or step.result.learned or not is_readable(step.results[0]):
        return
    (first, second), result = step.records, step.results[0]
    added = _added_axes(first)
    is_one = first.source is second.source or first.kind is second.kind is Kind.RANGE
    is_alike = added and added == _added_axes(second) and first.shape == second.shape
    # A grid less its own copy, or with only a batch axis added, is a displacement that starts at 0.
    is_displacement = first.shaped is second.shaped or (added == [0] and result.ndim > 3)
    if is_one and is_alike and not is_displacement and result.numel() > 1 and not result.any():
        step.flag(
            "broadcast",
            f"sub takes {second} from {first}, which has its new axis in the same place, so the "
            "result is zero everywhere",
            "for every pair, add the axes in different places: a[:, None] - a[None, :]",
            causes=[first.shaped, second.shaped],
        )


def _added_axes(record: Record) -> list[int]:
    """Where the last change to a tensor's shape put in axes of size one."""
    is_added = record.shaped.op in ("getitem", "unsqueeze")
    new = (i for i, axis in enumerate(record.axes) if axis.born is record.shaped)
    return [i for i in new if is_added and record.axes[i].role is Role.INSERTED]
