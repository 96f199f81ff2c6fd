"""`diagnose`, which works out what the inputs are and runs each experiment."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from ...functional.trees.nodes import Path
from ...graph.inputs import Input
from ...shapes.broadcasting import axis_index
from ...shapes.torch_internals import without_function_modes
from ..observer import Observer
from ..watcher.context import watch
from .batch import check_batch, possible_batch_axes, treats_axis_as_time
from .comparison import Tolerance
from .examples import Examples
from .experiment import Experiment
from .masks import PaddingMask, conventions
from .padding import check_padding
from .probe import Probe, is_dense
from .problems import COINCIDENCE, CONSTANT, FUTURE, MIXING, PADDING, Results, has_problem
from .report import Diagnosis, report
from .sequences import Sequences, check_causality, check_length


def diagnose(
    module: nn.Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    causal: int | str | None = None,
    mask: int | str | None = None,
    batch_dim: int | None = None,
) -> Diagnosis:
    """Find mistakes that leave every shape right, by running a module on altered inputs.

    It looks for samples that mix, rows that depend on the batch's order or size, padding that
    leaks, a position that sees the future, and code that runs only because two sizes are equal.
    Each finding names the operation and the line where the values first go wrong.

    Args:
        module: It runs in eval mode, about ten times if it is healthy. It is left as it was, and
            so is the random state.
        inputs: An example or a pattern for each positional argument. A `Model` needs none.
        kwargs: Keyword arguments. Text is passed as text; use `rv.Input(pattern)` for a pattern.
        causal: The position or keyword of the input whose later positions must not affect the
            outputs at earlier ones.
        mask: The position or keyword of the padding mask, which has an entry for each sample and
            position.
        batch_dim: The batch axis of the first input. By default it is the one that a pattern calls
            `batch`, or else 0, or 1 if the module's own code turns out to be time-first.

    Raises:
        Exception: Whatever the module raises on the inputs as given, with the watcher's note.

    Examples:
        >>> net = nn.Sequential(nn.Linear(4, 8), nn.Softmax(dim=0))
        >>> [finding.rule for finding in rv.diagnose(net, "batch 4")]
        ['mixed-samples']
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"diagnose takes an nn.Module, not {type(module).__name__}")
    if any(isinstance(x, PackedSequence) for x in (*inputs, *(kwargs or {}).values())):
        raise TypeError("diagnose cannot vary a PackedSequence; pack it inside the module")
    examples = Examples(module, inputs, kwargs or {})
    causal_path, mask_path = _path("causal", causal, examples), _path("mask", mask, examples)
    with without_function_modes(Observer):  # a watcher would report the runs that are meant to fail
        probe = _probe(examples, mask_path)
        batch, masks, results = _batch_results(probe, examples, causal_path, mask_path, batch_dim)
        sequences = Sequences(probe, batch.axes, examples.named_axes())
        padding: Results = {PADDING: "no mask= was given"}
        future: Results = {FUTURE: "no causal= was given"}
        convention = None
        if mask_path and results[MIXING] == CONSTANT:
            padding = {PADDING: CONSTANT}
        elif masks:
            convention, padding = check_padding(sequences, masks)
        elif mask_path:
            padding = {PADDING: "the mask is neither 0 and 1, nor 0 and one negative number"}
        if causal_path:
            future = check_causality(sequences, causal_path, convention)
        lengths = {} if COINCIDENCE in padding | future else check_length(sequences)
    return report([results, padding, future, lengths], module, next(iter(batch.axes.values()))[0])


def _path(option: str, given: int | str | None, examples: Examples) -> Path | None:
    """The input that `causal=` or `mask=` means. A positional one may go by its name too."""
    if given is None:
        return None
    if isinstance(given, bool) or not isinstance(given, int | str):
        raise TypeError(
            f"diagnose: {option}= is the position or keyword of an input, such as {option}=0; "
            f"got {given if isinstance(given, bool) else type(given).__name__}"
        )
    paths = [
        path for path, x in examples.leaves.items() if isinstance(x, Tensor | Input) and x.ndim
    ]
    meant: list[Path] = [(int(isinstance(given, str)), given)]
    if isinstance(given, str):
        meant += [path for path in paths if path[-1] == given]  # a key of a dict
        if given in (names := _parameter_names(examples.module)):
            meant.append((0, names.index(given)))
    if found := [path for path in meant if path in paths]:
        return found[0]
    known = ", ".join(repr(path[-1]) for path in paths if len(path) == 2 or type(path[-1]) is str)
    raise ValueError(
        f"diagnose: {option}={given!r} is none of the input tensors, which are {known}"
    )


def _parameter_names(module: nn.Module) -> list[str]:
    try:
        return list(inspect.signature(module.forward).parameters)
    except ValueError:  # TorchScript
        return []


def _probe(examples: Examples, mask: Path | None) -> Probe:
    """A probe whose inputs the module accepts."""
    tolerance, probes = Tolerance(lenient=True), []
    for args, kwargs in examples.attempts(mask):
        probes.append(probe := Probe(examples.module, args, kwargs, tolerance))
        if not any(x.ndim and x.numel() and is_dense(x) for x in probe.inputs.values()):
            raise TypeError(
                "diagnose needs an input tensor with a batch axis and values, or a pattern: "
                'rv.diagnose(module, "batch 3 224 224")'
            )
        try:
            probe.outputs  # noqa: B018  It runs the module.
        except Exception:
            continue
        return probe
    probes[0].call(probes[0].inputs, watch(quiet=True))  # raises again, with a note on the sizes
    return probes[0]


def _batch_results(
    probe: Probe, examples: Examples, causal: Path | None, mask: Path | None, dim: int | None
) -> tuple[Experiment, list[PaddingMask], Results]:
    def along_axis(dim: int) -> tuple[Experiment, list[PaddingMask], Results]:
        candidates = (
            [named] if named else list(possible_batch_axes(probe.inputs, dim, {causal, mask}))
        )
        masks = []
        if mask:
            masks = conventions(mask, probe.inputs[mask], candidates[0].get(mask, [0])[0])
            if mask in examples.patterns and masks:  # nothing shows which the module expects
                masks.append(PaddingMask(mask, masks[0].pad, masks[0].keep))
        experiment, results = check_batch(probe, candidates, masks[0] if masks else None)
        return experiment, masks, results

    named = examples.batch_axes() if dim is None else {}
    first = next(x for x in probe.inputs.values() if x.ndim and is_dense(x))
    found = experiment, _, results = along_axis(axis_index(dim or 0, first.shape))
    may_be_time_first = dim is None and not named and first.ndim > 1 + first.is_floating_point()
    is_doubtful = has_problem(results) or not experiment.compared
    if may_be_time_first and is_doubtful and treats_axis_as_time(experiment, results):
        other = experiment, _, results = along_axis(1)
        if experiment.resized and results[MIXING] is None and not has_problem(results):
            return other
    return found
