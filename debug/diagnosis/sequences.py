"""Experiments on positions: no position sees a later one, and other lengths run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from ...functional.trees.nodes import Path
from .experiment import Axes, Experiment
from .masks import PaddingMask
from .probe import Probe, is_dense
from .problems import (
    COINCIDENCE,
    CONSTANT,
    FUTURE,
    Problem,
    Results,
    Skipped,
    attempt,
    check,
    coincidence,
    has_problem,
    run,
)
from .recording import headline

_MOST_GROUPS = 8


@dataclass
class Sequences:
    """The inputs, with what is known of their axes.

    Attributes:
        batch: The batch axis of each input that has one.
        named: For an input that was made from a pattern, the axes that have a name.
    """

    probe: Probe
    batch: Axes
    named: Axes

    def free_axes(self, path: Path) -> list[int]:
        """The axes of an input that may hold its positions."""
        x = self.probe.inputs[path]
        axes = self.named.get(path) or range(x.ndim if is_dense(x) else 0)
        return [a for a in axes if a not in self.batch.get(path, ()) and x.size(a) > 1]

    def axes_of_size(self, size: int) -> dict[Path, list[int]]:
        inputs = self.probe.inputs
        found = {p: [a for a in self.free_axes(p) if x.size(a) == size] for p, x in inputs.items()}
        return {path: axes for path, axes in found.items() if axes}

    def groups(self, path: Path, axis: int) -> list[Axes]:
        """Which other inputs may share an axis of one input. The first group has them all."""
        matching = self.axes_of_size(self.probe.inputs[path].size(axis))
        matching.pop(path, None)
        options = [
            [{p: axes[:1]}, *[{p: axes}] * (len(axes) > 1), {}] for p, axes in matching.items()
        ]
        choices = itertools.islice(itertools.product(*options), _MOST_GROUPS)
        return [{path: [axis]} | {p: a for part in c for p, a in part.items()} for c in choices]


def check_causality(sequences: Sequences, path: Path, mask: PaddingMask | None) -> Results:
    probe, inputs = sequences.probe, sequences.probe.inputs
    if mask and not mask.kept(inputs).all():  # a padded position may see anything
        inputs = mask.holding(inputs, torch.tensor(True, device="cpu"))

    def run_check(experiment: Experiment) -> Problem | None:
        start(experiment, "a batch without padding")
        # An odd position is inside any block of positions that is computed together.
        cut = min(experiment.count // 2 | 1, experiment.count - 1)
        altered = experiment.change(experiment.indices >= cut, {path: experiment.others[path]})
        outputs = run(experiment, altered, action := f"changing the positions from {cut} on")
        if problem := check(experiment, altered, action, "position", outputs):
            return problem
        if not experiment.moved(outputs):
            raise Skipped(CONSTANT)
        if experiment.resized is None:
            return None
        action = f"a length of {len(experiment.resized.origins)} in place of {experiment.count}"
        found = attempt(partial(check, experiment, experiment.resized, action, "position"))
        if isinstance(found, Problem) and {*experiment.axes} - {path, mask and mask.path}:
            raise Skipped("a shorter run differs, but other inputs had to be cut short as well")
        return found if isinstance(found, Problem) else None

    candidates = []
    for axis in sequences.free_axes(path):
        groups = sequences.groups(path, axis)
        is_masked = mask and next(p for p in inputs if p in groups[0]) == path
        likeliest = {path, mask.path} if mask and is_masked else {path}
        groups.sort(key=lambda group: {*group} != likeliest)
        experiments = [Experiment(probe, inputs, group) for group in groups]
        candidates.append(in_any_group(FUTURE, experiments, run_check))
        if not isinstance(candidates[-1][COINCIDENCE], str):
            return candidates[-1]
    # The module takes one size, so any axis may be the positions.
    failing = [results for results in candidates if has_problem(results)]
    passing = [results for results in candidates if results[FUTURE] is None]
    return (passing or failing or candidates or [{FUTURE: "the input has no second position"}])[0]


def check_length(sequences: Sequences) -> Results:
    """Resize the first input's length, or a square image's width, to see only whether that runs."""
    probe = sequences.probe
    path = next(iter(sequences.batch))
    x, axes = probe.inputs[path], sequences.free_axes(path)
    if x.ndim > 3:
        axes = axes[-1:] if x.size(-1) == x.size(-2) else []
    if not axes or (x.ndim == 2 and x.is_floating_point()):
        return {}
    experiments = [Experiment(probe, probe.inputs, g) for g in sequences.groups(path, axes[0])]
    if any(experiment.resize() for experiment in experiments):
        return {COINCIDENCE: None}
    size = "width" if x.ndim > 3 else "length"
    return {COINCIDENCE: attempt(partial(coincidence, experiments[0], size))}


def in_any_group(
    rule: str,
    experiments: Sequence[Experiment],
    run_check: Callable[[Experiment], Problem | None],
    sizes: Iterable[int] = (),
) -> Results:
    """Try each guess at which inputs share the positions. One that passes is taken to be right."""
    found = []
    for experiment in experiments:
        if experiment.resize(sizes):
            found.append(attempt(partial(run_check, experiment)))
            if found[-1] is None:
                return {rule: None, COINCIDENCE: None}
    if found:
        return {rule: found[0], COINCIDENCE: None}
    largest = max(experiments, key=lambda experiment: sum(map(len, experiment.axes.values())))
    size = attempt(partial(coincidence, largest, "length"))
    for experiment in experiments[: 1 if isinstance(size, Problem) else None]:
        found.append(attempt(partial(run_check, experiment)))
        if found[-1] is None:
            return {rule: None, COINCIDENCE: size}
    return {rule: found[0], COINCIDENCE: size}


def start(experiment: Experiment, inputs: str, *, pooled: bool = False) -> None:
    """Run on the unaltered inputs, which `inputs` describes, and choose the outputs to compare."""
    run_original(experiment, inputs)
    experiment.choose_outputs(pooled=pooled)
    if not experiment.compared:
        raise Skipped("no output has an entry for each position")


def run_original(experiment: Experiment, inputs: str) -> None:
    try:
        experiment.outputs  # noqa: B018  It runs the module.
    except Exception as error:
        raise Skipped(f"{inputs} raises {headline(error)}") from None
