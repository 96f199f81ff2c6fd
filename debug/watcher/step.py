"""One call of a torch function, as the followers and the checks see it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...ops.signature import Removal, Role, Signature
from ...ops.table import OPERATORS, Operator
from ...shapes.torch_internals import are_transforms_active
from .axes import Axes, Axis, Event
from .causes import LIKELY, POSSIBLE, Cause, changes_behind, cite, sizes_given_to
from .findings import Report
from .records import Record, Recut, Suspicion, Table, pooled
from .stack import module_path, outward, user_place

_WEIGHTED = {"linear", "convolution", "embedding", "recurrent", "cell", "normalization"}
_WEIGHTED |= {"multi_head_attention", "matmul", "einsum"}


class Step:
    """A call: its arguments and results, their records, and where to report.

    Attributes:
        op: The operator's name, whichever alias was called.
        arguments: By the names in the operator's entry.
        records: What is known of each of `tensors`, the tensors among the arguments.
        made: What is known of each of `results`, by index.
        removed: The operands' axes that the call removed.
        pairs: The axes that it lined up. Unless it is `flagged`, each pair is then unified.
        slices: For an index, each axis that it sliced, what that became, and the slice.
        recuts: For a reshape, the `Recut`s that it made.
    """

    def __init__(
        self,
        name: str,
        operator: Operator | None,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        frame: FrameType,
        table: Table,
        report: Report,
    ) -> None:
        self.op, self.operator = operator.name if operator else name, operator
        self.args, self.kwargs, self.frame = args, kwargs, frame
        self.table, self.report, self.place = table, report, user_place(frame)
        self.arguments = (operator or OPERATORS["pointwise"]).bind(args, kwargs)
        self.tensors: list[Tensor] = list(self.arguments["operands"])
        self.records: list[Record] = []
        self.results: list[Tensor] = []
        self.made: dict[int, Record] = {}
        self.event = Event(self.op, self.place, None, ())
        self.signature: Signature | None = None
        self.removed: Axes = ()
        self.pairs: list[tuple[Axis, Axis]] = []
        self.slices: list[tuple[Axis, Axis, slice]] = []
        self.recuts: list[Recut] = []
        self.flagged = False

    def read_operands(self) -> None:
        """Look up the operands. This comes before the call, which may reshape one in place."""
        self.records = [self.table[tensor] for tensor in self.tensors]
        if self.tensors:
            self.event.before = tuple(self.tensors[0].shape)
        if self.operator and self.operator.family in _WEIGHTED:
            weights = (each.source for each in self.records if each.source.op == "parameter")
            self.event.layer = next((each.layer for each in weights), None)

    def read_results(self, results: list[Tensor]) -> None:
        self.results = results
        self.event.after = tuple(results[0].shape)

    def optional(self, name: str) -> Record | None:
        """The record of the argument of that name, if it is a tensor."""
        return self.operand(name) if isinstance(self.arguments.get(name), Tensor) else None

    def operand(self, name: str) -> Record:
        """The record of the argument of that name."""
        return self.of(self.arguments[name])

    def of(self, tensor: Tensor) -> Record:
        return next(r for t, r in zip(self.tensors, self.records, strict=True) if t is tensor)

    def tensor(self, record: Record) -> Tensor:
        return self.tensors[self.records.index(record)]

    @property
    def first(self) -> Record:
        """The record of the tensor that is operated on."""
        return self.optional("input") or self.records[0]

    @property
    def result(self) -> Record:
        """The record of the first result."""
        return self.made[0]

    def dim(self, default: int = 0) -> int:
        """The argument `dim`, counted from the front of the first operand."""
        dim = self.arguments.get("dim")
        return operator.index(default if dim is None else dim) % max(len(self.first.axes), 1)

    def new(self, size: int, role: Role = Role.DATA) -> Axis:
        return Axis(size, self.event, role)

    def surviving(self, record: Record, axes: Axes, removal: Removal) -> list[Suspicion | None]:
        """Tell the suspicions on `record` that it loses `axes`, and return what is left of them."""
        return [each.on_removal(self, record, axes, removal) for each in record.suspicions]

    def computed(
        self,
        axes: Iterable[Axis],
        suspicions: Sequence[Suspicion | None] | None = None,
        result: int = 0,
    ) -> Record:
        """Record a result that holds new values. It inherits every suspicion unless given some."""
        if suspicions is None:
            suspicions = [each for record in self.records for each in record.suspicions]
        axes = tuple(axes)
        alike = [record for record in self.records if len(record.axes) == len(axes)]
        record = Record(axes, self.event, alike[0].shaped if alike else self.event)
        record.learned = any(each.learned for each in self.records)
        record.arranged = any(each.arranged for each in alike)
        record.suspicions = pooled(suspicions)
        self.table[self.results[result]] = self.made[result] = record
        return record

    def viewed(self, axes: Iterable[Axis], result: int = 0) -> Record:
        """Record a result that holds the first operand's values, perhaps laid out anew."""
        old, axes = self.first, tuple(axes)
        shaped = old.shaped if axes == old.axes else self.event
        record = replace(old, axes=axes, shaped=shaped)
        self.table[self.results[result]] = self.made[result] = record
        return record

    def flag(
        self,
        rule: str,
        fact: str,
        hint: str,
        *,
        at: Event | None = None,
        causes: Iterable[Event | None] = (),
        axes: Sequence[Axis] = (),
        unless: Callable[[], bool] | None = None,
    ) -> None:
        """Report a finding at this call, or `at` the earlier one that it shows to be wrong.

        Args:
            causes: Other calls that are involved.
            axes: The operands' axes that are out of place. What put them there is cited.
            unless: Asked later, when the program has gone on. True withdraws the finding.
        """
        place, causes = (at and at.place) or self.place, list(causes)
        self.flagged = True
        if not self.report.wants(rule, place):
            return
        found = [Cause.of(LIKELY, each) for each in causes if each and f"{each}" not in fact + hint]
        found += [Cause(LIKELY, each.place, "") for each in (*causes, self.event) if each]
        told = tuple(f"{each} " for each in causes if each and f"{each}" in fact + hint)
        for record in self.records if axes else ():
            earlier = tuple(c for c in record.changes if not at or c.event.time < at.time)
            behind = changes_behind(replace(record, changes=earlier), axes)
            found += [c for c in behind if c.points >= POSSIBLE and not c.text.startswith(told)]
        found += sizes_given_to(at, LIKELY) if at else []
        lines, places = cite(place, fact + hint, found, outward(self.frame))
        if place == self.place and (path := module_path(outward(self.frame))):
            lines.insert(0, f"in {path}")
        self.report.add(rule, place, "\n  ".join([fact, *lines, f"hint: {hint}"]), places, unless)

    def __str__(self) -> str:
        return str(self.event)


Check: TypeAlias = Callable[[Step], object]


def is_readable(tensor: Tensor) -> bool:
    """Whether the values can be read: not on the meta device, sparse, or inside `vmap`."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized)
        and not are_transforms_active()
    )
