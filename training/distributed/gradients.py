"""Averages over the processes the gradients that DDP and FSDP would leave out."""

from __future__ import annotations

import contextlib
import functools

import torch
from torch import Tensor, nn

from ...shapes.eager import is_sharded
from .cluster import Cluster
from .placement import find_ddp


class Averaging:
    """Leaves every process with the same gradients after the last backward pass of a step.

    DDP waits for a gradient of every parameter that was trainable when it was built, even if a
    batch skips a branch, and ignores parameters unfrozen later. `find_unused_parameters` is no fix:
    it fails with reentrant checkpointing, and warns whenever it finds none.
    """

    def __init__(self, model: nn.Module, cluster: Cluster) -> None:
        self._cluster, self._ddp = cluster, find_ddp(model)
        self._awaited: list[Tensor] = []
        self._outside: list[Tensor] = [p for p in model.parameters() if not is_sharded(p)]
        if (ddp := self._ddp) is not None:
            named = ddp.module.named_parameters()
            managed = [p for name, p in named if name not in ddp.parameters_to_ignore]
            self._outside = [p for p in managed if not p.requires_grad]
            if not (ddp.find_unused_parameters or ddp.static_graph):
                self._awaited = [p for p in managed if p.requires_grad]

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """DDP's `no_sync`, for each batch of a step except the last."""
        # FSDP always syncs, since unsharded gradients would not fit. So does DDP's `static_graph`.
        ddp = self._ddp
        return contextlib.nullcontext() if ddp is None or ddp.static_graph else ddp.no_sync()

    def backward(self, loss: Tensor) -> None:
        """Run a step's last backward pass, and finish averaging."""
        missing = dict(enumerate(self._awaited))

        def arrived(index: int, gradient: Tensor) -> None:
            missing.pop(index, None)

        with contextlib.ExitStack() as hooks:
            for index, parameter in missing.items():
                if parameter.requires_grad:
                    hooks.enter_context(parameter.register_hook(functools.partial(arrived, index)))
            loss.backward()
        outside = [p for p in self._outside if p.requires_grad and self._cluster.size > 1]
        if not (parameters := [*self._awaited, *outside]):
            return
        local = [p.grad is not None for p in parameters]
        _backward_zeros(list(missing.values()))
        users = self._cluster.any_of_each(local)
        for index, (parameter, used) in enumerate(zip(parameters, users, strict=True)):
            if not used:
                parameter.grad = None  # So that momentum and weight decay leave it alone.
            elif index >= len(self._awaited):
                self._average(parameter)

    def _average(self, parameter: Tensor) -> None:
        own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        mean = self._cluster.sum(own.to_dense().contiguous()) / self._cluster.size
        parameter.grad = mean.to_sparse(1) if own.is_sparse else own.copy_(mean)


def _backward_zeros(parameters: list[Tensor]) -> None:
    """Give DDP the gradients that it is still waiting for, also of parameters frozen since."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    if parameters:
        torch.autograd.backward(parameters, [torch.zeros_like(p) for p in parameters])
    for parameter in frozen:
        parameter.requires_grad_(False)
