"""Turns a changed output into a problem to report, unless something harmless explains it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from torch import nn

from ...functional.trees.nodes import format_path
from .comparison import Shape
from .experiment import Altered, Experiment
from .locating import RESHAPES, Location, first_wrong, locate
from .probe import Tensors
from .recording import Operation, headline

MIXING, ORDER, SIZE = "mixed-samples", "batch-order", "batch-size"
PADDING, FUTURE, COINCIDENCE = "padding-leak", "future-leak", "size-coincidence"

CONSTANT = "the output is the same for another input, or is NaN"

_HINTS = {
    MIXING: "look for a softmax or mean over the batch, or a reshape in place of a transpose",
    ORDER: "look for a table or a range that is lined up with the batch, in place of another axis",
    SIZE: "look for a squeeze without dim, or a value computed from the batch's size",
    PADDING: "look for a mask that is missing or on the wrong axis, or a mean over all positions",
    FUTURE: "look for a missing or transposed causal mask, or a statistic over all positions",
    COINCIDENCE: "look for a missing transpose, a wrong dim, or a new axis in the wrong place",
}


class Problem(NamedTuple):
    """What an experiment showed, and where. Code that hides its torch calls has no location.

    Attributes:
        is_rough: The module runs at one size only, so the location may be later than the mistake.
    """

    fact: str
    location: Location | None
    is_rough: bool = False


class Skipped(Exception):
    """An experiment cannot run, or would show nothing. The message says why."""


# For each rule that was tried: a problem, the reason that it was skipped, or None if it holds.
Results: TypeAlias = dict[str, Problem | str | None]


def attempt(check: Callable[[], Problem | None]) -> Problem | str | None:
    try:
        return check()
    except Skipped as reason:
        return str(reason)


def has_problem(results: Results) -> bool:
    return any(isinstance(result, Problem) for result in results.values())


def run(experiment: Experiment, altered: Altered, action: str) -> Tensors:
    """The outputs for altered inputs. A module may well refuse them, which is no mistake."""
    if experiment.resized and altered.inputs is experiment.resized.inputs:
        return experiment.resized_outputs
    try:
        return experiment.probe.run(altered.inputs)
    except Exception as error:
        raise Skipped(f"{action} raises {headline(error)}") from None


def check(
    experiment: Experiment, altered: Altered, action: str, item: str, outputs: Tensors | None = None
) -> Problem | None:
    """Check that `action`, which gave `altered`, moves no other sample or position."""
    outputs = run(experiment, altered, action) if outputs is None else outputs
    if not (leak := experiment.leak(altered, outputs)):
        return None
    probe, origins = experiment.probe, altered.origins.tolist()
    if not probe.repeats:
        raise Skipped("two runs on the same input disagree, though they start from the same state")
    stays = len(origins) == experiment.count and all(o in (i, -1) for i, o in enumerate(origins))
    if not stays and probe.is_random:
        raise Skipped(f"the module is random in eval mode, and {action} changes what it draws")
    trace, location = experiment.trace(altered), None
    if not (trace.before.error or trace.after.error):
        if not (leak := trace.leak()):  # it was rounding
            return None
        location = trace.location(leak.path)
    return Problem(f"{action} {leak.describe(item)}", location, experiment.resized is None)


def skip_if_lists_are_read(experiment: Experiment) -> None:
    """A list or an array with an item for each sample would not be reordered with the tensors.

    That does no harm if the module never reads it, as with the file names in a batch.
    """
    probe, count = experiment.probe, experiment.count
    others = {path: x for path, x in probe.leaves.items() if not torch.is_tensor(x)}
    lists = [path[: path.index(count - 1, 2)] for path in others if count - 1 in path[2:]]
    lists += [path for path, x in others.items() if isinstance(x, np.ndarray) and count in x.shape]
    for start in dict.fromkeys(lists):
        if probe.reads(path for path in others if path[: len(start)] == start):
            name = f"{start[1]!r}{format_path(start[2:]) if start[2:] else ''}"
            raise Skipped(f"input {name} may have an item for each sample, and is no tensor")


def coincidence(experiment: Experiment, size: str) -> Problem:
    """For a module that fails at other sizes: the call that lines the axis up with another.

    Raises:
        Skipped: If the module may be meant for one size, as when a weight has that size.
    """
    assert experiment.refused is not None
    trace = experiment.trace(experiment.refused)
    failed, count = trace.after.failed, len(experiment.refused.origins)
    original = failed and trace.before.operations.get(failed.key)
    if not (failed and original and _lines_up_two_axes(original, failed)):
        raise Skipped(f"with a {size} of {count}, the module raises {experiment.error}")
    # A reshape that scrambled the axis is nearer the mistake than the call that then fails.
    scrambled = first_wrong(failed.parents, trace.right)
    start = scrambled if scrambled and scrambled.family in RESHAPES else failed
    location = locate(start, trace.after, trace.before)  # these shapes tell the axes apart
    fact = f"it runs only because the {size}, {experiment.count}, equals the size of another axis"
    return Problem(f"{fact}\nwith {count}, {failed.name} raises {experiment.error}", location)


def _lines_up_two_axes(original: Operation, failed: Operation) -> bool:
    """Whether two operands followed the resized axis, and one kept the size that the other lost.

    In a module that is meant for one size, an operand such as a weight does not follow at all.
    """
    pairs = list(zip(_sizes(original), _sizes(failed), strict=False))
    changed = [(a, b) for a, b in pairs if a != b and len(a) == len(b)]
    lost = [{old for old, new in zip(a, b, strict=True) if old != new} for a, b in changed]
    kept = [{old for old, new in zip(a, b, strict=True) if old == new} for a, b in changed]
    fixed = {size for a, b in pairs if a == b for size in a}
    return any(
        (sizes & others) - fixed
        for i, sizes in enumerate(lost)
        for j, others in enumerate(kept)
        if i != j
    )


def _sizes(operation: Operation) -> Sequence[Shape]:
    asked = [operation.integers] if operation.family in {*RESHAPES, "expand"} else []
    return [*operation.operands, *asked]


def hint(rule: str, module: nn.Module | None) -> str:
    """The likely fix for a problem that starts in `module`."""
    name = type(module).__name__
    if "BatchNorm" in name:
        return "it normalizes with the statistics of the batch; LayerNorm does not"
    if rule == MIXING and getattr(module, "batch_first", True) is False:
        return "it takes the batch on axis 1; pass batch_first=True"
    if rule == FUTURE and getattr(module, "bidirectional", False):
        return "its backward direction reads the future"
    if rule == FUTURE and "Conv" in name:
        return "pad on the left only, by dilation * (kernel_size - 1)"
    return _HINTS[rule]
