"""Experiments on padding: trimming it or changing it moves no output that is kept."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from .comparison import along
from .experiment import Altered, Axes, Experiment
from .masks import PaddingMask
from .problems import (
    PADDING,
    Problem,
    Results,
    attempt,
    check,
    has_problem,
    skip_if_lists_are_read,
)
from .sequences import Sequences, in_any_group, run_original, start


def check_padding(
    sequences: Sequences, masks: Sequence[PaddingMask]
) -> tuple[PaddingMask, Results]:
    """The first convention under which the padding is harmless, or else the likeliest."""
    path = masks[0].path
    axes, inputs = sequences.free_axes(path), list(sequences.probe.inputs)
    if len(axes) != 1 or path not in sequences.batch:
        return masks[0], {PADDING: "the mask does not have one entry for each sample and position"}
    groups = sequences.groups(path, axes[0])
    # Equal lengths may be chance. The mask is for the first such input, or for the one before it.
    matching = [each for each in inputs if each in groups[0] and each != path]
    owners = {*matching[:1], *[p for p in matching if inputs.index(p) < inputs.index(path)][-1:]}
    if not owners:
        return masks[0], {PADDING: "no other input has the mask's length"}
    groups, tried = [group for group in groups if not owners.isdisjoint(group)], []
    for mask in masks:
        tried.append((mask, results := _check_example(sequences, mask, groups)))
        if results[PADDING] is None:
            return mask, results
    return tried[0]


def _check_example(sequences: Sequences, mask: PaddingMask, groups: list[Axes]) -> Results:
    """Try the example's most padded sample. If none is padded, pad the first."""
    check_sample = partial(_check_sample, sequences, mask, groups)
    kept = mask.kept(sequences.probe.inputs).movedim(sequences.batch[mask.path][0], 0)
    kept = kept.flatten(1).cpu()
    length, counts = kept.size(1), kept.sum(1).tolist()
    if rows := [row for row, count in enumerate(counts) if 0 < count < length]:
        row = min(rows, key=lambda row: (counts[row] == 1, counts[row]))
        return check_sample(row, kept[row])
    if not kept.all():
        return {PADDING: "no sample has both kept and padded positions"}
    right = torch.arange(length, device="cpu") < length - max(1, length // 4)
    results = check_sample(0, right)
    # A module that reads the last position is meant for padding on the left.
    if has_problem(results) and has_problem(check_sample(0, right, trim=False)):
        left = check_sample(0, right.flip(0))
        return left if left[PADDING] is None else results
    return results


def _check_sample(
    sequences: Sequences,
    mask: PaddingMask,
    groups: list[Axes],
    row: int,
    kept: Tensor,
    *,
    trim: bool = True,
) -> Results:
    """Fill the batch with the sample at `row`, and then trim or change its padding."""
    probe = sequences.probe
    batch = Experiment(probe, probe.inputs, sequences.batch)
    inputs = batch.select(torch.full((batch.count,), row, device="cpu")).inputs
    inputs = mask.holding(inputs, along(kept, groups[0][mask.path][0], inputs[mask.path].ndim))
    length, end = len(kept), max(int(kept.nonzero().max()) + 1, 2)

    def run_check(experiment: Experiment) -> Problem | None:
        skip_if_lists_are_read(batch)
        start(experiment, "a batch of padded samples", pooled=True)
        data = [path for path in experiment.axes if path != mask.path]
        tokens = [path for path in data if not inputs[path].is_floating_point()]
        if trim and experiment.resized and end < length:  # trimming the left would shift positions
            resized, origins = experiment.resized
            trimmed = Altered(resized, origins.masked_fill(~kept[origins], -1))
            action = f"padding to a length of {len(origins)} in place of {length}"
            found = attempt(partial(check, experiment, trimmed, action, "position"))
            # Code may find the padding by its token, so tokens are changed only as a last resort.
            if isinstance(found, Problem) or (found is None and tokens == data):
                return found
        others, action = {path: experiment.others[path] for path in data}, "changing the padding"
        if tokens:  # Neither run gets the padding token: each gets one of the kept ones.
            ends = kept.nonzero()[[0, -1]].expand(2, length)
            first, last = (experiment.select(indices).inputs for indices in ends)
            others |= {p: last[p].where(last[p] != first[p], others[p]) for p in tokens}
            filled = experiment.change(~kept, {path: first[path] for path in tokens})
            experiment = experiment.starting_from(filled.inputs)
            run_original(experiment, action)
        return check(experiment, experiment.change(~kept, others), action, "position")

    sizes = (end, 2 * length) if end < length else ()
    return in_any_group(PADDING, [Experiment(probe, inputs, g) for g in groups], run_check, sizes)
