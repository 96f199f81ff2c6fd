"""Varies a module's inputs along one axis, and finds what moved that should not have."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from ...functional.trees.nodes import Path, format_path
from .comparison import Pairing, Shape, along
from .locating import Location, first_wrong, locate
from .probe import Probe, Tensors, is_dense, other_values
from .recording import Operation, Recording, headline

Axes: TypeAlias = Mapping[Path, Sequence[int]]

_MOST_BYTES = 2**30  # of intermediate results kept at once; a larger model takes more runs


class Altered(NamedTuple):
    """Altered inputs. `origins` has the original's index for each index, or -1 for a new one."""

    inputs: Tensors
    origins: Tensor


class Leak(NamedTuple):
    """The output at `path` moved by `amount` at the sample or position `at`, if it has such."""

    path: Path
    at: int | None
    amount: float

    def describe(self, item: str) -> str:
        output = f"output {format_path(self.path)}" if self.path else "the output"
        where = output if self.at is None else f"{item} {self.at} of {output}"
        return f"moved {where} by {self.amount:.3g}"


class Experiment:
    """The inputs of a module, and the `axes` of each that hold its samples, or its positions.

    Attributes:
        outputs: Those for `inputs`.
        resized: The input of another size that `resize` found to run.
        refused: The first such input for which the module raised.
        error: The first line of what it raised.
        compared: The outputs to compare, each with its shape at that other size if that is known.
        ignored: For some outputs, a mask of the entries not to compare.
    """

    def __init__(self, probe: Probe, inputs: Tensors, axes: Axes) -> None:
        self.probe, self.inputs, self.axes = probe, inputs, axes
        first = next(iter(axes))
        self.count = inputs[first].size(axes[first][0])
        self.indices = torch.arange(self.count, device="cpu")
        self.resized: Altered | None = None
        self.resized_outputs: Tensors = {}
        self.refused: Altered | None = None
        self.error = ""
        self.compared: dict[Path, Shape | None] = {}
        self.ignored: Tensors = {}

    @cached_property
    def outputs(self) -> Tensors:
        is_given = self.inputs is self.probe.inputs
        return self.probe.outputs if is_given else self.probe.run(self.inputs)

    @cached_property
    def others(self) -> Tensors:
        """Other values for each input that has the axis."""
        generator = torch.Generator().manual_seed(0)
        return {path: other_values(self.inputs[path], generator) for path in self.axes}

    def starting_from(self, inputs: Tensors) -> Experiment:
        """This experiment, for other inputs of the same shapes."""
        other = Experiment(self.probe, inputs, self.axes)
        other.resized, other.refused, other.compared = self.resized, self.refused, self.compared
        return other

    def select(self, indices: Tensor) -> Altered:
        """The inputs with only the samples or positions at `indices`, in that order."""
        inputs = dict(self.inputs)
        for path, axes in self.axes.items():
            for axis in axes:
                inputs[path] = inputs[path].index_select(axis, indices.to(inputs[path].device))
        return Altered(inputs, indices)

    def with_size(self, size: int) -> Altered:
        """The inputs cut short, or extended by repeating the last sample or position."""
        indices = torch.arange(size, device="cpu")
        inputs = self.select(indices.clamp(max=self.count - 1)).inputs
        return Altered(inputs, indices.masked_fill(indices >= self.count, -1))

    def change(self, changed: Tensor, others: Tensors) -> Altered:
        """The inputs with the values of `others` at the indices where `changed` is true."""
        inputs = dict(self.inputs)
        for path, x in others.items():
            mask = along(changed.to(x.device), self.axes[path][0], x.ndim)
            inputs[path] = torch.where(mask, x, inputs[path])
        return Altered(inputs, self.indices.masked_fill(changed, -1))

    def resize(self, sizes: Iterable[int] = ()) -> bool:
        """Run at the first of `sizes` that the module takes, to see which axes follow the input's.

        By default they are one less, and then double, for a module that needs a multiple.
        """
        for size in sizes or (self.count - 1 if self.count > 2 else self.count + 1, 2 * self.count):
            altered = self.with_size(size)
            try:
                self.resized, self.resized_outputs = altered, self.probe.run(altered.inputs)
                return True
            except Exception as error:
                self.refused, self.error = self.refused or altered, self.error or headline(error)
        return False

    def following_axes(self, path: Path) -> list[int] | None:
        """The axes of an output that have an entry, or several, for each sample or position.

        None if that is unknown, or if an axis follows the input's in another way, as by a stride.
        """
        x, other = self.outputs[path], self.resized_outputs.get(path)
        if self.resized is None or other is None or other.ndim != x.ndim:
            return None
        axes = [axis for axis in range(x.ndim) if x.size(axis) != other.size(axis)]
        size = len(self.resized.origins)
        fits = (x.size(a) * size == other.size(a) * self.count for a in axes)
        return axes if all(fits) and all(x.size(a) % self.count == 0 for a in axes) else None

    def choose_outputs(self, *, pooled: bool = False) -> None:
        """Compare the outputs that have the axis, and if `pooled` the predictions that lack it."""
        dense = {path: x for path, x in self.outputs.items() if is_dense(x) and x.ndim}
        # Integers beside floats are often indices into the batch, which a reordering does change.
        outputs = {path: x for path, x in dense.items() if x.is_floating_point()} or dense
        for i, (path, x) in enumerate(outputs.items()):
            axes = self.following_axes(path)
            # After the first, an output without positions may be a recurrent state or a cache.
            if axes or (pooled and axes == [] and (i == 0 or x.ndim == 2)):
                self.compared[path] = tuple(self.resized_outputs[path].shape)
            elif self.resized is None and i == 0 and (pooled or self.count in x.shape):
                self.compared[path] = None

    def leak(
        self, altered: Altered, outputs: Tensors, before: Tensors | None = None
    ) -> Leak | None:
        """The first of the `outputs` for `altered` that differs where it should not."""
        pairing = self._pairing(altered)
        for path, resized in self.compared.items():
            x = (self.outputs if before is None else before).get(path)
            if x is None or path not in outputs:
                continue
            if path in self.ignored and x.shape == self.outputs[path].shape:
                x = x.masked_fill(self.ignored[path], torch.nan)
            if (found := pairing.compare(x, outputs[path], resized)) and found.amount:
                return Leak(path, found.at, found.amount)
        return None

    def moved(self, outputs: Tensors) -> bool:
        """Whether any of the compared outputs differs at all from the original's."""
        differ = self.probe.tolerance.differ
        return any(p not in outputs or differ(self.outputs[p], outputs[p]) for p in self.compared)

    def trace(self, altered: Altered) -> Trace:
        """Run the original and the altered inputs again, and compare the result of every call."""
        resized = self.resized or self.refused
        shapes = Recording(self.probe, resized.inputs) if resized else None
        return Trace(self, altered, self._pairing(altered), shapes)

    def _pairing(self, altered: Altered) -> Pairing:
        resized = self.resized or self.refused
        size = len(resized.origins) if resized else self.count
        return Pairing(altered.origins, self.count, size, self.probe.tolerance)


