"""Checks on values, for the mistakes that leave every shape right."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...functional.trees.nodes import Path
from ...shapes.broadcasting import axis_index
from ...shapes.errors import ShapeError, format_shape
from ...shapes.torch_internals import without_function_modes
from ..observer import Observer
from .comparison import Shape, Tolerance
from .experiment import Altered, Experiment, Leak
from .locating import name_of, path_of
from .probe import Probe, tensors_by_path
from .problems import FUTURE, MIXING, hint

_MAX_CUTS = 128


@without_function_modes(Observer)  # a watcher would report the runs that are meant to fail
def assert_independent(
    module: nn.Module,
    x: Any,
    dim: int = 0,
    *,
    kwargs: Mapping[str, Any] | None = None,
    training: bool = False,
    tolerance: float | None = None,
) -> None:
    """Check that changing some samples leaves the outputs for the others as they were.

    Args:
        module: It is left as it was, and so is the random state.
        x: An example input, or a tuple of positional or a dict of keyword inputs. Tokens will do.
        dim: The axis of the samples in `x`. The outputs' sample axis is detected.
        kwargs: More keyword arguments, which are never changed.
        training: Check training mode, in which batch normalization does mix samples. Dropout
            draws the same numbers in every run.
        tolerance: The relative change that counts as rounding; by default 1e-5 for float32.

    Raises:
        ShapeError: Naming the first module that leaks, and the operation in it.

    Examples:
        >>> net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        >>> rv.assert_independent(net, torch.randn(3, 4))
    """
    check = _Check("assert_independent", "sample", module, x, dim, kwargs, training, tolerance)
    # Any two indices differ in some bit, so each is changed at least once while the other is not.
    bits = range((len(check.indices) - 1).bit_length())
    check.try_all((check.indices >> bit & 1) == side for bit in bits for side in (1, 0))


@without_function_modes(Observer)
def assert_causal(
    module: nn.Module,
    x: Any,
    dim: int = 1,
    *,
    kwargs: Mapping[str, Any] | None = None,
    training: bool = False,
    tolerance: float | None = None,
) -> None:
    """Check that changing later positions leaves the outputs at earlier ones as they were.

    The arguments are those of `assert_independent`, with `dim` the axis of the positions.

    Examples:
        >>> rv.assert_causal(nn.LSTM(4, 8, batch_first=True), torch.randn(2, 5, 4))
    """
    check = _Check("assert_causal", "position", module, x, dim, kwargs, training, tolerance)
    count = len(check.indices)
    cuts = set(range(1, count))
    if count > _MAX_CUTS:
        spread = torch.linspace(1, count - 1, _MAX_CUTS // 2).round().long()
        cuts = {*range(1, _MAX_CUTS // 2), *spread.tolist()}
    # From the middle outwards: a leak is easiest to locate with many positions on each side.
    check.try_all(check.indices >= cut for cut in sorted(cuts, key=lambda c: abs(c - count // 2)))


class _Check:
    """Runs a leak check, after making sure that it can both pass and fail for this module."""

    def __init__(
        self,
        who: str,
        item: str,
        module: nn.Module,
        x: Any,
        dim: int,
        kwargs: Mapping[str, Any] | None,
        training: bool,
        tolerance: float | None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"{who} takes an nn.Module, not {type(module).__name__}")
        if tolerance is not None and not 0 <= tolerance < 1:
            raise ValueError(f"{who}: tolerance must be at least 0 and below 1, not {tolerance}")
        self.who, self.item = who, item
        given = (
            ((), dict(x)) if isinstance(x, Mapping) else (x if isinstance(x, tuple) else (x,), {})
        )
        tensors = tensors_by_path(given)
        if not tensors:
            raise TypeError(f"expected a tensor, or a tuple or dict of inputs; got {x!r}")
        first = next(iter(tensors.values()))
        count = first.size(axis_index(dim, first.shape))
        if count < 2:
            raise ValueError(f"{who} needs two or more {item}s along dim {dim} of the input")
        fixed = dict(kwargs or {})
        probe = Probe(module, given[0], given[1] | fixed, Tolerance(tolerance), training=training)
        axes = {
            path: [dim % t.ndim]
            for path, t in tensors.items()
            if -t.ndim <= dim < t.ndim and t.size(dim) == count and path[1] not in fixed
        }
        self.experiment = experiment = Experiment(probe, probe.inputs, axes)
        self.indices = experiment.indices
        self._choose_outputs(dim)
        if experiment.moved(probe.run(probe.inputs)):
            raise ValueError(
                f"{who}: two runs on the same input disagree, though they start from the same "
                "random state. Reset what the module keeps between calls, or raise tolerance=."
            )
        if not experiment.moved(probe.run(self._changed(self.indices >= 0).inputs)):
            raise ValueError(
                f"{who}: the output is the same for another input, so it can show no leak. Are the "
                "last weights zero, or is the output NaN?"
            )

    def try_all(self, changes: Iterable[Tensor]) -> None:
        for changed in changes:
            if leak := self._leak(changed, changed):
                raise self._error(changed, leak)

    def _choose_outputs(self, dim: int) -> None:
        experiment, count = self.experiment, self.experiment.count
        outputs = experiment.outputs
        experiment.resize([count - 1])
        compared: dict[Path, Shape | None] = {}
        for path, x in outputs.items():
            shorter = experiment.resized_outputs.get(path)
            if shorter is not None and shorter.ndim == x.ndim:
                if experiment.following_axes(path):
                    compared[path] = tuple(shorter.shape)
            # Equal sizes may be a coincidence, so they decide only without a shorter run.
            elif axes := [axis for axis in range(x.ndim) if x.size(axis) == count]:
                if shorter is None and -x.ndim <= dim < x.ndim and dim % x.ndim in axes:
                    axes = [dim % x.ndim]
                compared[path] = tuple(size - (a in axes) for a, size in enumerate(x.shape))
        if not compared:
            shapes = ", ".join(format_shape(x.shape) for x in outputs.values()) or "no tensor"
            raise ValueError(
                f"{self.who} needs an output with an entry for each of the {count} {self.item}s, "
                f"but the module returns {shapes}"
            )
        experiment.compared = compared

    def _changed(self, changed: Tensor) -> Altered:
        return self.experiment.change(changed, self.experiment.others)

    def _leak(self, changed: Tensor, free: Tensor) -> Leak | None:
        """Change the input at some indices, and look at the outputs where `free` is false."""
        experiment = self.experiment
        outputs = experiment.probe.run(self._changed(changed).inputs)
        if any(outputs[p].shape != experiment.outputs[p].shape for p in experiment.compared):
            raise ValueError(f"{self.who}: the output's shape depends on the input's values")
        return experiment.leak(self._changed(free), outputs)

    def _narrowed(self, changed: Tensor, leak: Leak) -> tuple[list[int], Leak]:
        """Halve the changed indices for as long as one half alone still leaks."""
        sources = self.indices[changed]
        while len(sources) > 1:
            for half in sources.chunk(2):
                if found := self._leak(torch.isin(self.indices, half), changed):
                    sources, leak = half, found
                    break
            else:
                break
        return sources.tolist(), leak

    def _error(self, changed: Tensor, leak: Leak) -> ShapeError:
        root = self.experiment.probe.module
        location = self.experiment.trace(self._changed(changed)).location(leak.path)
        module = location.operation.module if location else root
        place = name_of(module, root)
        if location and location.operation.next_module is not None:
            place += (
                f", in its own code before it calls {path_of(location.operation.next_module, root)}"
            )

        sources, leak = self._narrowed(changed, leak)
        cause = f"{self.item}{'s' * (len(sources) > 1)} {', '.join(map(str, sources))}"
        fact = f"changing {cause} {leak.describe(self.item)}"
        error = ShapeError(fact, hint=hint(MIXING if self.item == "sample" else FUTURE, module))
        lines = location.lines() if location else []
        return error.within(self.who, f"the first module that leaks is {place}", *lines)
