"""Skips a step of one of torch's own optimizers, by a flag on the device.

The fused kernels of SGD, Adam and AdamW take the flag. Any other step is taken and then undone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ...shapes.eager import is_sharded
from ..sharding import local_parts
from .backup import Backup, memory_of
from .fused import can_fuse, is_kernel_safe
from .hyperparameters import Group

# With more bytes of parameters and state, copying them would take longer than waiting for the flag.
_UNDO_LIMIT = 2**26

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


class TorchSkipper:
    """The part of a `Skipper` that is for `torch.optim`."""

    def __init__(self, optimizer: Optimizer, *, final: bool) -> None:
        self._optimizer, self._final = optimizer, final
        self._backup, self._memory = Backup(()), list[object]()
        # The entries and `step` tensors of parameters whose count is on the device for now.
        self._host_steps: list[tuple[dict[str, Any], Tensor]] = []
        # For each step that may be undone: the state's scalars on the host, and their old values.
        self._scalars: dict[int, tuple[list[Tensor], Tensor]] = {}

    def plan(self, index: int) -> Callable[[Tensor], None] | None:
        """A function that takes step `index` unless its flag is set, if there can be one."""
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        if type(optimizer) is not getattr(torch.optim, type(optimizer).__name__, None):
            return None  # A subclass, or another library's, may raise an error on NaN.
        # State that a skipped step made would not be that of a first step.
        stateful = [group for group in groups if not _is_stateless(optimizer, group)]
        if not all(optimizer.state.get(p) for group in stateful for p in with_gradients(group)):
            return None
        if type(optimizer) in (SGD, Adam, AdamW) and all(map(self._fuses, groups)):
            return self._step_fused

        params = [param for group in groups for param in with_gradients(group)]
        state = [value for param in params for value in optimizer.state.get(param, {}).values()]
        # After a skip the counts on the host are ahead, so no later step may use them.
        if not self._final or self._host_steps or not all(map(_is_dense, (*params, *state))):
            return None
        tensors = [*params, *(x for x in state if x.ndim or not x.is_cpu)]
        if sum(x.nbytes for x in tensors) > _UNDO_LIMIT:
            return None
        scalars = [x for x in state if x.is_cpu and not x.ndim]
        return partial(self._step_and_undo, index, tensors, scalars)

    def settle(self, skipped: Sequence[bool]) -> None:
        """Leave the optimizer's state as it would be had no skipped step been called."""
        if self._host_steps:
            counts = torch.stack([entries["step"] for entries, _ in self._host_steps]).tolist()
            for (entries, step), count in zip(self._host_steps, counts, strict=True):
                entries["step"] = step.fill_(count)
        for index, (scalars, before) in reversed(self._scalars.items()):
            for scalar, value in zip(scalars, before, strict=True) if skipped[index] else ():
                scalar.copy_(value)
        self._scalars, self._host_steps = {}, []

    def _fuses(self, group: Group) -> bool:
        """Whether the user chose the fused kernel, or left the choice to torch and it is safe."""
        if group["fused"] is not None or group["foreach"] is not None or group["differentiable"]:
            return bool(group["fused"])
        for param in with_gradients(group):
            entries = self._optimizer.state.get(param, {})
            tensors = [x for x in (param, param.grad, *map(entries.get, _MOMENTS)) if x is not None]
            if not (can_fuse(param) and param.is_floating_point()) or tensors[1].is_sparse:
                return False
            if not is_kernel_safe(local_parts(tensors) if is_sharded(param) else tensors):
                return False
        return True

    def _step_fused(self, skip: Tensor) -> None:
        optimizer: Any = self._optimizer
        unfused = [group for group in optimizer.param_groups if not group["fused"]]
        moved = {id(entries) for entries, _ in self._host_steps}
        for param in (param for group in unfused for param in with_gradients(group)):
            entries = optimizer.state.get(param, {})
            if "step" in entries and id(entries) not in moved and entries["step"].is_cpu:
                self._host_steps.append((entries, entries["step"]))
                entries["step"] = torch.full_like(skip, entries["step"], dtype=torch.float32)
        # `found_inf` is how `GradScaler` tells torch's fused optimizers to skip.
        with _fused(unfused), holding(optimizer, "found_inf", skip.float()):
            optimizer.step()

    def _step_and_undo(
        self, index: int, tensors: list[Tensor], scalars: list[Tensor], skip: Tensor
    ) -> None:
        if (memory := list(map(memory_of, tensors))) != self._memory:
            self._backup, self._memory = Backup(x.detach() for x in tensors), memory
        if scalars:
            self._scalars[index] = scalars, torch.stack(scalars)
        self._backup.save()
        self._optimizer.step()
        self._backup.restore_if(skip)


def with_gradients(group: Group) -> list[Tensor]:
    return [param for param in group["params"] if param.grad is not None]


@contextlib.contextmanager
def holding(optimizer: Optimizer, name: str, value: object) -> Iterator[None]:
    """Give `optimizer` an attribute for a while."""
    setattr(optimizer, name, value)
    try:
        yield
    finally:
        delattr(optimizer, name)


@contextlib.contextmanager
def _fused(groups: list[Group]) -> Iterator[None]:
    for group in groups:
        group["fused"] = True
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = None


def _is_stateless(optimizer: Optimizer, group: Group) -> bool:
    return type(optimizer) is SGD and group["momentum"] == 0


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided
