"""The identity of an axis, which outlives any one tensor and does not depend on its size."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Flag, auto

from ...ops.signature import Role
from ...shapes.callsite import Site

Shape = tuple[int, ...]

# A state that is carried from step to step would otherwise remember every step.
_LONGEST_HISTORY = 16
_BATCH_NAMES = frozenset({"bs", "bsz", "batch", "batch_size", "batchsize", "n_batch"})
_clock = itertools.count()


class Use(Flag):
    """How a layer or a loss interprets an axis."""

    FEATURES = auto()
    POSITIONS = auto()
    SAMPLES = auto()
    ANY = FEATURES | POSITIONS | SAMPLES
    STATISTICS = auto()


@dataclass(slots=True, eq=False)
class Event:
    """An operation that has run, with the shapes of its first operand and its result."""

    op: str
    place: Site | None
    before: Shape | None
    after: Shape
    layer: Event | None = None  # the construction of the layer whose weight it used
    time: int = field(default_factory=_clock.__next__)

    def __str__(self) -> str:
        return f"{self.op} at {self.place}"


@dataclass(slots=True, eq=False)
class Scramble:
    """A reshape that looks meant as a transpose, and the uses of an axis that confirm that."""

    event: Event
    proof: Use
    hint: str


@dataclass(slots=True, eq=False)
class Scope:
    """How long a name holds: until the function at this `depth` of the call stack returns."""

    depth: int
    ended: bool = False

    def __bool__(self) -> bool:
        return not self.ended


ALWAYS = Scope(0)


def longest(*scopes: Scope | None) -> Scope | None:
    return min(filter(None, scopes), key=lambda scope: scope.depth, default=None)


@dataclass(slots=True, eq=False)
class Axis:
    """One axis. Axes found to be the same share a `root`, which holds `name` and what follows."""

    size: int
    born: Event
    role: Role = Role.DATA
    source: Axis | None = None  # what it was resized from
    parts: tuple[Axis, ...] = ()  # what it was merged from, outermost first
    whole: Axis | None = None  # what it was split from
    piece: tuple[int, int] = (0, 1)  # which piece of that it is, and of how many
    scramble: Scramble | None = None
    depth: int = 0
    link: Axis | None = None

    name: str | None = None
    asserted: Scope | None = None  # the name is from an assertion, annotation or model's input
    called: tuple[str, Site] | None = None  # what the latest assertion called it, and where
    batch_in: Scope | None = None  # it was named the batch, or stacked by a data loader
    ordered: Event | None = None  # the call that showed it to be a sequence, such as a shift
    apart: bool = False  # a convolution or attention took it for its batch
    attended: bool = False  # attention or a recurrent layer took it for its sequence
    counted: Event | None = None  # where activations were given positions along it
    indexed: Event | None = None  # for an axis of indices, the merge that they last picked from
    indexed_order: Shape = ()  # and the sizes that it merged
    tabled: bool = False  # it was broadcast against itself on purpose, as for distances
    applied: frozenset[tuple[str, str]] = frozenset()  # vectors broadcast along it, in a square
    picks: frozenset[int] = frozenset()  # up to three of the integers it was indexed with

    @property
    def root(self) -> Axis:
        axis = self
        while axis.link is not None:
            axis = axis.link
        return axis

    @property
    def batch(self) -> bool:
        return bool(self.batch_in)

    @property
    def is_batch_by_letter(self) -> bool:
        """Whether only an einops pattern says so, where `b` is often any leading axis."""
        return self.batch and not self.asserted and self.batch_in is not ALWAYS

    @property
    def is_feature(self) -> bool:
        return self.role is Role.FEATURE

    @property
    def is_heads(self) -> bool:
        """Whether this is an outer piece of a layer's features."""
        return self.is_feature and self.piece[0] < self.piece[1] - 1

    @property
    def varies(self) -> bool:
        """Whether values can differ along this axis."""
        return self.size > 1 and self.role is not Role.INSERTED

    def same(self, other: Axis) -> bool:
        return self.root is other.root

    def among(self, axes: Iterable[Axis]) -> bool:
        """Whether this is one of `axes`, or was merged into one."""
        return any(self.same(axis) or self.among(axis.parts) for axis in axes)

    def set_name(self, name: str, position: int, scope: Scope) -> None:
        """Take a name from an assertion, an annotation or a model's input. The first one stays."""
        root = self.root
        if longest(root.asserted, scope) is not root.asserted:
            root.name, root.asserted = name, scope
            if means_batch(name, position):
                root.batch_in = longest(root.batch_in, scope)

    def twin(self) -> Axis:
        """A second object for the same axis, for a tensor that has it twice, as `x @ x.T` does."""
        return Axis(self.size, self.born, self.role, scramble=self.scramble, link=self.root)

    def resized(self, size: int, event: Event) -> Axis:
        if size == self.size:
            return self
        if self.depth >= _LONGEST_HISTORY:
            return Axis(size, event, self.role)
        return Axis(size, event, self.role, source=self, depth=self.depth + 1)

    def split(self, sizes: Sequence[int], event: Event) -> list[Axis]:
        if self.depth >= _LONGEST_HISTORY:
            return [Axis(size, event, self.role) for size in sizes]
        return [
            Axis(size, event, self.role, whole=self, piece=(i, len(sizes)), depth=self.depth + 1)
            for i, size in enumerate(sizes)
        ]


