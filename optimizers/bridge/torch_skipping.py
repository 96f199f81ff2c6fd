"""Skips a step of one of torch's own optimizers, by a flag on the device.

The fused kernels of SGD, Adam and AdamW take the flag. Any other step is taken and then undone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from ...shapes.eager import is_sharded
from ...shapes.torch_internals import foreach_copy_
from ..sharding import local_part, local_parts
from .backup import Backup, memory_of
from .fused import can_fuse, is_kernel_safe
from .hyperparameters import Group
from .skipping import Skipper, holding, with_gradients

# With more bytes of parameters and state, copying them would take longer than waiting for the flag.
_UNDO_LIMIT = 2**26

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer")


class _MovedCount(NamedTuple):
    """A parameter's `step`, which the fused kernels need on the device."""

    entries: dict[str, Any]
    on_host: Tensor
    on_device: Tensor


class TorchSkipper(Skipper):
    """For any other optimizer. It can skip only those of `torch.optim`."""

    def __init__(self, optimizer: Optimizer, *, final: bool) -> None:
        super().__init__(optimizer, final=final)
        self._backup, self._memory = Backup(()), list[object]()
        self._moved: dict[int, _MovedCount] = {}
        # For each step that may be undone: the state's scalars on the host, and their old values.
        self._scalars: dict[int, tuple[list[Tensor], Tensor]] = {}

    def settle(self, skipped: Sequence[bool]) -> None:
        if moved := [x for x in self._moved.values() if x.entries.get("step") is x.on_device]:
            counts = torch.stack([each.on_device for each in moved]).tolist()
            for each, count in zip(moved, counts, strict=True):
                each.entries["step"] = each.on_host.fill_(count)
        for index, (scalars, before) in reversed(self._scalars.items()):
            if skipped[index]:
                foreach_copy_(scalars, before.unbind())
        self._scalars, self._moved = {}, {}
        super().settle(skipped)

    def _plan(self) -> Callable[[Tensor], None] | None:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        if type(optimizer) is not getattr(torch.optim, type(optimizer).__name__, None):
            return None  # A subclass, or another library's, may raise an error on NaN.
        # State that a skipped step made would not be that of a first step.
        if not all(map(self._has_state, groups)):
            return None
        if type(optimizer) in (SGD, Adam, AdamW) and all(map(self._fuses, groups)):
            return self._step_fused

        params = [param for group in groups for param in with_gradients(group)]
        state = [value for param in params for value in optimizer.state.get(param, {}).values()]
        # After a skip the counts on the host are ahead, so no later step may use them.
        if not self._final or self._moved or not all(map(_is_dense, (*params, *state))):
            return None
        on_device = [x for x in state if x.ndim or not x.is_cpu]
        tensors = [local_part(x.detach()) for x in (*params, *on_device)]
        if sum(x.nbytes for x in tensors) > _UNDO_LIMIT:
            return None
        return partial(self._step_and_undo, tensors, [x for x in state if x.is_cpu and not x.ndim])

    def _has_state(self, group: Group) -> bool:
        if type(self._optimizer) is SGD and group["momentum"] == 0:
            return True
        states = (self._optimizer.state.get(param) for param in with_gradients(group))
        return all(state and all(x is not None for x in state.values()) for state in states)

    def _fuses(self, group: Group) -> bool:
        """Whether the user chose the fused kernel, or left the choice to torch and it is safe."""
        if group["fused"] is not None or group["foreach"] is not None or group["differentiable"]:
            return bool(group["fused"])
        for param in with_gradients(group):
            entries = self._optimizer.state.get(param, {})
            tensors = [x for x in (param, param.grad, *map(entries.get, _MOMENTS)) if x is not None]
            if not (can_fuse(param) and param.is_floating_point()) or tensors[1].is_sparse:
                return False
            if is_sharded(param):
                if type(self._optimizer) is SGD:  # DTensor has no rule for its kernel.
                    return False
                tensors = local_parts(tensors)
            if not is_kernel_safe(tensors):
                return False
        return True

    def _step_fused(self, skip: Tensor) -> None:
        optimizer = self._optimizer
        unfused = [group for group in optimizer.param_groups if not group["fused"]]
        params = [param for group in unfused for param in with_gradients(group)]
        for param in params:
            entries = optimizer.state.get(param, {})
            step = entries.get("step")
            if step is not None and step.is_cpu and id(step) not in self._moved:
                entries["step"] = count = torch.full_like(skip, step, dtype=torch.float32)
                self._moved[id(count)] = _MovedCount(entries, step, count)
        # `found_inf` is how `GradScaler` tells torch's fused optimizers to skip.
        with _fused(unfused), holding(optimizer, "found_inf", skip.float()):
            optimizer.step()
        torch.autograd.graph.increment_version(params)  # as the unfused step would

    def _step_and_undo(self, tensors: list[Tensor], scalars: list[Tensor], skip: Tensor) -> None:
        if (memory := list(map(memory_of, tensors))) != self._memory:
            self._backup, self._memory = Backup(tensors), memory
        if scalars:
            self._scalars[self._steps] = scalars, torch.stack(scalars)
        self._backup.save()
        try:
            self._optimizer.step()
        finally:
            self._backup.restore_if(skip)


@contextlib.contextmanager
def _fused(groups: list[Group]) -> Iterator[None]:
    for group in groups:
        group["fused"] = True
    try:
        yield
    finally:
        for group in groups:
            group["fused"] = None


def _is_dense(value: Any) -> bool:
    is_tensor = type(value) in (Tensor, torch.nn.Parameter) or is_sharded(value)
    return is_tensor and value.layout is torch.strided
