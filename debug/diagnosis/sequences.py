"""Experiments on positions: padding moves nothing, the future is hidden, and other lengths run."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from ...functional.trees.nodes import Path
from .comparison import along
from .experiment import Altered, Axes, Experiment
from .masks import PaddingMask
from .probe import Probe, is_dense
from .problems import (
    COINCIDENCE,
    FUTURE,
    PADDING,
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


def check_padding(
    sequences: Sequences, masks: Sequence[PaddingMask]
) -> tuple[PaddingMask, Results]:
    """The first convention under which the padding is harmless, or else the likeliest."""
    path, failing = masks[0].path, None
    axes, inputs = sequences.free_axes(path), list(sequences.probe.inputs)
    if len(axes) != 1 or path not in sequences.batch:
        return masks[0], {PADDING: "the mask does not have one entry for each sample and position"}
    groups = sequences.groups(path, axes[0])
    # Equal lengths may be chance. The mask is for the first such input, or for the one before it.
    matching = [each for each in inputs if each in groups[0] and each != path]
    owners = {*matching[:1], *[p for p in matching if inputs.index(p) < inputs.index(path)][-1:]}
    if not owners:
        return masks[0], {PADDING: "no other input has the mask's length"}
    groups = [group for group in groups if not owners.isdisjoint(group)]
    for mask in masks:
        for kept in _paddings(sequences, mask, axes[0]):
            results = _padding(sequences, mask, kept, groups)
            if results[PADDING] is None:
                return mask, results
            failing = failing or (mask, results)
    return failing or (masks[0], {PADDING: "no sample has both kept and padded positions"})


def _paddings(sequences: Sequences, mask: PaddingMask, axis: int) -> Iterator[tuple[int, Tensor]]:
    """The most padded sample, and its kept positions. With no padding, try some on either side."""
    kept = mask.kept(sequences.probe.inputs).movedim(sequences.batch[mask.path][0], 0).flatten(1)
    kept, length = kept.cpu(), kept.size(1)
    if kept.all():
        right = torch.arange(length) < length - max(1, length // 4)
        yield from [(0, right), (0, right.flip(0))]
        return
    counts = kept.sum(1).tolist()
    rows = [row for row, count in enumerate(counts) if 0 < count < length]
    if rows:
        row = min(rows, key=lambda row: (counts[row] == 1, counts[row]))
        yield row, kept[row]


def _padding(
    sequences: Sequences, mask: PaddingMask, sample: tuple[int, Tensor], groups: list[Axes]
) -> Results:
    """Fill the batch with one padded sample, and then trim or change its padding."""
    (row, kept), probe = sample, sequences.probe
    batch = Experiment(probe, probe.inputs, sequences.batch)
    inputs = batch.select(torch.full((batch.count,), row)).inputs
    inputs = mask.holding(inputs, along(kept, groups[0][mask.path][0], inputs[mask.path].ndim))
    length, end = len(kept), int(kept.nonzero().max()) + 1

    def relation(experiment: Experiment) -> Problem | None:
        _start(experiment, "a batch of padded samples", pooled=True)
        trimmed = None
        if experiment.resized and end < length:  # trimming the left would shift the positions
            resized, origins = experiment.resized
            origins = origins.masked_fill(~kept[origins], -1)
            action = f"padding to a length of {len(origins)} in place of {length}"
            trimmed = attempt(
                partial(check, experiment, Altered(resized, origins), action, "position")
            )
            has_floats = any(
                inputs[p].is_floating_point() for p in experiment.axes if p != mask.path
            )
            # Where padding is one token, a module may rely on that token, so it is left as it is.
            if trimmed is None and not has_floats:
                return None
        return _change_padding(experiment, mask, kept, trimmed)

    sizes = (max(end, 2) if max(end, 2) < length else length + 1, 2 * length)
    return _in_any_group(PADDING, [Experiment(probe, inputs, g) for g in groups], relation, sizes)


def _change_padding(
    experiment: Experiment, mask: PaddingMask, kept: Tensor, trimmed: Problem | str | None
) -> Problem | None:
    if isinstance(trimmed, Problem):
        return trimmed
    data = [path for path in experiment.axes if path != mask.path]
    tokens = [path for path in data if not experiment.inputs[path].is_floating_point()]
    others = {path: experiment.others[path] for path in data}
    if tokens:  # Both runs get kept tokens in place of the padding token, which code may look for.
        first, last = (
            experiment.select(kept.nonzero()[i].expand(len(kept))).inputs for i in (0, -1)
        )
        others |= {path: last[path] for path in tokens}
        inputs = experiment.change(~kept, {path: first[path] for path in tokens}).inputs
        filled = Experiment(experiment.probe, inputs, experiment.axes)
        filled.resized, filled.compared = experiment.resized, experiment.compared
        filled.refused, experiment = experiment.refused, filled
        _run_original(experiment, "changing the padding")
    return check(experiment, experiment.change(~kept, others), "changing the padding", "position")


def check_causality(sequences: Sequences, path: Path, mask: PaddingMask | None) -> Results:
    probe, inputs = sequences.probe, sequences.probe.inputs
    if mask and not mask.kept(inputs).all():  # a padded position may see anything
        inputs = mask.holding(inputs, torch.tensor(True))

    def relation(experiment: Experiment) -> Problem | None:
        _start(experiment, "a batch without padding")
        # An odd position is inside any block of positions that is computed together.
        cut = min(experiment.count // 2 | 1, experiment.count - 1)
        altered = experiment.change(experiment.indices >= cut, {path: experiment.others[path]})
        outputs = run(experiment, altered, action := f"changing the positions from {cut} on")
        if problem := check(experiment, altered, action, "position", outputs):
            return problem
        if not experiment.moved(outputs):
            raise Skipped("the output is the same for another input, or is NaN")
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
        candidates.append(_in_any_group(FUTURE, experiments, relation))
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


def _in_any_group(
    rule: str,
    experiments: Sequence[Experiment],
    relation: Callable[[Experiment], Problem | None],
    sizes: Iterable[int] = (),
) -> Results:
    """Try each guess at which inputs share the positions. One that passes is taken to be right."""
    found = []
    for experiment in experiments:
        if experiment.resize(sizes):
            found.append(attempt(partial(relation, experiment)))
            if found[-1] is None:
                return {rule: None, COINCIDENCE: None}
    if found:
        return {rule: found[0], COINCIDENCE: None}
    largest = max(experiments, key=lambda experiment: sum(map(len, experiment.axes.values())))
    size = attempt(partial(coincidence, largest, "length"))
    for experiment in experiments[: 1 if isinstance(size, Problem) else None]:
        found.append(attempt(partial(relation, experiment)))
        if found[-1] is None:
            return {rule: None, COINCIDENCE: size}
    return {rule: found[0], COINCIDENCE: size}


def _start(experiment: Experiment, inputs: str, *, pooled: bool = False) -> None:
    _run_original(experiment, inputs)
    experiment.choose_outputs(pooled=pooled)
    if not experiment.compared:
        raise Skipped("no output has an entry for each position")


def _run_original(experiment: Experiment, inputs: str) -> None:
    try:
        experiment.outputs  # noqa: B018  It runs the module.
    except Exception as error:
        raise Skipped(f"{inputs} raises {headline(error)}") from None