class Trace:
    """Two recorded runs, and for each operation whether its result was as it should be.

    With a lenient tolerance, a result that differs only by rounding gets the original's values.
    Rounding then neither grows through a deep model, nor flips a choice such as that of an expert.
    """

    def __init__(
        self, experiment: Experiment, altered: Altered, pairing: Pairing, resized: Recording | None
    ) -> None:
        self.experiment, self.altered, self.pairing = experiment, altered, pairing
        self.resized = resized
        self.right: dict[Hashable, bool] = {}
        self._kept: dict[Hashable, Tensor] = {}
        self._seen: set[Hashable] = set()
        while True:
            self._room = _MOST_BYTES
            self.before = Recording(experiment.probe, experiment.inputs, self._keep)
            self.after = Recording(experiment.probe, altered.inputs, self._compare)
            self._kept.clear()
            if self._room > 0 or len(self._seen) >= len(self.before.operations):
                break

    def leak(self) -> Leak | None:
        """What still differs in the outputs."""
        return self.experiment.leak(self.altered, self.after.outputs, self.before.outputs)

    def location(self, path: Path) -> Location | None:
        """Where the output at `path` first goes wrong. None if no torch call could be seen."""
        last = self.after.makers.get(path)
        return self.locate(first_wrong([last], self.right) or last) if last else None

    def locate(self, operation: Operation) -> Location:
        return locate(operation, self.before, self.resized)

    def _keep(self, operation: Operation, x: Tensor, _: bool) -> None:
        if self._room > 0 and operation.key not in self._seen:
            self._seen.add(operation.key)
            self._kept[operation.key] = x.clone()
            self._room -= x.nbytes

    def _compare(self, operation: Operation, x: Tensor, has_own_memory: bool) -> None:
        before = self._kept.pop(operation.key, None)
        if before is None or before.dtype != x.dtype:
            return
        resized = self.resized.shape_of(operation) if self.resized else None
        if before.ndim != x.ndim:
            self.right[operation.key] = False
        elif found := self.pairing.compare(before, x, resized):
            is_right = not found.amount
            # What did not change at all, such as a range as long as the batch, is not yet wrong.
            if is_right or not torch.equal(before, x):
                self.right[operation.key] = is_right
            is_computed = has_own_memory and operation.operands and operation.is_float
            if is_right and is_computed and self.pairing.tolerance.lenient:
                x.detach().copy_(found.expected.where(~found.expected.isnan(), x))
