"""Puts a model on its device, and spreads it over the processes with DDP or FSDP2."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import graph
from .cluster import Cluster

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


def is_sharded(tensor: object) -> bool:
    """Whether `tensor` is a DTensor, without the cost of importing that class."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "to_local")


def sharded_parameter(model: nn.Module) -> Any:
    """A parameter of `model` that is a DTensor, or `None`."""
    return next(filter(is_sharded, model.parameters()), None)


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside the wrappers of DDP and `torch.compile`, whose names have no prefix."""
    if isinstance(model, DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def place(model: nn.Module, cluster: Cluster, *, shard: bool, seed: int) -> None:
    """Give `model` real weights on the device, the same in every process, and shard it if asked."""
    meta = is_meta(model)
    real = next((name for name, p in model.named_parameters() if not p.is_meta), None)
    if meta and real is not None:
        raise ValueError(
            f"part of the model is on the meta device, but {real} has values, which drawing the "
            "weights would replace\n  hint: call rv.initialize on the part that has none"
        )
    if sharded_parameter(model) is None:
        if not meta:
            cluster.copy_from_first(_tensors(model))
        if shard and cluster.size > 1:
            _shard(model, cluster)
        elif not meta:
            model.to(cluster.device)
    if meta:
        own = getattr(model, "seed", None)
        graph.initialize(model, seed=own if isinstance(own, int) else seed, device=cluster.device)


def replicate(model: nn.Module, cluster: Cluster, *, unused: bool) -> nn.Module:
    """The module to call so that gradients are averaged. `unused` says that some get none."""
    spread = sharded_parameter(model) is not None or find_ddp(model) is not None
    if cluster.size == 1 or spread:
        return model
    return DistributedDataParallel(model, find_unused_parameters=cluster.any(unused))


def without_averaging(model: nn.Module) -> contextlib.AbstractContextManager[Any]:
    """Keep DDP's gradients local. FSDP goes on averaging, since whole gradients would not fit."""
    ddp = find_ddp(model)
    return contextlib.nullcontext() if ddp is None else ddp.no_sync()


@contextlib.contextmanager
def mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Put `model` in training or evaluation mode, and afterwards each module back in its own."""
    before = [(module, module.training) for module in model.modules()]
    model.train(training)
    try:
        yield
    finally:
        for module, was in before:
            module.training = was
            # A forward pass with no backward can leave FSDP's whole weights in place of its shards.
            if hasattr(type(module), "reshard"):
                module.reshard()  # type: ignore[operator]


def _tensors(model: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def find_ddp(model: nn.Module) -> DistributedDataParallel | None:
    model = model._modules.get("_orig_mod") or model
    return model if isinstance(model, DistributedDataParallel) else None


def _shard(model: nn.Module, cluster: Cluster) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def uses(module: nn.Module) -> Counter[int]:
        return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))

    mesh = init_device_mesh(cluster.device.type, (cluster.size,))
    everywhere = uses(model)
    # Tied weights must be gathered together, so their layers are left to the root.
    units = [
        unit
        for unit in _units(model)
        if (own := uses(unit)) and all(everywhere[key] == count for key, count in own.items())
    ]
    for unit in [*units, model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True)


def _units(module: nn.Module) -> Iterator[nn.Module]:
    """The parts that FSDP gathers one at a time: children, or the blocks of a stack inside them."""
    stacks = (nn.ModuleList, nn.ModuleDict, nn.Sequential, graph.Model)
    for child in module.children():
        holds_stack = any(isinstance(inner, stacks) for inner in child.modules())
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, stacks)
        if type(child).forward is nn.Module.forward or (holds_stack and not is_block):
            yield from _units(child)
        else:
            yield child
