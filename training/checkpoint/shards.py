"""Stores each process's part of a DTensor, and reassembles the parts for any other sharding."""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...models.io.safetensors_files import TensorFile, write_tensors
from ...shapes.eager import is_sharded

# Where `torch.distributed.checkpoint`'s safetensors reader looks for each shard's position.
_OFFSETS = "DCP_SHARDING_INFO"


class Shard(NamedTuple):
    offsets: list[int]
    values: Tensor


def write_shards(path: Path, tensors: Mapping[str, Any], rank: int) -> None:
    """Write this rank's shards. Replicated and plain tensors are written by their first rank."""
    mine = {}
    for name, tensor in tensors.items():
        is_copy = rank > 0
        if is_sharded(tensor):
            axes = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
            is_copy = any(placement.is_replicate() and index for placement, index in axes)
        if not is_copy:
            mine[name] = _local_shard(tensor)
    if mine:
        offsets = {name: {"saved_offsets": shard.offsets} for name, shard in mine.items()}
        values = {name: shard.values for name, shard in mine.items()}
        write_tensors(path, values, {_OFFSETS: json.dumps(offsets)})


def shards_in(files: Iterable[TensorFile]) -> dict[str, list[Shard]]:
    """The shards of each tensor. A file that has no offsets holds whole tensors."""
    shards = defaultdict(list)
    for file in files:
        offsets = json.loads(file.metadata.get(_OFFSETS, "{}"))
        for name, values in file.tensors.items():
            start = offsets[name]["saved_offsets"] if offsets else [0] * values.ndim
            shards[name].append(Shard(start, values))
    return dict(shards)


def whole_shape(name: str, shards: list[Shard]) -> torch.Size:
    ends = [[a + n for a, n in zip(s.offsets, s.values.shape, strict=True)] for s in shards]
    shape = torch.Size(map(max, zip(*ends, strict=True)))
    if sum(shard.values.numel() for shard in shards) != shape.numel():
        raise ValueError(f"the shards of {name} do not add up to it")
    return shape


def fill(tensor: Tensor, shards: list[Shard]) -> Tensor:
    """Copy the overlapping part of each shard into `tensor`, or into a DTensor's local shard."""
    own = _local_shard(tensor)
    for shard in shards:
        target, source = own.values, shard.values
        for dim, (ours, theirs) in enumerate(zip(own.offsets, shard.offsets, strict=True)):
            start = max(ours, theirs)
            length = min(ours + target.shape[dim], theirs + source.shape[dim]) - start
            if length <= 0:
                break
            target = target.narrow(dim, start - ours, length)
            source = source.narrow(dim, start - theirs, length)
        else:
            target.copy_(source)
    return tensor


def sharded_alike(tensors: Mapping[str, Any]) -> dict[str, str]:
    """For each DTensor, the name of the first one with its shape, mesh and placements."""
    first: dict[Any, str] = {}
    return {
        name: first.setdefault((x.shape, x.device_mesh, x.placements), name)
        for name, x in tensors.items()
        if is_sharded(x)
    }


def empty_sharded(shape: torch.Size, dtype: torch.dtype, candidates: list[Any]) -> Tensor:
    """An empty DTensor with the placements of the first candidate of that shape, or replicated."""
    from torch.distributed.tensor import empty

    like = next((x for x in candidates if x.shape == shape), None)
    if like is None:
        return empty(shape, dtype=dtype, device_mesh=candidates[0].device_mesh)
    return empty(shape, dtype=dtype, device_mesh=like.device_mesh, placements=like.placements)


def _local_shard(tensor: Any) -> Shard:
    if not is_sharded(tensor):
        return Shard([0] * tensor.ndim, tensor)
    (chunk,) = tensor.__create_chunk_list__()  # what torch's own checkpoints ask of a DTensor
    return Shard(list(chunk.offsets), tensor.to_local())
