"""Wraps a DataLoader's `collate_fn` to convert float64, and counts the samples that it keeps."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate, default_convert

from ...functional.trees.containers import deep_flatten, deep_new
from .batches import array_shapes, from_numpy, map_leaves, split_batch

Collate = Callable[[Any], Any]


def collate_pairs(samples: list[Any]) -> Any:
    """`default_collate` for samples whose targets may be `None`."""
    inputs, targets = zip(*map(split_batch, samples), strict=True)
    return default_collate([*inputs]), None if targets[0] is None else default_collate([*targets])


def is_default(collate: Collate) -> bool:
    """Whether `collate` only makes tensors of its samples, unlike one that a user wrote."""
    return collate in (default_collate, default_convert, collate_pairs)


def with_dtype(collate: Collate, dtype: torch.dtype) -> Collate:
    """Make a default `collate` turn NumPy's and Python's float64 into tensors of `dtype`."""
    if collate is default_convert:
        return functools.partial(_convert, dtype)
    if dtype is torch.float64 or not is_default(collate):
        return collate
    return functools.partial(_collate_float32, collate)


def count_kept(inputs: Any, targets: Any, loaded: int) -> int:
    """How many samples a user's collate function made of `loaded`, since it may drop some."""
    shapes = [shape for shape in array_shapes(inputs, targets).values() if shape]
    time_first = all(shape[1:2] == (loaded,) for shape in shapes)
    if time_first or any(shape[0] == loaded for shape in shapes):
        return loaded
    # Inputs may be concatenated, as the nodes of graphs are, so take the shortest first axis.
    return min(shape[0] for shape in shapes)


def _convert(dtype: torch.dtype, batch: Any) -> Any:
    def convert(leaf: Any) -> Any:
        numpy = isinstance(leaf, (np.ndarray, np.float64))
        return from_numpy(np.asarray(leaf), dtype) if numpy else leaf

    return default_convert(map_leaves(batch, convert))


def _collate_float32(collate: Collate, samples: Any) -> Any:
    if any(map(_is_float64, deep_flatten(samples[0])[0].values())):
        samples = deep_new(samples, lambda leaf: np.float32(leaf) if _is_float64(leaf) else leaf)
    return collate(samples)


def _is_float64(leaf: Any) -> bool:
    return isinstance(leaf, float) or (
        isinstance(leaf, np.ndarray) and leaf.dtype.type is np.float64
    )
