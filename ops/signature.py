"""What an operator does to axes, written as einsum would: a label for each axis, in and out."""

import operator
from collections.abc import Collection, Hashable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from ..shapes.broadcasting import axis_index
from ..shapes.dims import Dim
from ..shapes.errors import ShapeError, format_shape
from ..shapes.expressions import Expression
from ..shapes.requirements import agree, at_least

Labels: TypeAlias = Sequence[Hashable]


class Role(Enum):
    """What made an axis. Where two meet, the result takes the one with the higher value."""

    INSERTED = 0  # added on purpose, by `None`, `unsqueeze`, `expand` or `repeat`
    KEPT = 1  # left behind by `keepdim=True`
    RANGE = 2  # made by `arange`, `linspace` and the like
    WEIGHT = 3  # an axis of a parameter
    DATA = 4  # nothing is known
    FEATURE = 5  # the units or channels that a layer made


class Removal(Enum):
    """How an operator removes an axis."""

    SUMMED = auto()  # by a sum or a mean
    REDUCED = auto()  # by any other reduction
    CONTRACTED = auto()  # by a matrix product or a layer
    PICKED = auto()  # by an integer index
    SELECTED = auto()  # by a slice, a gather or a tensor of indices
    NORMALIZED = auto()  # by a softmax, which alone leaves the axis in place


class New(NamedTuple):
    """In a result, an axis that no operand has. A size of None is left for torch to work out."""

    size: Any = None
    role: Role = Role.DATA


class Resized(NamedTuple):
    """In a result, an operand's axis at another size."""

    label: Hashable
    size: Any = None


class Repeated(NamedTuple):
    """In a result, copies of an operand's axis: of each item if `interleaved`, else of it all."""

    label: Hashable
    size: Any
    interleaved: bool = False


class Signature(NamedTuple):
    """One call's axes. Those that share a label are lined up, and one of size 1 broadcasts.

    Attributes:
        operands: Each tensor, with a label for each of its axes.
        result: The axes of every result. Each is a label, a `New`, a `Resized` or a `Repeated`.
        parts: In place of that, the axes of each result in a tuple.
        exact: The labels whose axes do not broadcast.
    """

    operands: Sequence[tuple[Any, Labels]]
    result: Labels = ()
    parts: Sequence[Labels] | None = None
    exact: Collection[Hashable] = ()

    def sizes(self) -> dict[Hashable, Any]:
        """The size of each label. Raises `ShapeError` if its axes cannot agree."""
        first: dict[Hashable, tuple[Any, int]] = {}
        for x, labels in self.operands:
            for axis, label in enumerate(labels):
                other, at = first.setdefault(label, (x, axis))
                known, size = other.shape[at], x.shape[axis]
                if label not in self.exact and (known == 1 or size == 1):
                    first[label] = (x, axis) if known == 1 else (other, at)
                elif not agree(known, size):
                    raise ShapeError(
                        f"{repr(label) if isinstance(label, str) else f'axis {at}'} is {known} in "
                        f"{format_shape(other.shape)} but {size} in {format_shape(x.shape)}",
                        blame=[(other, at), (x, axis)],
                    )
        return {label: x.shape[axis] for label, (x, axis) in first.items()}

    def shapes(self) -> list[list[Any]]:
        """The shape of the result, or of each part."""
        sizes = self.sizes()
        return [
            [
                each.size if isinstance(each, New | Resized | Repeated) else sizes[each]
                for each in axes
            ]
            for axes in ([self.result] if self.parts is None else self.parts)
        ]


def unary(x: Any, result: Labels = (), parts: Sequence[Labels] | None = None) -> Signature:
    """The signature of one operand, whose axes are labelled by their numbers."""
    return Signature([(x, range(x.ndim))], result, parts)


def replacing(x: Any, axis: int, *labels: Hashable) -> Labels:
    """The numbers of the axes of `x`, with `labels` in place of one."""
    return (*range(axis), *labels, *range(axis + 1, x.ndim))


def from_right(x: Any, skip: int = 0) -> range:
    """Labels that line axes up as broadcasting does, for all but the last `skip` axes of `x`."""
    return range(skip - x.ndim, 0)


def broadcasting(*tensors: Any) -> Signature:
    return Signature([(x, from_right(x)) for x in tensors], max(map(from_right, tensors), key=len))


def axis_of(dim: Any, x: Any, *, spare: int = 0) -> int:
    """An axis of `x`, counted from the front. As in torch, a scalar accepts 0 and -1."""
    dim = dim if isinstance(dim, bool) or not hasattr(dim, "__index__") else operator.index(dim)
    return axis_index(dim, x.shape if x.ndim or spare else (1,), spare=spare)


def axes_of(dims: Any, x: Any) -> list[int]:
    """One axis or several."""
    axes = [axis_of(dim, x) for dim in (dims if isinstance(dims, Sequence) else [dims])]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"dims {tuple(dims)} name an axis twice")
    return axes


def as_sizes(sizes: Any, *, least: int | None = 0) -> tuple[Any, ...]:
    """An argument that gives one size or several, none of them below `least`."""
    given = sizes if isinstance(sizes, Sequence) else (sizes,)
    for size in given:
        if not isinstance(size, Dim) and not hasattr(size, "__index__"):
            fix = "; divide with //" * isinstance(size, Expression)
            raise TypeError(f"a size is an integer, not {size!r}{fix}")
    found = tuple(size if isinstance(size, Dim) else int(size) for size in given)
    if least is not None and not all(at_least(size, least) for size in found):
        problem = f"a size below {least}" if least > 0 else "a negative size"
        raise ShapeError(f"{format_shape(found)} holds {problem}")
    return found
