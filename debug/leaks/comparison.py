"""Compares two runs, to find outputs that a change should not have affected, and their source."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ...functional.trees.nodes import Path
from .probe import ModuleCall

# Relative differences that rounding can make, as when an FFT computes a causal convolution.
_ROUNDING = {torch.float64: 1e-11, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_DEFAULT_ROUNDING = 1e-5


class Leak(NamedTuple):
    """The tensor at `path` changed by `amount` at the index `at`, whose input had not changed."""

    path: Path
    at: int
    amount: float


@dataclass(frozen=True)
class Change:
    """An experiment that altered the input at the indices where `changed` is true."""

    changed: Tensor
    tolerance: float | None

    def leak(
        self, before: dict[Path, Tensor], after: dict[Path, Tensor], axes: dict[Path, list[int]]
    ) -> Leak | None:
        """The first of the tensors that shows a leak along its `axes`."""
        for path, x in before.items():
            if axes.get(path) and path in after and after[path].shape == x.shape:
                gaps = differences(x, after[path], self.tolerance)
                layouts = [_layouts(x.shape[axis], len(self.changed)) for axis in axes[path]]
                leaks = [self._leak(gaps, axes[path], way) for way in itertools.product(*layouts)]
                # If an axis could map to the input's in several ways, all must show a leak.
                if leaks and None not in leaks:
                    return Leak(path, *leaks[0])  # type: ignore[misc]
        return None

    def _leak(
        self, gaps: Tensor, axes: list[int], layouts: tuple[Tensor, ...]
    ) -> tuple[int, float] | None:
        for axis, indices in zip(axes, layouts, strict=True):
            mask = self.changed[indices].view(-1, *[1] * (gaps.ndim - 1 - axis))
            gaps = gaps.masked_fill(mask, 0)
        if not gaps.any():
            return None
        worst = torch.unravel_index(gaps.argmax(), gaps.shape)
        return int(layouts[0][worst[axes[0]]]), float(gaps.max())

    def culprit(
        self, before: ModuleCall, after: ModuleCall, shorter: ModuleCall | None
    ) -> tuple[nn.Module, nn.Module | None]:
        """The innermost module whose output leaks though its input does not.

        If that module's own code leaks on the way to one of its children, the child comes second.
        """
        count = len(self.changed)
        for child, altered, short in _matching_calls(before, after, shorter):
            axes = following_axes(child.outputs, short.outputs if short else {}, count)
            if self.leak(child.outputs, altered.outputs, axes):
                axes = following_axes(child.inputs, short.inputs if short else {}, count)
                if self.leak(child.inputs, altered.inputs, axes):
                    return before.module, child.module
                return self.culprit(child, altered, short)
        return before.module, None


def differences(before: Tensor, after: Tensor, tolerance: float | None) -> Tensor:
    """How far each value moved, with zero for what rounding explains."""
    tolerance = _ROUNDING.get(before.dtype, _DEFAULT_ROUNDING) if tolerance is None else tolerance
    is_exact = not (before.is_floating_point() or before.is_complex())
    wide = torch.complex128 if before.is_complex() else torch.float64
    before, after = before.cpu().to(wide), after.cpu().to(wide)
    same = (before == after) | (before.isnan() & after.isnan())
    gaps = (before - after).abs().nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)
    sizes = before.abs().nan_to_num(0, 0)
    if is_exact or not sizes.any():
        return gaps
    typical = sizes[sizes > 0].median()  # not the largest, which may be a mask's -1e9
    return gaps.masked_fill(gaps <= tolerance * (sizes + typical), 0)


def following_axes(
    tensors: dict[Path, Tensor], shorter: dict[Path, Tensor], count: int
) -> dict[Path, list[int]]:
    """Each tensor's axes that correspond to the input's: those that shrink when it does.

    Equal sizes may be a coincidence, so they decide only if there is no run on a shorter input.
    """
    found = {}
    for path, x in tensors.items():
        short = shorter.get(path)
        if short is not None and short.ndim == x.ndim:
            found[path] = [axis for axis in range(x.ndim) if x.size(axis) != short.size(axis)]
        else:
            found[path] = [axis for axis in range(x.ndim) if x.size(axis) == count]
    return found


def _layouts(size: int, count: int) -> list[Tensor]:
    """Each way to map `size` output entries to `count` input indices, as an index tensor."""
    entries = torch.arange(size)
    if size % count == 0:  # perhaps merged with other axes
        others = size // count
        return [entries // step % count for step in range(1, others + 1) if others % step == 0]
    if size > count:  # padded
        return [entries.clamp(max=count - 1)]
    return [entries + count - size]  # cropped or strided: the latest index it can stand for


def _matching_calls(
    before: ModuleCall, after: ModuleCall, shorter: ModuleCall | None
) -> Iterator[tuple[ModuleCall, ModuleCall, ModuleCall | None]]:
    """The same call in each run. Routing by value may make one run skip a module."""

    def numbered(call: ModuleCall | None) -> dict[tuple[int, int], ModuleCall]:
        calls: dict[tuple[int, int], ModuleCall] = {}
        counts: Counter[int] = Counter()
        for child in call.children if call else ():
            counts[id(child.module)] += 1
            calls[id(child.module), counts[id(child.module)]] = child
        return calls

    altered, short = numbered(after), numbered(shorter)
    for key, child in numbered(before).items():
        if key in altered:
            yield child, altered[key], short.get(key)
