"""Every kind of data, as batches in an order that depends only on the seed and the epoch.

That is what lets a run resume in the middle of an epoch, and lets each process take its own part of
a batch without asking the others.
"""

from __future__ import annotations

import copy
import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import BatchSampler, DataLoader, TensorDataset, default_collate

from ...functional.trees.containers import deep_flatten, deep_new
from ..randomness import RandomStream, derive, isolated
from .batches import Batch, count_samples, map_leaves, mover, split_batch, take_samples
from .checksums import checksum_of
from .collate import count_kept, is_default, with_dtype

Part = tuple[Any, Any, int]

# `index_select` has no kernel for a vector of these.
_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)


@dataclass(frozen=True)
class Reader:
    """The device, dtype and seed that this process reads data with, its rank and the world size."""

    device: torch.device
    dtype: torch.dtype
    seed: int = 0
    rank: int = 0
    size: int = 1

    def share(self, samples: Any) -> tuple[Any, int]:
        """This rank's samples and their number. A rank that gets none has them all, and 0."""
        if self.size == 1:
            return samples, len(samples)
        part = samples[self.rank :: self.size]
        return (part if len(part) else samples), len(part)

    def stream(self, epoch: int, *owners: Any) -> RandomStream:
        """Call `set_epoch` on `owners`, and return a random stream that all ranks share."""
        own = None
        for owner in owners:
            if hasattr(owner, "set_epoch"):
                owner.set_epoch(epoch)
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                own = generator, derive(generator.initial_seed(), epoch)
        return RandomStream(derive(self.seed, "order", epoch), own=own)


class Source:
    """Data that can be read from any batch of any epoch.

    Attributes:
        length: The number of batches in an epoch, if it is known.
        layout: How the data is batched, which must not change if a run resumes within an epoch.
    """

    def __init__(self, reader: Reader, data: Any, length: int | None, **layout: object) -> None:
        self.reader, self._data = reader, data
        self.length = length
        self.layout = {"batches": length, **layout}

    @functools.cached_property
    def checksum(self) -> str | None:
        """Identifies data that is in memory, on any device. It is `None` for other data."""
        return checksum_of(self._data)

    def batches(self, epoch: int = 0, skip: int = 0) -> Iterator[Batch]:
        """This process's part of each batch of `epoch` after the first `skip`."""
        move = mover(self.reader.device, self.reader.dtype)
        empty = skip == 0
        for inputs, targets, samples in self._parts(epoch, skip):
            empty = False
            yield Batch(move(inputs), move(targets), samples)
        if empty:
            raise ValueError(
                "the data gave no batches\n  hint: it is empty, or can be read only once, "
                "or is smaller than one batch and has drop_last=True"
            )

    def tiny_last_batch(self) -> Batch | None:
        """A batch like the epoch's last, if that is known to leave some process one sample."""
        return None

    def _is_tiny(self, samples: int, batch_size: int) -> bool:
        return samples > batch_size and 0 < samples % batch_size < 2 * self.reader.size

    def _parts(self, epoch: int, skip: int) -> Iterator[Part]:
        raise NotImplementedError


