"""Experiments on the batch: no sample may depend on the others, their order or their number."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from ...functional.trees.nodes import Path
from .experiment import Altered, Axes, Experiment
from .masks import PaddingMask
from .probe import Probe, Tensors, is_dense
from .problems import (
    COINCIDENCE,
    CONSTANT,
    MIXING,
    ORDER,
    SIZE,
    Problem,
    Results,
    Skipped,
    attempt,
    check,
    coincidence,
    has_problem,
    run,
    skip_if_lists_are_read,
)

_MOST_GUESSES = 12
_SEQUENCE_LAYERS = {"recurrent", "cell", "attention", "multi_head_attention", "convolution"}
_SEQUENCE_LAYERS |= {"matmul", "einsum", "no_rule"}


def possible_batch_axes(
    inputs: Tensors, dim: int, per_sample: Collection[Path | None]
) -> Iterator[Axes]:
    """Which axis of each input may be the batch, if it is `dim` of the first. Likeliest first.

    An input with the batch's size may still be shared by all samples, as a causal mask is, unless
    it is among `per_sample` or holds an integer for each sample and position.
    """
    (first, x), *rest = [(path, x) for path, x in inputs.items() if x.ndim and is_dense(x)]
    options = []
    for path, y in rest:
        axes = [a for a in (dim, int(dim == 0)) if a < y.ndim and y.size(a) == x.size(dim)]
        is_like = y.ndim == 2 and y.shape == x.shape[:2] and not y.is_floating_point()
        is_square_mask = y.dtype == torch.bool and len(y) == y.size(-1)
        may_be_shared = not (axes and (path in per_sample or (is_like and not is_square_mask)))
        options.append([{path: [axis]} for axis in axes] + [{}] * may_be_shared)
    choices = sorted(
        itertools.islice(itertools.product(*(range(len(each)) for each in options)), 1000), key=sum
    )
    for choice in choices[:_MOST_GUESSES]:
        found = {first: [dim]}
        for each, i in zip(options, choice, strict=True):
            found |= each[i]
        yield found


def check_batch(
    probe: Probe, candidates: list[Axes], mask: PaddingMask | None
) -> tuple[Experiment, Results]:
    """The results for the first guess at the batch axes that passes, or else for the likeliest."""
    experiments = [_with_several_samples(Experiment(probe, probe.inputs, a)) for a in candidates]
    resizable = (experiment for experiment in experiments if experiment.resize())
    if found := _first_passing(resizable, mask):
        experiment, results = found
        return experiment, results | {COINCIDENCE: _rows_by_chance(experiment)}
    size = attempt(partial(coincidence, experiments[0], "batch size"))
    found = _first_passing(experiments[: 1 if isinstance(size, Problem) else None], mask)
    assert found is not None
    return found[0], found[1] | {COINCIDENCE: size}


def _first_passing(
    experiments: Iterable[Experiment], mask: PaddingMask | None
) -> tuple[Experiment, Results] | None:
    first = None
    for experiment in experiments:
        results = _check(experiment, mask)
        if not has_problem(results) and (first is None or results[MIXING] is None):
            return experiment, results
        first = first or (experiment, results)
    return first


def treats_axis_as_time(experiment: Experiment, results: Results) -> bool:
    """Whether the module was written to treat the axis as time: it pools it, or relates it."""
    if not experiment.compared:
        return True
    problem = results[MIXING]
    if not isinstance(problem, Problem):
        return False
    if any(getattr(m, "batch_first", True) is False for m in experiment.probe.module.modules()):
        return False  # that is torch's default, so it may well have been forgotten
    if problem.location and problem.location.operation.family in _SEQUENCE_LAYERS:
        return True
    later = experiment.change(experiment.indices >= experiment.count // 2, _others(experiment))
    return attempt(partial(check, experiment, later, "", "")) is None


def _with_several_samples(experiment: Experiment) -> Experiment:
    """A batch of one shows nothing, so add two samples if the module takes them."""
    if experiment.count > 1:
        return experiment
    probe, axes = experiment.probe, experiment.axes
    copies = Experiment(probe, experiment.with_size(3).inputs, axes)
    grown = Experiment(probe, copies.change(copies.indices > 0, _others(copies)).inputs, axes)
    try:
        grown.outputs  # noqa: B018  It runs the module.
    except Exception:
        return experiment
    return grown


def _check(experiment: Experiment, mask: PaddingMask | None) -> Results:
    rules = {MIXING: _mixing, ORDER: _order, SIZE: _size}
    if experiment.count == 1:
        return dict.fromkeys(rules, "the example has one sample, and the module takes no more")
    experiment.choose_outputs()
    if not experiment.compared:
        return dict.fromkeys(rules, "no output has an entry for each sample")
    for path in experiment.compared:
        padded = mask.padded(experiment.inputs, experiment.outputs[path]) if mask else None
        if padded is not None:
            experiment.ignored[path] = padded
    results: Results = {}
    for rule, run_check in rules.items():
        results[rule] = attempt(partial(run_check, experiment))
        if results[rule] == CONSTANT:
            return dict.fromkeys(rules, CONSTANT)
        if has_problem(results):  # the rest would fail for the same reason
            break
    return results


def _others(experiment: Experiment) -> Tensors:
    """Other samples. Tokens, masks and lengths come from a neighbour, so that they stay valid."""
    others = {}
    for i, (path, (axis, *_)) in enumerate(experiment.axes.items()):
        x = experiment.inputs[path]
        rolled = x.roll(1, axis)
        is_new = x.is_floating_point() or (i == 0 and torch.equal(rolled, x))
        others[path] = experiment.others[path] if is_new else rolled
    return others


def _mixing(experiment: Experiment) -> Problem | None:
    others, moved = _others(experiment), False
    for side, which in enumerate(["even", "odd"]):
        action, changed = f"changing the {which} samples", experiment.indices % 2 == side
        try:
            outputs = run(experiment, altered := experiment.change(changed, others), action)
        except Skipped:  # perhaps lengths must stay sorted
            others = dict(itertools.islice(others.items(), 1))
            outputs = run(experiment, altered := experiment.change(changed, others), action)
        if problem := check(experiment, altered, action, "sample", outputs):
            return problem
        moved = moved or experiment.moved(outputs)
    if not moved:
        raise Skipped(CONSTANT)
    return None


def _order(experiment: Experiment) -> Problem | None:
    skip_if_lists_are_read(experiment)
    modules = list(experiment.probe.module.modules())
    state = [x for m in modules for x in (*m.buffers(False), *vars(m).values())]
    if experiment.resized is None and any(_has_size(x, experiment.count) for x in state):
        raise Skipped("the module seems to keep a state for each sample")
    altered = experiment.select(experiment.indices.roll(1))
    return check(experiment, altered, "reordering the batch", "sample")


def _size(experiment: Experiment) -> Problem | None:
    if experiment.resized is None:
        raise Skipped(f"with another batch size, the module raises {experiment.error}")
    skip_if_lists_are_read(experiment)
    action = f"a batch of {len(experiment.resized.origins)} in place of {experiment.count}"
    if problem := check(experiment, experiment.resized, action, "sample"):
        return problem
    single, action = experiment.select(experiment.indices[-1:]), "a batch of one"
    try:
        return check(experiment, single, action, "sample")
    except Skipped:
        if problem := _lost_batch_axis(experiment, single):
            return problem
        raise


def _lost_batch_axis(experiment: Experiment, single: Altered) -> Problem | None:
    """The problem, if a batch of one raises because `squeeze` removes its axis."""
    trace = experiment.trace(single)
    for operation in trace.after.operations.values() if trace.after.error else ():
        shape = trace.before.shape_of(operation)
        if operation.family == "squeeze" and shape and len(shape) > len(operation.shape or ()):
            return Problem(f"a batch of one raises {trace.after.error}", trace.locate(operation))
    return None


def _rows_by_chance(experiment: Experiment) -> Problem | None:
    """The problem, if the batch is reduced away and another axis of its size takes its place."""
    if experiment.compared or not experiment.outputs or experiment.count == 1:
        return None
    path, x = next(iter(experiment.outputs.items()))
    if x.ndim < 2 or len(x) != experiment.count or experiment.following_axes(path) != []:
        return None
    altered = experiment.change(experiment.indices == 0, _others(experiment))
    location = experiment.trace(altered).location(path)
    if location is None or location.operation.family != "reduction":
        return None
    fact = f"the output has {len(x)} rows whatever the batch's size, so they are not the samples"
    return Problem(fact, location)


def _has_size(x: object, size: int) -> bool:
    if isinstance(x, tuple | list):
        return any(_has_size(each, size) for each in x)
    return isinstance(x, Tensor) and x.ndim > 1 and size in x.shape[:2]
