"""Checksums of in-memory data, by which a resumed run recognises its samples."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from ...functional.trees.containers import deep_flatten
from .batches import mover

# Data is copied to contiguous CPU memory in chunks of about this many elements.
_CHUNK = 2**22


def checksum_of(data: Any) -> str | None:
    """The CRC-32 of a container or a dataset, or `None` if a part of it is loaded on demand."""
    leaves, crc = list(_leaves(data)), 0
    if not all(isinstance(leaf, (Tensor, np.ndarray, Number, np.bool_, str)) for leaf in leaves):
        return None
    for leaf in leaves:
        for chunk in _chunks(leaf):
            crc = zlib.crc32(chunk, crc)
    return f"{crc:08x}"


def _leaves(data: Any) -> Iterator[Any]:
    for leaf in deep_flatten(data)[0].values():
        match leaf:
            case TensorDataset(tensors=contents) | ConcatDataset(datasets=contents):
                yield from _leaves(contents)
            case Subset(dataset=dataset, indices=indices):
                yield from _leaves((dataset, torch.as_tensor(indices, device="cpu")))
            case Tensor() if leaf.is_nested:
                yield from leaf.unbind()
            case Tensor() if leaf.layout is not torch.strided:
                sparse = leaf.to_sparse_coo().coalesce()
                yield from (sparse.indices(), sparse.values())
            case np.ndarray() if leaf.dtype.kind not in "biufc":
                yield from _leaves(leaf.tolist())
            case _:
                yield leaf


def _chunks(leaf: Any) -> Iterator[Any]:
    if not isinstance(leaf, (Tensor, np.ndarray)):
        yield repr(leaf).encode()
        return
    yield repr(tuple(leaf.shape)).encode()
    rows = leaf if leaf.ndim else leaf[None]
    step = _CHUNK // max(math.prod(rows.shape[1:]), 1) or 1
    to_cpu = mover(torch.device("cpu"), torch.float64)
    for start in range(0, len(rows), step):
        chunk = to_cpu(rows[start : start + step])
        # A fresh copy has neither odd strides nor a lazy conjugation, which `view` refuses.
        flat = chunk.new_empty(chunk.shape).copy_(chunk.detach()).view(-1)
        yield flat.view(torch.uint8).numpy()
