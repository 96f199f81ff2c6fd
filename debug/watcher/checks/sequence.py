"""Recurrent and attention layers that run along the batch: `batch_first` mix-ups.

A layer cannot tell `(batch, time)` from `(time, batch)`. The rest of the program can: by a name,
a data loader, a shift by one step, a position embedding, or the axis that is left at the loss.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from ....ops.signature import Removal, Role
from ....shapes.errors import format_shape
from ..axes import Axes, Axis, Event, Use, leaves
from ..history import RECURRENT, lineage
from ..records import Kind, Record, Suspicion
from ..stack import outward, running_modules
from ..step import Step
from . import reshape
from .subscriptions import check, check_pairs

_ATTENTION = "multi_head_attention_forward"
_TIME_FIRST_TABLE = "with the sequence first, add table[: x.size(0)] as (positions, 1, features)"
_ORDERED_BY = {
    "getitem": "shifted by one step",
    "add": "given positions",
    "pad_sequence": "padded as a sequence",
}


@dataclass(frozen=True)
class Along(Suspicion):
    """A layer or a position embedding used `time` as the sequence and `batch` as the batch."""

    what: str
    time: Axis
    batch: Axis
    width: int
    batch_first: bool
    dropped: Event | None = None  # what removed `batch`
    removal: Removal | None = None

    @property
    def fact(self) -> str:
        sizes = (self.time.size, self.batch.size)
        shape = format_shape((*sizes[:: -1 if self.batch_first else 1], self.width))
        return (
            f"{self.what} takes axis {int(self.batch_first)} of {shape} for the sequence "
            f"and axis {int(not self.batch_first)} for the batch"
        )

    @property
    def hint(self) -> str:
        if self.what == "the position table":
            return "the table is laid out for batch_first=False: index and add it along axis 1"
        hint = f"pass batch_first={not self.batch_first} to the layer, or transpose its input"
        if self.dropped:
            hint += f"; if the layer is right, {self.dropped} is not"
        return hint

    def on_removal(
        self, step: Step, record: Record, axes: Axes, removal: Removal
    ) -> Suspicion | None:
        picks_labels = step.op in ("gather", "getitem") and removal is Removal.REDUCED
        if picks_labels and record.kind is Kind.LOG_PROBABILITIES and not self._is_one_sample():
            self.on_loss(step, record, record, record.axes[:1])  # a hand-written loss
        if removal in (Removal.SELECTED, Removal.NORMALIZED) or self.dropped:
            return self
        if self.time.among(axes):
            # Attention may sum over one copy of the sequence and leave another.
            return self if self.time.among(a for a in record.axes if a not in axes) else None
        ancestors = [each for axis in leaves(axes) for each in lineage(axis) if not each.whole]
        return (
            replace(self, dropped=step.event, removal=removal)
            if self.batch.among(ancestors)
            else self
        )

    def on_loss(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if not self.dropped or not self.time.among(samples) or self.batch.among(prediction.axes):
            return
        batch, one_sample = self.batch, self._is_one_sample()
        if batch.size == 1 and batch.root.picks != {-1}:
            return  # a batch of one, unless it is asked for its last step
        cut = target.shaped
        if one_sample and cut.op == "getitem" and len(cut.before or ()) > len(cut.after):
            return  # the targets of that one sample
        step.flag(
            "batch-first",
            f"{self.fact}, but {step} finds its samples along that sequence, so samples are mixed",
            self.hint,
            at=self.event,
            causes=[self.dropped],
            # A loop over the samples picks more than one.
            unless=(lambda: len(batch.root.picks - {-1}) > 1) if one_sample else None,
        )

    def _is_one_sample(self) -> bool:
        """Whether the batch was indexed by an integer other than the -1 of a last time step."""
        return self.removal is Removal.PICKED and self.batch.root.picks != {-1}

    def confirm(self, step: Step, why: str, cause: Event | None = None) -> None:
        hint = self.hint
        if cause and cause.op == "add":
            hint += f"; if the layer is right, {cause} is not"
        step.flag("batch-first", f"{self.fact}, but {why}", hint, at=self.event, causes=[cause])


@dataclass(frozen=True)
class TableTurned(Suspicion):
    """A table of `(positions, 1, features)` lost its second axis, and was added along `axis`."""

    axis: Axis
    cut: Event


@dataclass(frozen=True)
class LastSample(Suspicion):
    """`[:, -1]` of a recurrent layer's state, which has its layers first, took the last sample."""

    fact: str
    count: int

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        ours = [each for each in operands if self in each.suspicions]
        for other in (each for each in operands if each not in ours and not each.learned):
            self.on_loss(step, ours[0], other, ())
        return self

    def on_loss(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if target.shape[:1] == (self.count,) != prediction.shape[:1]:
            fact = f"{self.fact}, and {step} holds that against the whole batch"
            step.flag("batch-first", fact, "for the last layer, index with [-1]", at=self.event)


@check("getitem")
def _last_of_a_state(step: Step) -> None:
    state, index = step.first, step.args[1]
    if len(state.axes) != 3 or len(step.result.axes) != 2 or not isinstance(index, tuple):
        return
    is_state = state.axes[0].is_heads and state.axes[0].born.op in RECURRENT
    if is_state and [each for each in index[1:2] if type(each) is int] == [-1]:
        fact = f"indexing takes the last sample of the state {state}, whose batch is axis 1"
        step.result.suspect(LastSample(step.event, fact, state.shape[1]))


@check("recurrent", "batch-first")
def _recurrent(step: Step) -> None:
    batch_first = bool(step.arguments.get("batch_first"))
    _check_sequence(
        step, step.first.axes[batch_first], step.first.axes[not batch_first], batch_first
    )


@check("multi_head_attention")
def _attention(step: Step) -> None:
    query, time = step.first, step.operand("key").axes[0]
    layer = next(running_modules(outward(step.frame)), None)
    batch = query.axes[1] if len(query.axes) == 3 else step.new(1, Role.INSERTED)
    # In the wrong layout both lead with the batch, and it is the queries' that reaches the loss.
    if time.size == query.shape[0] and not (time.root.batch or time.root.ordered):
        time = query.axes[0]
    _check_sequence(
        step, time, batch, isinstance(layer, nn.MultiheadAttention) and layer.batch_first
    )


def _check_sequence(step: Step, time: Axis, batch: Axis, batch_first: bool) -> None:
    """Check what a recurrent or attention layer runs along, and leave a suspicion if unsure."""
    if time.size == 1 or reshape.check_used(step, (time,), Use.POSITIONS):
        return
    what = "attention" if step.op == _ATTENTION else step.op
    along = Along(step.event, what, time, batch, step.first.shape[-1], batch_first)
    time.root.attended = True
    for table in () if time.root.batch or batch.root.attended else step.first.suspicions:
        if isinstance(table, TableTurned) and table.axis.same(batch):
            fact = f"add gives positions to axis 1, but {step} takes that axis for the batch"
            step.flag("batch-first", fact, _TIME_FIRST_TABLE, at=table.event, causes=[table.cut])
            return
    if time.root.batch:
        if batch.size == 1 and batch.role is not Role.DATA:
            step.flag(
                "batch-first",
                f"{what} runs along the batch of {time.size}, so samples are mixed",
                "give the input a sequence axis where batch_first says that it is",
            )
        else:
            along.confirm(step, "that sequence is the batch")
    elif batch.root.batch or (batch.size == 1 and batch_first):
        return
    elif (order := batch.root.ordered) and not time.root.ordered and _proves_order(order, step):
        how = _ORDERED_BY.get(order.op, "convolved")
        along.confirm(step, f"that batch was {how} at {order.place}", order)
    elif not _check_agreement(step, along):
        for result in step.made.values():
            result.suspect(along)


def _proves_order(event: Event, step: Step) -> bool:
    # A recurrent layer needs no positions, so there the embedding may be of series or nodes.
    return event.op != "add" or step.op == _ATTENTION


def _check_agreement(step: Step, along: Along) -> bool:
    """Report two layers that read one layout in opposite ways. Blame the one with the default."""
    for other in step.first.suspicions:
        if (
            isinstance(other, Along)
            and other.batch_first != along.batch_first
            and 1 not in (along.batch.size, other.batch.size)
            and other.time.same(along.batch)
            and other.batch.same(along.time)
        ):
            wrong, right = (other, along) if along.batch_first else (along, other)
            why = f"{right.what} at {right.event.place} reads them the other way round"
            wrong.confirm(step, why, right.event)
            return True
    return False


@check("getitem")
def _shifted(step: Step) -> None:
    """Learn from `[:, :-1]` that an axis is a sequence."""
    record = step.first
    for old, new, cut in step.slices:
        if cut.stop != -1 or cut.start or cut.step or record.axes.index(old) != 1 or old.is_feature:
            continue
        new.root.ordered = step.event
        for along in record.suspicions:
            if isinstance(along, Along) and along.batch.same(old) and not along.time.root.ordered:
                along.confirm(step, f"that batch is shifted by one step at {step.place}")


@check_pairs()
def _given_positions(step: Step, first: Record, second: Record) -> None:
    """Learn from a position embedding that an axis is a sequence."""
    result = step.result
    if step.op != "add" or len(result.axes) != 3 or not result.axes[2].is_feature:
        return
    outer, inner, _ = result.axes
    for table in (first, second):
        if len(table.axes) < 2 or table.axes[-1].size == 1 or 1 in (outer.size, inner.size):
            continue
        shared = len(table.axes) == 2 or not table.axes[0].varies
        if shared and counts_positions(table, table.axes[-2]):
            if not _check_table(step, table, inner):
                inner.root.ordered = step.event
        elif table.shape[1:-1] == (1,) and _is_time_first_table(step, table):
            what = "the position table"
            along = Along(step.event, what, outer, inner, result.shape[2], batch_first=False)
            if outer.root.batch:
                along.confirm(step, f"that sequence is the batch of {format_shape(result.shape)}")
            else:
                result.suspect(along)


def _check_table(step: Step, table: Record, axis: Axis) -> bool:
    """Report positions that are added along the batch, and suspect a table that was made for that.

    Returns whether `axis` may be other than the sequence.
    """
    rows = table.axes[-2]
    was_time_first = rows.born.op == "getitem" and (rows.born.before or ())[1:-1] == (1,)
    if axis.root.batch and rows.source and (was_time_first or _is_stored(step, rows)):
        fact = f"add gives positions, {table}, to axis 1 of {step.result}, which is the batch"
        step.flag("batch-first", fact, _TIME_FIRST_TABLE, causes=[rows.born])
    elif was_time_first:
        step.result.suspect(TableTurned(step.event, axis, rows.born))
    return axis.root.batch or was_time_first


def counts_positions(table: Record, rows: Axis) -> bool:
    """Whether `rows` are those of an embedding or a parameter, or the first of a constant's."""
    is_prefix = not table.learned and rows.source is not None and rows.born.op == "getitem"
    return rows.size > 1 and (rows.role in (Role.RANGE, Role.WEIGHT) or is_prefix)


def _is_time_first_table(step: Step, table: Record) -> bool:
    """Whether this is `(positions, 1, features)`, rather than one vector for each sample."""
    rows = table.axes[0]
    if rows.role is Role.RANGE:
        return True
    if rows.source is None or not counts_positions(table, rows):
        return False
    row = (rows.born.before or ())[1:]
    return row == table.shape[1:] or (row == table.shape[2:] and _is_stored(step, rows))


def _is_stored(step: Step, rows: Axis) -> bool:
    """Whether `rows` were cut from a range, a parameter or a buffer, and not from a data set."""
    modules = running_modules(outward(step.frame))
    buffers = (each for module in modules for each in module.buffers(recurse=False))
    return rows.role is not Role.DATA or any(each.shape == rows.born.before for each in buffers)
