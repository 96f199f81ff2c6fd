"""Chooses the parts of a model that FSDP2 gathers one at a time, and shards them."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ... import graph, layers
from ...debug.observer import Observer, TorchCall, submodule_calls
from ...functional.trees.leaves import tensors_in
from ..data.batches import Batch, map_tensors
from ..snapshots import Snapshot
from .cluster import Cluster

_STACKS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, graph.Model)


def shard(model: nn.Module, cluster: Cluster, example: Callable[[], Batch]) -> None:
    """Shard `model` over the processes. `example` gives a batch, to see where weights are used."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    # FSDP cannot split a scalar, nor gather a branch that only some of the processes take.
    branches = [module for module in model.modules() if isinstance(module, layers.Cond)]
    whole = {p for p in model.parameters() if not p.ndim}
    whole.update(p for branch in branches for p in branch.parameters())
    for parameter in whole:
        if not parameter.is_meta:
            parameter.data = parameter.data.to(cluster.device)

    # Tied weights must be gathered together, so their layers are left to the root.
    everywhere = _uses(model)
    units = {
        unit: exposed
        for unit, exposed in _units(model, exposed=False)
        if (own := _uses(unit)).keys() - whole and all(everywhere[p] == n for p, n in own.items())
    }
    exposed = [unit for unit in units if units[unit]]
    used_outside = _used_outside(model, exposed, example()) if exposed else set()
    # Each process ran different samples, but all must shard the same modules.
    votes = cluster.sum_numbers([unit in used_outside for unit in units])
    mesh = init_device_mesh(cluster.device.type, (cluster.size,))
    for unit in [*(unit for unit, vote in zip(units, votes, strict=True) if not vote), model]:
        fully_shard(unit, mesh=mesh, reshard_after_forward=True, ignored_params=whole)


def _uses(module: nn.Module) -> Counter[nn.Parameter]:
    return Counter(p for _, p in module.named_parameters(remove_duplicate=False))


def _units(module: nn.Module, *, exposed: bool) -> Iterator[tuple[nn.Module, bool]]:
    """Yield each submodule to shard, and whether a custom `forward` may read its weights."""
    exposed = exposed or not (type(module) is nn.Sequential or isinstance(module, graph.Model))
    for child in module.children():
        holds_stack = any(isinstance(inner, _STACKS) for inner in child.modules())
        is_block = isinstance(module, nn.ModuleList) and not isinstance(child, _STACKS)
        if type(child).forward is nn.Module.forward or (holds_stack and not is_block):
            yield from _units(child, exposed=exposed)
        else:
            yield child, exposed


def _used_outside(model: nn.Module, units: Sequence[nn.Module], batch: Batch) -> set[nn.Module]:
    """The `units` whose weights are used outside their own call, where FSDP has not gathered them.

    The model runs on the meta device. If that fails, every unit with no children is included.
    """
    tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    on_meta = partial(map_tensors, fn=lambda x: x.detach().to("meta"))
    stand_ins = on_meta(tensors)
    unit_of: dict[Tensor, nn.Module] = {p: unit for unit in units for p in unit.parameters()}
    owners = {stand_ins[name]: unit_of[t] for name, t in tensors.items() if t in unit_of}
    running: list[nn.Module] = []
    outside: set[nn.Module] = set()

    def note(call: TorchCall, result: Any, error: Exception | None) -> None:
        if tensors_in(result):  # Reading a dtype or a shape works on a shard too.
            used = {owners[x] for x in tensors_in(call.args, call.kwargs) if x in owners}
            outside.update(used.difference(running))

    def call(*args: Any, **kwargs: Any) -> Any:
        return torch.func.functional_call(model, stand_ins, args, kwargs)

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            stack.callback(Snapshot(module).restore)
        stack.enter_context(
            submodule_calls(model, lambda m, _: running.append(m), lambda _: running.pop())
        )
        try:
            with torch.no_grad(), Observer(lambda each: partial(note, each)):
                on_meta(batch).feed(call)
        except Exception:  # It reads values, or it has a mistake that the first batch will show.
            return outside | {unit for unit in units if not [*unit.children()]}
    return outside
