"""One call of a torch function, as the operation families and the rules see it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from .axes import Axes, Axis, Event, Role
from .findings import Place, Report
from .records import Fate, Record, Suspicion, Table, pooled
from .stack import module_path, outward, user_place


class Step:
    """A call: its arguments and result, their records, and where to report."""

    def __init__(
        self,
        op: str,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        frame: FrameType,
        table: Table,
        report: Report,
    ) -> None:
        self.op = op
        self.args = args
        self.kwargs = kwargs
        self.frame = frame
        self.table = table
        self.report = report
        self.place = user_place(frame)
        self.tensors = tensors_in([*args, *(v for k, v in kwargs.items() if k != "out")])
        self.records: list[Record] = []
        self.results: list[Tensor] = []
        self.event = Event(op, self.place, None, ())

    def read_operands(self) -> None:
        """Look up the operands. This comes before the call, which may reshape one in place."""
        self.records = [self.table[tensor] for tensor in self.tensors]
        if self.tensors:
            self.event.before = tuple(self.tensors[0].shape)

    def read_results(self, results: list[Tensor]) -> None:
        self.results = results
        self.event.after = tuple(results[0].shape)

    def arg(self, position: int, *names: str, default: Any = None) -> Any:
        """An argument, whether it was given by position or by one of `names`."""
        if position < len(self.args):
            return self.args[position]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    def operand(self, position: int, *names: str) -> Record | None:
        """The record of an argument, if that is a tensor."""
        value = self.arg(position, *names)
        return self.of(value) if isinstance(value, Tensor) else None

    def of(self, tensor: Tensor) -> Record:
        return next(r for t, r in zip(self.tensors, self.records, strict=True) if t is tensor)

    def tensor(self, record: Record) -> Tensor:
        return self.tensors[self.records.index(record)]

    @property
    def first(self) -> Record:
        """The record of the tensor that is operated on."""
        return self.operand(0, "input", "self") or self.records[0]

    def dim(self, value: Any) -> int:
        """An axis of the first operand, counted from the front."""
        return operator.index(value) % max(len(self.first.axes), 1)

    def dims(self, value: Any) -> list[int]:
        return [self.dim(each) for each in (value if isinstance(value, Sequence) else [value])]

    def sizes(self) -> list[Any]:
        """The shape that a view or reshape asks for, whether as one argument or as several."""
        given = self.args[1:] if len(self.args) > 2 else self.arg(1, "shape", "size")
        return list(given) if isinstance(given, Sequence) else [given]

    def new(self, size: int, role: Role = Role.DATA) -> Axis:
        return Axis(size, self.event, role)

    def surviving(self, record: Record, axes: Axes, fate: Fate) -> list[Suspicion | None]:
        """Tell the suspicions on `record` that it loses `axes`, and return what is left of them."""
        return [each.consumed(self, record, axes, fate) for each in record.suspicions]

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
        self.table[self.results[result]] = record
        return record

    def viewed(self, axes: Iterable[Axis], result: int = 0) -> Record:
        """Record a result that holds the first operand's values, perhaps laid out anew."""
        old, axes = self.first, tuple(axes)
        shaped = old.shaped if axes == old.axes else self.event
        record = Record(
            axes, old.source, shaped, old.learned, old.arranged, old.kind, old.over, old.suspicions
        )
        self.table[self.results[result]] = record
        return record

    def flag(
        self,
        rule: str,
        fact: str,
        hint: str,
        *,
        at: Event | None = None,
        causes: Iterable[Event | None] = (),
        unless: Callable[[], bool] | None = None,
    ) -> None:
        """Report a finding at this call, or at the earlier event that this call shows up."""
        place: Place = (at and at.place) or self.place
        if place == self.place and (path := module_path(outward(self.frame))):
            fact = f"{fact}\n  in {path}"
        places = [*(cause.place for cause in causes if cause), self.place]
        self.report.add(rule, place, f"{fact}\n  hint: {hint}", places, unless)

    def __str__(self) -> str:
        return str(self.event)


Family = Callable[[Step], None]
FAMILIES: dict[str, Family] = {}


def family(names: str) -> Callable[[Family], Family]:
    """Have a function follow the axes through the torch functions with these names."""

    def register(follow: Family) -> Family:
        FAMILIES.update(dict.fromkeys(names.split(), follow))
        return follow

    return register


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    """The tensors among `values`, and in the lists and tuples among them."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        # A long list of numbers is data for `torch.tensor`, and not worth searching.
        elif isinstance(value, list | tuple) and (len(value) < 16 or isinstance(value[0], Tensor)):
            found += [each for each in value if isinstance(each, Tensor)]
    return found


def is_readable(tensor: Tensor) -> bool:
    """Whether the values can be read: not on the meta device, sparse, or inside `vmap`."""
    return (
        tensor.layout is torch.strided
        and not (tensor.is_meta or tensor.is_quantized)
        and not torch._C._are_functorch_transforms_active()
    )
