"""Puts a model on its device, and spreads it over the processes with DDP or FSDP2."""

from __future__ import annotations

import itertools
import os
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ... import graph
from ...shapes.eager import is_sharded
from ..data.batches import Batch
from .cluster import Cluster
from .fsdp import shard

Device = torch.device | str | None


def choose_device(model: nn.Module, requested: Device) -> torch.device:
    """The requested device, or else the model's. Under `torchrun`, "cuda" is this process's GPU."""
    if requested is None:
        devices = (tensor.device for tensor in _tensors(model) if not tensor.is_meta)
        requested = next(devices, torch.get_default_device())
    device = torch.device(requested)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type == "meta":
        raise ValueError("the meta device computes nothing\n  hint: pass device='cpu' or 'cuda'")
    if device.index is not None:
        return device
    index = os.environ.get("LOCAL_RANK") or torch.accelerator.current_device_index()
    return torch.device(device.type, int(index))


def array_dtype(model: nn.Module) -> torch.dtype:
    """What NumPy's float64 is converted to for `model`."""
    wide = any(parameter.dtype == torch.float64 for parameter in model.parameters())
    return torch.float64 if wide else torch.float32


def is_meta(model: nn.Module) -> bool:
    return any(tensor.is_meta for tensor in _tensors(model))


def has_shards(model: nn.Module) -> bool:
    """True if any parameter is a DTensor."""
    return any(map(is_sharded, model.parameters()))


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside the wrappers of DDP and `torch.compile`, whose names have no prefix."""
    inner = model.module if isinstance(model, DistributedDataParallel) else _uncompiled(model)
    return model if inner is model else unwrap(inner)


def place(
    model: nn.Module, cluster: Cluster, *, seed: int, example: Callable[[], Batch] | None
) -> None:
    """Give `model` real weights on the device, the same in every process.

    Args:
        example: Gives a batch, if the model is to be sharded.
    """
    meta = is_meta(model)
    real = next((name for name, p in model.named_parameters() if not p.is_meta), None)
    if meta and real is not None:
        raise ValueError(
            f"part of the model is on the meta device, but {real} has values, which drawing the "
            "weights would replace\n  hint: call rv.initialize on the part that has none"
        )
    if not meta:
        cluster.copy_from_first(tensor for tensor in _tensors(model) if not is_sharded(tensor))
    if not has_shards(model):
        if example is not None and cluster.size > 1:
            shard(model, cluster, example)
        elif not meta and any(tensor.device != cluster.device for tensor in _tensors(model)):
            model.to(cluster.device)
    if meta:
        own = getattr(model, "seed", None)
        graph.initialize(model, seed=own if isinstance(own, int) else seed, device=cluster.device)


def replicate(model: nn.Module, cluster: Cluster) -> nn.Module:
    """The module to call so that gradients are averaged."""
    wrapped = has_shards(model) or find_ddp(model) is not None
    return model if cluster.size == 1 or wrapped else DistributedDataParallel(model)


def reshard(model: nn.Module) -> None:
    """Put FSDP's shards back, which a forward pass with no backward can leave gathered."""
    for module in model.modules():
        if hasattr(type(module), "reshard"):
            module.reshard()  # type: ignore[operator]


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def find_ddp(model: nn.Module) -> DistributedDataParallel | None:
    model = _uncompiled(model)
    return model if isinstance(model, DistributedDataParallel) else None


def _uncompiled(model: nn.Module) -> nn.Module:
    return dict(model.named_children()).get("_orig_mod", model)