Axes = tuple[Axis, ...]


def means_batch(name: str, position: int) -> bool:
    # Further in, a small b is as likely to be the letter after a.
    return name.lower() in _BATCH_NAMES or name == "B" or (name, position) == ("b", 0)


def fresh(shape: Iterable[int], event: Event, role: Role = Role.DATA) -> Axes:
    return tuple([Axis(size, event, role) for size in shape])


def leaves(axes: Iterable[Axis]) -> list[Axis]:
    """`axes`, with each merged one replaced by its parts."""
    return [leaf for axis in axes for leaf in axis.parts or (axis,)]


def atoms(axes: Iterable[Axis]) -> list[Axis]:
    """Like `leaves`, with the pieces of a split joined again where they lie in order."""
    joined: list[Axis] = []
    for axis in leaves(axes):
        joined.append(axis)
        while (whole := joined[-1].whole) is not None:
            count = joined[-1].piece[1]
            run = [(each.whole, each.piece) for each in joined[-count:]]
            if run != [(whole, (i, count)) for i in range(count)]:
                break
            joined[-count:] = whole.parts or (whole,)
    return joined


def merge(axes: Iterable[Axis], event: Event) -> Axis:
    """The one axis that `axes` are flattened into."""
    parts = atoms(axes)
    if len(parts) == 1:
        return parts[0]
    roles = {part.role for part in parts} - {Role.INSERTED} or {Role.INSERTED}
    if len(parts) == 2 and parts[0].is_feature and parts[1].born.op == "stack":
        roles = {Role.FEATURE}  # features that are interleaved, as by a rotary embedding
    merged = Axis(math.prod(part.size for part in parts), event)
    merged.role = roles.pop() if len(roles) == 1 else Role.DATA
    if (depth := max(part.depth for part in parts)) < _LONGEST_HISTORY:
        merged.parts, merged.depth = tuple(parts), depth + 1
    return merged


def unify(first: Axis, second: Axis) -> None:
    """Record that the program treats two axes of data as one.

    Ranges, weights and features are never unified: one of them may serve several axes.
    """
    if first.size == 1 or first.size != second.size:
        return
    if [part.size for part in first.parts] == [part.size for part in second.parts]:
        for pair in zip(first.parts, second.parts, strict=True):
            unify(*pair)
    old, new = first.root, second.root
    if old is new or not (first.role is second.role is Role.DATA):
        return
    # Links run from new to old, so that a lasting tensor keeps no later axis alive.
    if new.born.time < old.born.time:
        old, new = new, old
    new.link = old
    if old.name is None or (new.asserted and not old.asserted):
        old.name, old.asserted, old.called = new.name, new.asserted, new.called
    if old.name == new.name:
        old.asserted = longest(old.asserted, new.asserted)
    old.batch_in = longest(old.batch_in, new.batch_in)
    old.apart |= new.apart
    old.attended |= new.attended
    old.ordered = old.ordered or new.ordered
    old.counted = old.counted or new.counted


def strongest(axes: Iterable[Axis]) -> Axis:
    """Of axes that are lined up, the one that the result keeps: the most informative."""
    return max(axes, key=lambda axis: (axis.size != 1, axis.scramble is not None, axis.role.value))


def broadcast(operands: Sequence[Axes]) -> Axes:
    """The axes that result from broadcasting."""
    ordered = sorted(operands, key=len, reverse=True)
    return distinct(
        strongest(axes[-i] for axes in ordered if len(axes) >= i)
        for i in range(len(ordered[0]), 0, -1)
    )


def distinct(axes: Iterable[Axis]) -> Axes:
    """`axes`, with a twin for each repeat, so that rows can be told from columns."""
    seen: list[Axis] = []
    for axis in axes:
        seen.append(axis.twin() if axis in seen else axis)
    return tuple(seen)
