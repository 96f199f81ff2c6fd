"""What the watcher knows about each tensor, and the table that holds it."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...ops.signature import Removal, Role
from ...shapes.errors import format_shape
from .axes import Axes, Axis, Event, Shape, fresh
from .constructors import Constructors

_MOST_SUSPICIONS = 8


class Kind(Enum):
    """What a tensor's values are."""

    LOGITS = auto()  # straight from a linear layer or a convolution
    SCORES = auto()  # products of queries and keys
    PROBABILITIES = auto()
    LOG_PROBABILITIES = auto()
    SIGMOID = auto()
    MASK = auto()
    RANGE = auto()  # made by `arange`, `linspace` and the like
    SQUARES = auto()
    RESIDUAL = auto()  # a prediction less its target
    ERROR = auto()  # the square or the absolute value of a residual


@dataclass(frozen=True)
class Suspicion:
    """A possible mistake that valid code also makes. Results inherit it until a call decides.

    Each `on_` method may report a finding. It returns the suspicion to pass on, or None.
    """

    event: Event

    def on_elementwise(self, step: Any, operands: Sequence[Record]) -> Suspicion | None:
        """The tensor is an operand of an elementwise operation."""
        return self

    def on_removal(
        self, step: Any, record: Record, axes: Axes, removal: Removal
    ) -> Suspicion | None:
        """The tensor loses `axes`."""
        return self

    def on_loss(self, step: Any, prediction: Record, target: Record, samples: Axes) -> None:
        """The tensor reaches a loss, which treats the axes `samples` as independent samples."""

    def remark(self) -> str | None:
        """What to add to the error's note if an operation downstream fails."""
        return None


class Recut(NamedTuple):
    """A reshape turned the `old` axes into `new` ones by more than a plain merge or split."""

    given: list[Axis]  # `old`, as the operand had merged them
    old: list[Axis]
    new: list[Axis]
    clean: bool  # each new axis is made of whole pieces of old ones


@dataclass(slots=True, eq=False)
class Change:
    """A call that moved, merged, split, added, removed or resized axes of its first operand."""

    event: Event
    before: Axes
    after: Axes
    recuts: tuple[Recut, ...]


@dataclass(slots=True, eq=False)
class Record:
    """What is known about one tensor."""

    axes: Axes
    source: Event  # made the values; views and functions of one tensor keep it
    shaped: Event  # last changed the shape
    learned: bool = False  # computed from parameters
    arranged: bool = False  # permuted since the last layer
    kind: Kind | None = None
    over: Axis | None = None  # the axis that `source` normalized or reduced
    suspicions: tuple[Suspicion, ...] = ()
    squashed: bool = False  # its values were put between 0 and 1, by a sigmoid or a softmax
    changes: tuple[Change, ...] = ()  # the latest that led to its shape, oldest first

    @property
    def shape(self) -> Shape:
        return tuple([axis.size for axis in self.axes])

    @property
    def is_reduction(self) -> bool:
        """Whether this still has the shape in which a reduction left it."""
        return bool(self.over) and self.over not in self.axes and self.source.after == self.shape

    def __str__(self) -> str:
        return format_shape(
            f"{axis.root.name}={axis.size}" if axis.root.name else axis.size for axis in self.axes
        )

    def stay_probabilities(self, sources: Sequence[Record], over: Axis | None) -> None:
        """This is an average or a join of `sources`, so it holds probabilities if they all do."""
        kinds = {each.kind for each in sources}
        if kinds == {Kind.SIGMOID} or (kinds == {Kind.PROBABILITIES} and over in self.axes):
            self.kind, self.source, self.over = sources[0].kind, sources[0].source, over

    def suspect(self, suspicion: Suspicion) -> None:
        self.suspicions = pooled([*self.suspicions, suspicion])


def pooled(suspicions: Sequence[Suspicion | None]) -> tuple[Suspicion, ...]:
    """The newest few of `suspicions`, at most one of each type from each line."""
    live = [each for each in suspicions if each]
    if len(live) < 2:
        return tuple(live)
    live.sort(key=lambda each: each.event.time)
    return tuple({(type(each), each.event.place): each for each in live}.values())[
        -_MOST_SUSPICIONS:
    ]


class Table:
    """Maps each living tensor to its record, without keeping the tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], Shape, Record]] = {}
        self.constructors = Constructors()
        self.recut: Event | None = None  # the last reshape that cut across axes
        self.listed: tuple[bytes, Axis] | None = None  # the last NumPy index, and its axis

    @staticmethod
    def holds(value: Any) -> bool:
        """Whether `value` is the kind of tensor that can have a record."""
        return type(value) in (Tensor, nn.Parameter) and not value.is_nested

    def find(self, tensor: Tensor) -> Record | None:
        entry = self._entries.get(id(tensor))
        return entry[2] if entry and entry[1] == tensor.shape else None

    def __getitem__(self, tensor: Tensor) -> Record:
        record = self.find(tensor)
        if record is None:
            learned = isinstance(tensor, nn.Parameter)
            event = Event("parameter" if learned else "input", None, None, tuple(tensor.shape))
            event.layer = self.constructors.find(tensor) if learned else None
            axes = fresh(event.after, event, Role.WEIGHT if learned else Role.DATA)
            record = self[tensor] = Record(axes, event, event, learned)
        return record

    def __setitem__(self, tensor: Tensor, record: Record) -> None:
        shape = record.shape
        if shape != tensor.shape:
            raise RuntimeError(f"worked out {shape} for a tensor of shape {tuple(tensor.shape)}")
        # `Module.to` may swap a parameter's contents, which a weak reference would forbid.
        if not isinstance(tensor, nn.Parameter):
            key, entries = id(tensor), self._entries
            entries[key] = (weakref.ref(tensor, lambda _: entries.pop(key, None)), shape, record)

    def forget(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self._entries.pop(id(tensor), None)

    def clear(self) -> None:
        self._entries.clear()
