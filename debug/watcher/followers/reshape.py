"""Follows the operators that read the same values in the same order under another shape."""

import itertools
import math
from collections.abc import Iterator, Sequence

from ....ops.signature import Role
from ..axes import Axes, Axis, Event, Shape, atoms, merge
from ..records import Recut
from ..step import Step
from .signature import follows


@follows("reshape flatten unflatten squeeze")
def _reshape(step: Step) -> None:
    record, shape = step.first, step.event.after
    if len(step.results) == 1 and math.prod(shape) == math.prod(record.shape):
        old, sizes = [a for a in record.axes if a.size > 1], [size for size in shape if size > 1]
        new = [axis for run in _runs(old, sizes) for axis in _regroup(step, *run)]
        step.viewed(_with_ones(step, new, record.axes, shape))


def _runs(axes: Sequence[Axis], sizes: Sequence[int]) -> Iterator[tuple[list[Axis], list[int]]]:
    """Pair the shortest runs of `axes` and of `sizes` that hold as many elements."""
    old, new = iter(axes), iter(sizes)
    for axis in old:
        run, wanted = [axis], [next(new)]
        have, want = axis.size, wanted[0]
        while have != want:
            if have < want:
                run.append(next(old))
                have *= run[-1].size
            else:
                wanted.append(next(new))
                want *= wanted[-1]
        yield run, wanted


def _regroup(step: Step, given: list[Axis], wanted: list[int]) -> list[Axis]:
    if len(given) == len(wanted) == 1:
        return given
    axes: list[Axis] = []
    for run, sizes in _runs(atoms(given), wanted):
        if len(sizes) == 1:
            axes.append(merge(run, step.event))
        elif len(run) == 1:
            axes += run[0].split(sizes, step.event)
        else:
            cut = _recut(run, sizes, step.event)
            new = cut or merge(run, step.event).split(sizes, step.event)
            step.recuts.append(Recut(given, run, new, clean=cut is not None))
            axes += new
    return axes


def _recut(run: list[Axis], sizes: list[int], event: Event) -> list[Axis] | None:
    """Build `sizes` from whole pieces of the axes in `run`, if they divide that way."""
    old = [math.prod(axis.size for axis in run[: i + 1]) for i in range(len(run))]
    new = [math.prod(sizes[: i + 1]) for i in range(len(sizes))]
    edges = sorted({1, *old, *new})
    steps = list(itertools.pairwise(edges))
    if any(end % start for start, end in steps):
        return None
    pieces: list[Axis] = []
    for axis, low, high in zip(run, [1, *old], old, strict=False):
        cuts = [end // start for start, end in steps if low <= start < high]
        pieces += axis.split(cuts, event) if len(cuts) > 1 else [axis]
    return [
        merge(
            [p for p, (start, _) in zip(pieces, steps, strict=True) if low <= start < high], event
        )
        for low, high in zip([1, *new], new, strict=False)
    ]


def _with_ones(step: Step, axes: list[Axis], old: Axes, shape: Shape) -> list[Axis]:
    """Put back the axes of size one: those that were there, or else new ones."""
    spare = [axis for axis in old if axis.size == 1]
    count = len(shape) - len(axes)
    if count > len(spare):
        spare = [step.new(1, Role.INSERTED) for _ in range(count - len(spare))] + spare
    elif count < len(spare):
        spare = spare[-count:] if shape and shape[-1] == 1 else spare
    ones, others = iter(spare), iter(axes)
    return [next(ones if size == 1 else others) for size in shape]
