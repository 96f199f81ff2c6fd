"""What the optimizer needs to know about DTensors, without importing them until it meets one."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ..shapes.eager import is_sharded


def whole(tensor: Any) -> Any:
    """Gather a DTensor into an ordinary tensor."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def placed_like(value: Any, model: Any) -> Any:
    """Shard `value` as `model` is, or gather it if `model` is not sharded."""
    if not is_sharded(model):
        return whole(value)
    if is_sharded(value):
        same = value.placements == model.placements
        return value if same else value.redistribute(model.device_mesh, model.placements)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, model.device_mesh, model.placements, src_data_rank=None)


def local_parts(tensors: list[Any]) -> list[Tensor]:
    """This process's shards of a parameter and of the tensors that go with it."""
    return [placed_like(x, tensors[0]).to_local() if is_sharded(x) else x for x in tensors]


def mixing(params: Iterable[Tensor]) -> AbstractContextManager[Any]:
    """A context in which ordinary tensors can be combined with these parameters."""
    if not any(map(is_sharded, params)):
        return nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()
