"""Tells what kind of data a user passed, and chooses the source that reads it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sized
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

from ..options import require_count
from .batches import split_batch
from .collate import collate_pairs
from .sources import Arrays, Indexed, Reader, Source, Stream

DEFAULT_BATCH_SIZE = 32


def as_source(
    data: Any,
    reader: Reader,
    batch_size: int,
    *,
    shuffle: bool = False,
    drop_last: bool = False,
    targets: bool = True,
    lenient: bool = False,
) -> Source:
    """Choose how to read `data`.

    Args:
        targets: Whether tensors and containers are a pair, and not the inputs alone.
        lenient: Whether a loader may differ from `batch_size`, which was meant for other data.
    """
    require_count("batch_size", batch_size)
    if type(data) is TensorDataset:
        return Arrays(reader, split_batch(data.tensors), batch_size, shuffle, drop_last)
    if isinstance(data, (tuple, list, Mapping, str, bytes)) or hasattr(data, "__array__"):
        pair = _pair(data) if targets else (data, None)
        return Arrays(reader, pair, batch_size, shuffle, drop_last)

    if isinstance(data, IterableDataset):
        data = DataLoader(data, batch_size, collate_fn=collate_pairs, drop_last=drop_last)
    elif hasattr(data, "__getitem__") and isinstance(data, Sized):
        dataset: Any = data
        shuffle = shuffle and len(data) > 0
        data = DataLoader(
            dataset, batch_size, shuffle, collate_fn=collate_pairs, drop_last=drop_last
        )
    elif not isinstance(data, Iterable):
        raise _not_data(data)
    elif not lenient and batch_size not in (DEFAULT_BATCH_SIZE, getattr(data, "batch_size", None)):
        raise ValueError(
            f"batch_size={batch_size} has no effect on a {type(data).__name__}, which makes its "
            "own batches\n  hint: set the size there"
        )
    elif drop_last and not getattr(data, "drop_last", False):
        raise ValueError(
            f"drop_last=True has no effect on a {type(data).__name__}, which makes its own "
            "batches\n  hint: set it there"
        )
    if not isinstance(data, DataLoader):
        return Stream(reader, data)

    samplers = data.sampler, getattr(data.batch_sampler, "sampler", None)
    if reader.size > 1 and any(isinstance(sampler, DistributedSampler) for sampler in samplers):
        raise ValueError(
            "each batch is already split among the processes, so a DistributedSampler would lose "
            "samples\n  hint: remove it, and give the DataLoader the global batch size"
        )
    plain = type(data).__iter__ is DataLoader.__iter__
    if plain and data.batch_sampler is not None and not isinstance(data.dataset, IterableDataset):
        return Indexed(reader, data)
    return Stream(reader, data)


def _pair(data: Any) -> Any:
    # A list of two containers could as well be two samples or two batches.
    arrays = isinstance(data, list) and all(hasattr(item, "__array__") for item in data)
    if (arrays or isinstance(data, tuple)) and len(data) == 2:
        return data
    raise _not_data(data)


def _not_data(data: Any) -> TypeError:
    got = type(data).__name__
    hint = "for data without targets, pass (inputs, None)"
    if isinstance(data, tuple):
        got, hint = f"a tuple of {len(data)}", "group several inputs, as in ((a, b), targets)"
    elif isinstance(data, list):
        hint = "wrap a list of samples in DataLoader(samples, batch_size), and a list of batches "
        hint += "in DataLoader(batches, batch_size=None)"
    return TypeError(
        f"expected data as (inputs, targets), a Dataset or a DataLoader, got {got}\n  hint: {hint}"
    )
