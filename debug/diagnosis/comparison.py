"""Compares a tensor from an altered run with the same tensor from the original run."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

Shape: TypeAlias = tuple[int, ...]

# Relative differences that rounding can make, as when an FFT computes a causal convolution.
_ROUNDING = {torch.float64: 1e-11, torch.float16: 2e-3, torch.bfloat16: 2e-2}
_FLOAT32_ROUNDING = 1e-5
# An input of another size may get another kernel, and on a GPU that may be one that uses TF32.
_KERNEL_ROUNDING = {torch.float64: 1e-9, torch.float16: 1e-2, torch.bfloat16: 5e-2}
_FLOAT32_KERNEL_ROUNDING, _TF32_ROUNDING = 1e-4, 4e-3
_MASK_FILL = 1e4  # attention masks add at least this much, with a minus sign


@dataclass(frozen=True)
class Tolerance:
    """Which differences count.

    Attributes:
        relative: The relative change that is rounding. By default it depends on the dtype.
        lenient: Allow for other kernels, and count no difference that involves a NaN.
    """

    relative: float | None = None
    lenient: bool = False

    def gaps(self, before: Tensor, after: Tensor) -> Tensor:
        """How far each value moved, with zero for what rounding explains."""
        relative = self._relative(before)
        is_exact = not (before.is_floating_point() or before.is_complex())
        wide = torch.float64 if is_exact else torch.promote_types(before.dtype, torch.float32)
        before, after = before.cpu().to(wide), after.cpu().to(wide)
        nan = before.isnan() | after.isnan() if self.lenient else before.isnan() & after.isnan()
        gaps = (before - after).abs().nan_to_num(torch.inf, torch.inf)
        gaps = gaps.masked_fill((before == after) | nan, 0)
        sizes = before.abs().nan_to_num(0, 0)
        if is_exact or not (gaps.any() and sizes.any()):
            return gaps
        ordinary = (sizes > 0) & (before.real > -_MASK_FILL * 0.99)
        typical = sizes[ordinary].median() if ordinary.any() else 0
        return gaps.masked_fill(gaps <= relative * (sizes + typical), 0)

    def differ(self, before: Tensor, after: Tensor) -> bool:
        return before.shape != after.shape or bool(self.gaps(before, after).any())

    def _relative(self, x: Tensor) -> float:
        if self.relative is not None:
            return self.relative
        if not self.lenient:
            return _ROUNDING.get(x.dtype, _FLOAT32_ROUNDING)
        single = _FLOAT32_KERNEL_ROUNDING if x.device.type == "cpu" else _TF32_ROUNDING
        return _KERNEL_ROUNDING.get(x.dtype, single)


class Layout(NamedTuple):
    """One guess at how an axis of a tensor follows the axis of the input that was altered.

    Attributes:
        origins: For each entry in the altered run, the entry of the original that it should equal,
            or -1 if it may differ.
        indices: For each entry, the sample or position of the input that it belongs to.
    """

    axis: int
    origins: Tensor
    indices: Tensor


class Comparison(NamedTuple):
    """The largest difference, which is 0 if there is none, and the sample or position it is at.

    `expected` is the altered tensor, with the original's values wherever the two should be equal.
    """

    amount: float
    at: int | None
    expected: Tensor


@dataclass(frozen=True)
class Pairing:
    """Which samples or positions of an altered input equal which of the original's.

    Attributes:
        origins: For each index of the altered input, the original's index, or -1 if it is new.
        count: The original's size along the axis.
        resized: The size in some run on a smaller or larger input. The axes of a tensor that
            follow the input's are those that had another size in that run.
    """

    origins: Tensor
    count: int
    resized: int
    tolerance: Tolerance
    _known: dict[object, list[Sequence[Layout]]] = field(default_factory=dict)

    def compare(self, before: Tensor, after: Tensor, resized: Shape | None) -> Comparison | None:
        """Compare under each layout that the shapes allow, and return the best. None if none does.

        Args:
            resized: The tensor's shape in the resized run, if that is known.
        """
        if before.ndim != after.ndim:
            return None
        best, shapes = None, (tuple(before.shape), tuple(after.shape), resized)
        if shapes not in self._known:
            self._known[shapes] = list(self._layouts(*shapes))
        for layouts in self._known[shapes]:
            shape = list(before.shape)
            for layout in layouts:
                shape[layout.axis] = len(layout.origins)
            if tuple(shape) == after.shape and before.numel() and after.numel():
                found = self._compare(before, after, layouts)
                if not found.amount:
                    return found
                best = best or found
        return best

    def _compare(self, before: Tensor, after: Tensor, layouts: Sequence[Layout]) -> Comparison:
        free = torch.zeros((), dtype=torch.bool, device=after.device)
        for axis, origins, _ in layouts:
            origins = origins.to(after.device)
            before = before.index_select(axis, origins.clamp(min=0))
            free = free | along(origins < 0, axis, after.ndim)
        expected = torch.where(free, after, before)
        if torch.equal(expected, after) or not (gaps := self.tolerance.gaps(expected, after)).any():
            return Comparison(0.0, None, expected)
        at = None
        for axis, _, indices in layouts[:1]:
            at = int(
                indices[int(gaps.argmax()) // math.prod(gaps.shape[axis + 1 :]) % len(indices)]
            )
        return Comparison(float(gaps.max()), at, expected)

    def _layouts(
        self, shape: Shape, altered: Shape, resized: Shape | None
    ) -> Iterator[Sequence[Layout]]:
        if resized is None or len(resized) != len(shape):  # sizes are the only evidence
            exact = [axis for axis, size in enumerate(shape) if size == self.count]
            yield [layout for axis in exact for layout in self._merged(axis, self.count)]
            for axis, size in enumerate(shape):
                if size % self.count == 0:
                    yield from ([layout] for layout in self._merged(axis, size))
            return
        options = [
            self._of_axis(axis, size, altered[axis], resized[axis])
            for axis, size in enumerate(shape)
            if size != resized[axis]
        ]
        yield from itertools.product(*options)
        if len(options) > 1:  # one may have shrunk by chance, as when padding to the longest sample
            yield from ([layout] for each in options for layout in each)
        if options and shape[0] == resized[0] == self.count:  # as after `view(4, -1)` for 4 samples
            yield self._merged(0, self.count)
        if not options:  # the module may pad both sizes to the same one
            for size in {size for size in shape if size >= max(self.count, self.resized)}:
                yield [self._padded(a, 0, size) for a in range(len(shape)) if shape[a] == size]

    def _of_axis(self, axis: int, size: int, altered: int, resized: int) -> list[Layout]:
        if size * self.resized == resized * self.count and size % self.count == 0:
            return self._merged(axis, size)
        if size < self.count or altered < len(self.origins):
            return []
        extra = size - self.count if size - self.count == resized - self.resized else 0
        return [self._padded(axis, start, altered) for start in {0, extra // 2, extra}]

    def _merged(self, axis: int, size: int) -> list[Layout]:
        """The layouts of an axis into which other axes may have been flattened, on either side."""
        others, length = size // self.count, len(self.origins)
        entries, found = torch.arange(others * length, device="cpu"), []
        for inner in (step for step in range(1, others + 1) if others % step == 0):
            outer, indices = entries // (inner * length), entries // inner % length
            origins = (outer * self.count + self.origins[indices]) * inner + entries % inner
            found.append(Layout(axis, origins.masked_fill(self.origins[indices] < 0, -1), indices))
        return found

    def _padded(self, axis: int, start: int, size: int) -> Layout:
        """The layout of an axis that was padded to `size`, with `start` entries in front."""
        origins = (self.origins + start).masked_fill(self.origins < 0, -1)
        origins = torch.nn.functional.pad(origins, (start, size - start - len(origins)), value=-1)
        return Layout(axis, origins, torch.arange(size, device="cpu") - start)


def along(vector: Tensor, axis: int, ndim: int) -> Tensor:
    """`vector`, shaped to broadcast along `axis` of a tensor with `ndim` axes."""
    return vector.view(-1, *[1] * (ndim - 1 - axis))