class Arrays(Source):
    """Tensors and arrays in memory. Each batch is one `index_select` from each."""

    def __init__(
        self, reader: Reader, pair: Any, batch_size: int, shuffle: bool, drop_last: bool
    ) -> None:
        self._pair = map_leaves(tuple(pair), _as_array)
        self._samples = count_samples(*self._pair, strict=True)
        self._batch_size, self._shuffle = batch_size, shuffle
        self._used = self._samples - (self._samples % batch_size if drop_last else 0)
        length = len(range(0, self._used, batch_size))
        layout = {"samples": self._samples, "size": batch_size, "shuffle": shuffle}
        super().__init__(reader, self._pair, length, **layout)

    def tiny_last_batch(self) -> Batch | None:
        if not self._is_tiny(self._used, self._batch_size):
            return None
        return next(self.batches(skip=self._used // self._batch_size))

    def _parts(self, epoch: int, skip: int) -> Iterator[Part]:
        order = torch.arange(self._samples, device="cpu")
        if self._shuffle:
            generator = torch.Generator().manual_seed(derive(self.reader.seed, "order", epoch))
            order = torch.randperm(self._samples, generator=generator, device="cpu")
        leaves = deep_flatten(self._pair)[0].values()
        if all(isinstance(leaf, Tensor) and leaf.device == self.reader.device for leaf in leaves):
            order = order.to(self.reader.device)

        # A gather copies, so a model that works in place cannot change the user's data.
        def gather(tree: Any) -> Any:
            if isinstance(tree, Tensor):
                index = rows.to(tree.device)
                return tree[index] if tree.dtype in _UNSIGNED else tree.index_select(0, index)
            return tree[rows.numpy()] if isinstance(tree, np.ndarray) else deep_new(tree, gather)

        inputs, targets = self._pair
        for start in range(skip * self._batch_size, self._used, self._batch_size):
            rows, samples = self.reader.share(order[start : start + self._batch_size])
            yield gather(inputs), gather(targets), samples


class Indexed(Source):
    """A loader with a batch sampler, rebuilt so that a process loads only its own samples."""

    def __init__(self, reader: Reader, loader: DataLoader[Any]) -> None:
        layout = {"size": loader.batch_size, "sampler": type(loader.sampler).__name__}
        super().__init__(reader, loader.dataset, _length(loader), **layout)
        self._original = loader
        self._sampler = _ReplaceableSampler()
        self._generator = torch.Generator(_loading_device(loader))
        self._loader = DataLoader(
            loader.dataset,
            batch_sampler=self._sampler,
            generator=self._generator,
            collate_fn=with_dtype(loader.collate_fn, reader.dtype),
            **{name: getattr(loader, name) for name in _LOADER_OPTIONS},
        )

    def tiny_last_batch(self) -> Batch | None:
        sampler, reader = self._original.batch_sampler, self.reader
        if type(sampler) is not BatchSampler or sampler.drop_last:
            return None
        samples = _length(sampler.sampler) or 0
        if not self._is_tiny(samples, sampler.batch_size):
            return None
        # Use the first samples, since workers would load the whole epoch to reach the last.
        with _loading_device(self._original):
            first = next(isolated(sampler, reader.stream(0, sampler.sampler)))
            rows, count = reader.share(first[: samples % sampler.batch_size])
            inputs, targets, count = self._part(next(self._load(iter([rows]))), count)
        move = mover(reader.device, reader.dtype)
        return Batch(move(inputs), move(targets), count)

    def _parts(self, epoch: int, skip: int) -> Iterator[Part]:
        loader, reader = self._original, self.reader
        sampler: Any = loader.batch_sampler
        stream = reader.stream(epoch, loader.dataset, sampler, getattr(sampler, "sampler", None))
        # A worker's random state depends on the batches it has loaded, so reload the skipped ones.
        reloaded = skip if loader.num_workers else 0
        order = itertools.islice(isolated(sampler, stream, chunk=256), skip - reloaded, None)
        counts: deque[int] = deque()

        def shares() -> Iterator[list[int]]:
            for indices in order:
                mine, samples = reader.share(indices)
                counts.append(samples)
                yield mine

        self._generator.manual_seed(derive(reader.seed, "workers", epoch, reader.rank))
        parts = (self._part(batch, counts.popleft()) for batch in self._load(shares()))
        return _loaded(itertools.islice(parts, reloaded, None), loader)

    def _part(self, batch: Any, samples: int) -> Part:
        inputs, targets = split_batch(batch)
        if samples and not is_default(self._original.collate_fn):
            samples = count_kept(inputs, targets, samples)
        return inputs, targets, samples

    def _load(self, indices: Iterator[list[int]]) -> Iterator[Any]:
        loader = self._original
        stacks = loader.collate_fn is default_collate and not loader.num_workers
        if stacks and type(dataset := loader.dataset) is TensorDataset and not loader.pin_memory:
            # One gather gives what the loader would stack from single rows.
            yield from (dataset[torch.as_tensor(rows, device="cpu")] for rows in indices)
        else:
            self._sampler.indices = indices
            yield from self._loader


_LOADER_OPTIONS = (
    *("pin_memory", "timeout", "num_workers", "worker_init_fn"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class _ReplaceableSampler:
    """A batch sampler whose contents can be replaced between epochs."""

    indices: Iterator[list[int]]

    def __iter__(self) -> Iterator[list[int]]:
        return self.indices


class Stream(Source):
    """Any other iterable of batches. Every process reads all of it and keeps its own rows."""

    def __init__(self, reader: Reader, batches: Iterable[Any]) -> None:
        data = batches.dataset if isinstance(batches, DataLoader) else batches
        super().__init__(reader, data, _length(batches), size=getattr(batches, "batch_size", None))
        if type(batches) is DataLoader and is_default(batches.collate_fn):
            batches = copy.copy(batches)
            batches.collate_fn = with_dtype(batches.collate_fn, reader.dtype)
        self._batches = batches

    def _parts(self, epoch: int, skip: int) -> Iterator[Part]:
        batches, reader = self._batches, self.reader
        owners = (getattr(batches, name, None) for name in ("dataset", "sampler"))
        stream = reader.stream(epoch, batches, *owners)
        loaded = itertools.islice(isolated(batches, stream), skip, None)
        for batch in _loaded(loaded, batches) if isinstance(batches, DataLoader) else loaded:
            pair = split_batch(batch)
            samples = count_samples(*pair, strict=reader.size > 1)
            mine = reader.share(range(samples))[1]
            if 0 < mine < samples:
                pair = take_samples(pair, slice(reader.rank, None, reader.size), samples)
            yield *pair, mine


def _loading_device(loader: DataLoader[Any]) -> torch.device:
    """The default device that a loader needs, since its sampler draws numbers there."""
    return torch.device("cpu") if loader.generator is None else loader.generator.device


def _loaded(batches: Iterator[Any], loader: DataLoader[Any]) -> Iterator[Any]:
    device = _loading_device(loader)
    return batches if torch.get_default_device() == device else isolated(batches, device)


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, PackedSequence):
        raise TypeError(
            "a PackedSequence is one batch, and cannot be cut into others\n"
            "  hint: pack each batch in the collate_fn of a DataLoader"
        )
    if isinstance(leaf, Tensor):
        return leaf.detach()
    if not hasattr(leaf, "__array__"):
        raise TypeError(
            f"expected the data to hold tensors or arrays, got {type(leaf).__name__}\n"
            "  hint: convert a list of numbers with torch.tensor"
        )
    array = np.asarray(leaf)
    if array.dtype.kind not in "biufc":
        raise TypeError(f"expected arrays of numbers, got one of {array.dtype}")
    return array


def _length(batches: Any) -> int | None:
    try:
        return len(batches)
    except TypeError:
        return None
