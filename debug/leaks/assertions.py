"""Checks on values, for the mistakes that leave every shape right."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...functional.trees.nodes import Path, format_path
from ...shapes.errors import ShapeError, format_shape
from ..summaries.rows import kind_of
from .comparison import Change, Leak, differences, following_axes
from .probe import Probe

_MAX_CUTS = 128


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
        ShapeError: Naming the first module that leaks.

    Examples:
        >>> net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
        >>> rv.assert_independent(net, torch.randn(3, 4))
    """
    check = _Check("assert_independent", "sample", module, x, dim, kwargs, training, tolerance)
    # Any two indices differ in some bit, so each is changed at least once while the other is not.
    bits = range((len(check.indices) - 1).bit_length())
    check.try_all((check.indices >> bit & 1) == side for bit in bits for side in (1, 0))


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
        self.who, self.item, self.tolerance = who, item, tolerance
        self.probe = Probe(module, x, dim, kwargs, training)
        if self.probe.count < 2:
            raise ValueError(f"{who} needs two or more {item}s along dim {dim} of the input")
        self.indices = torch.arange(self.probe.count)
        self.outputs = self.probe.run().outputs
        self.axes = self._output_axes()
        if self._moved(self.probe.run().outputs):
            raise ValueError(
                f"{who}: two runs on the same input disagree, though they start from the same "
                "random state. Reset what the module keeps between calls, or raise tolerance=."
            )
        if not self._moved(self.probe.run(self.indices >= 0).outputs):
            raise ValueError(
                f"{who}: the output is the same for another input, so it can show no leak. Are the "
                "last weights zero, or is the output NaN?"
            )

    def try_all(self, changes: Iterable[Tensor]) -> None:
        for changed in changes:
            if leak := self._leak(changed):
                raise self._error(changed, leak)

    def _output_axes(self) -> dict[Path, list[int]]:
        count, dim, shorter = self.probe.count, self.probe.dim, self.probe.run_shorter()
        short_outputs = shorter.outputs if shorter else {}
        found = {}
        for path, axes in following_axes(self.outputs, short_outputs, count).items():
            x = self.outputs[path]
            if shorter is None and -x.ndim <= dim < x.ndim and dim % x.ndim in axes:
                axes = [dim % x.ndim]
            if axes and all(x.size(axis) % count == 0 for axis in axes):
                found[path] = axes
        if not found:
            shapes = ", ".join(format_shape(x.shape) for x in self.outputs.values()) or "no tensor"
            raise ValueError(
                f"{self.who} needs an output with an entry for each of the {count} {self.item}s, "
                f"but the module returns {shapes}"
            )
        return found

    def _moved(self, outputs: dict[Path, Tensor]) -> bool:
        pairs = [(self.outputs[path], outputs[path]) for path in self.axes]
        return any(a.shape != b.shape or differences(a, b, self.tolerance).any() for a, b in pairs)

    def _leak(self, changed: Tensor) -> Leak | None:
        outputs = self.probe.run(changed).outputs
        for path in self.axes:
            if outputs[path].shape != self.outputs[path].shape:
                raise ValueError(f"{self.who}: the output's shape depends on the input's values")
        return Change(changed, self.tolerance).leak(self.outputs, outputs, self.axes)

    def _narrowed(self, changed: Tensor, leak: Leak) -> tuple[list[int], Leak]:
        """Halve the changed indices for as long as one half alone still leaks."""
        sources = self.indices[changed]
        while len(sources) > 1:
            for half in sources.chunk(2):
                outputs = self.probe.run(torch.isin(self.indices, half)).outputs
                if found := Change(changed, self.tolerance).leak(self.outputs, outputs, self.axes):
                    sources, leak = half, found
                    break
            else:
                break
        return sources.tolist(), leak

    def _error(self, changed: Tensor, leak: Leak) -> ShapeError:
        probe = self.probe
        runs = probe.run(deep=True), probe.run(changed, deep=True), probe.run_shorter(deep=True)
        module, next_module = Change(changed, self.tolerance).culprit(*runs)
        paths = {id(part): path for path, part in probe.module.named_modules()}
        place = ", ".join(filter(None, [paths[id(module)], kind_of(module)]))
        if next_module is not None:
            place += f", in its own code before it calls {paths[id(next_module)]}"

        sources, leak = self._narrowed(changed, leak)
        cause = f"{self.item}{'s' * (len(sources) > 1)} {', '.join(map(str, sources))}"
        output = f"output {format_path(leak.path)}" if leak.path else "the output"
        fact = f"changing {cause} moved {self.item} {leak.at} of {output} by {leak.amount:.3g}"
        error = ShapeError(fact, hint=_hint(module, self.item))
        return error.within(self.who, f"the first module that leaks is {place}")


def _hint(module: nn.Module, item: str) -> str | None:
    name = type(module).__name__
    if "BatchNorm" in name:
        return "it normalizes with the statistics of the batch; LayerNorm does not"
    if item == "sample":
        if getattr(module, "batch_first", True) is False:
            return "it takes the batch on axis 1; pass batch_first=True"
        return "look for a softmax or mean over the batch, or a reshape in place of a transpose"
    if getattr(module, "bidirectional", False):
        return "its backward direction reads the future"
    if "Conv" in name:
        return "pad on the left only, by dilation * (kernel_size - 1)"
    return "look for a missing or transposed causal mask, or a statistic over all positions"
