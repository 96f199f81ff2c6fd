"""Runs a stack of convolutions on a few samples at a time, when no gradient is needed.

Large feature maps fall out of the processor's cache, and the allocator hands their memory back to
the system between layers, which must then page it in again. Those of a few samples do neither.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..graph.steps import Step, run
from ..shapes.eager import is_unwatched_on_cpu, needs_gradient

_BYTES_PER_THREAD = 2**22  # in the largest map of a slice
_FEWEST_STEPS = 3  # with fewer, putting the slices together costs what they save
_LONGEST_BLOCK = 32  # steps; it bounds the search in a model of many parallel branches
_REMEMBERED_SHAPES = 64

Block: TypeAlias = Sequence[Step]  # steps that together take one tensor and give one
Limited: TypeAlias = Sequence[tuple[Block, int]]  # each with the most samples that it should take


def sliced(steps: Sequence[Step], is_per_sample: Callable[[Step], bool]) -> tuple[Step, ...]:
    """`steps`, with each long run of per-sample steps replaced by one that slices the batch."""
    result, start = [], 0
    while start < len(steps):
        step, blocks = steps[start], _blocks(steps, start, is_per_sample)
        count = sum(map(len, blocks))
        if count >= _FEWEST_STEPS:
            reads, writes = step.reads[:1], blocks[-1][-1].writes
            slots: Any = {"reads": reads, "writes": writes, "releases": tuple({*reads} - {*writes})}
            step = replace(step, function=_Stack(blocks).run, **slots)
        result.append(step)
        start += count if count >= _FEWEST_STEPS else 1
    return tuple(result)


def _blocks(
    steps: Sequence[Step], start: int, is_per_sample: Callable[[Step], bool]
) -> list[Block]:
    """The per-sample steps from `start` on, cut wherever only one tensor is still needed."""
    blocks: list[Block] = []
    held: set[int | None] = set(steps[start].reads[:1])
    for index in range(start, len(steps)):
        step = steps[index]
        fits = step.is_simple and held.issuperset(step.reads) and index < start + _LONGEST_BLOCK
        if not (fits and is_per_sample(step)):
            break
        held = held.union(step.writes).difference(step.releases)
        if held == set(step.writes):
            blocks.append(steps[start : index + 1])
            start = index + 1
    return blocks


class _Stack:
    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._whole = [step for block in blocks for step in block]
        self._sizes: dict[torch.Size, list[int]] = {}

    def run(self, x: Tensor) -> Tensor:
        limited: Limited = [(self._whole, x.shape[0])]
        if is_unwatched_on_cpu(x) and not needs_gradient(x) and len(x) > 1:
            most = _BYTES_PER_THREAD * torch.get_num_threads() // x.itemsize
            sizes = self._sample_sizes(x)
            if len(x) * max(sizes) > most:
                limits = [max(most // size, 1) for size in sizes]
                limited = list(zip(self._blocks, limits, strict=True))
        held = [x]
        del x
        return _run_limited(limited, held)

    def _sample_sizes(self, x: Tensor) -> list[int]:
        """The size of one sample in each block's largest map, found by running an empty batch."""
        sizes = self._sizes.get(x.shape[1:])
        if sizes is None:
            values: Any = {self._whole[0].reads[0]: x[:0]}
            sizes = []
            for block in self._blocks:
                sizes.append(1)
                for step in block:
                    with torch.no_grad():
                        run([replace(step, releases=())], values, None)
                    shapes = [values[slot].shape[1:] for slot in (*step.reads, *step.writes)]
                    sizes[-1] = max(sizes[-1], *map(math.prod, shapes))
            if len(self._sizes) >= _REMEMBERED_SHAPES:
                self._sizes.clear()
            self._sizes[x.shape[1:]] = sizes
        return sizes


def _run_limited(limited: Limited, held: list[Tensor]) -> Tensor:
    """Run blocks on the tensor in `held`. It is taken out, so as to be freed after its last use."""
    batch = held[0].shape[0]
    for fits, group in groupby(limited, lambda pair: pair[1] >= batch):
        if fits:
            steps = [step for block, _ in group for step in block]
            values: Any = {steps[0].reads[0]: held.pop()}
            run(steps, values, None)
            held.append(values.pop(steps[-1].writes[0]))
        else:
            held.append(_run_in_slices(list(group), held.pop()))
    return held.pop()


def _run_in_slices(limited: Limited, x: Tensor) -> Tensor:
    """Slice for the block with the highest limit. Those with lower limits slice again."""
    count = math.ceil(len(x) / max(limit for _, limit in limited))
    size, whole = math.ceil(len(x) / count), None
    for start in range(0, len(x), size):
        y = _run_limited(limited, [x[start : start + size]])
        if whole is None:
            is_channels_last = y.ndim == 4 and not y.is_contiguous()
            layout = torch.channels_last if is_channels_last else torch.contiguous_format
            shape = len(x), *y.shape[1:]
            whole = torch.empty(shape, dtype=y.dtype, device=y.device, memory_format=layout)
        whole[start : start + size] = y
        del y
    return whole  # type: ignore[return-value]
