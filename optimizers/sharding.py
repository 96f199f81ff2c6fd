"""Helpers for DTensors, which import `torch.distributed.tensor` only when they are given one."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ..shapes.eager import is_sharded


def gathered(tensor: Any) -> Any:
    """Gather a DTensor into an ordinary tensor."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed_like(value: Any, like: Any) -> Any:
    """Give `value` the placements of `like`, or gather it if `like` is not a DTensor."""
    if not is_sharded(like):
        return gathered(value)
    if is_sharded(value):
        same = value.placements == like.placements
        return value if same else value.redistribute(like.device_mesh, like.placements)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


def local_part(tensor: Any) -> Any:
    """This process's shard of a DTensor, or any other tensor as it is."""
    return tensor if type(tensor) is Tensor or not is_sharded(tensor) else tensor.to_local()


def local_parts(tensors: list[Any]) -> list[Tensor]:
    """The local shards of a parameter, which comes first, and of its gradient and state."""
    return [placed_like(x, tensors[0]).to_local() if is_sharded(x) else x for x in tensors]


def allow_plain_tensors(params: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """A context in which ordinary tensors can be combined with these parameters."""
    if not any(map(is_sharded, params)):
        return nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()
