"""Undoes what running or tracing a module changes: its state and the random generators."""

from __future__ import annotations

import operator
import random
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..functional.trees.leaves import tensors_in
from ..shapes.torch_internals import is_compiler_loaded


class ShallowSnapshot(AbstractContextManager[Any]):
    """The items of some dicts, lists, sets or deques. Leaving a `with` block restores them."""

    def __init__(self, containers: Iterable[Any]) -> None:
        # A scripted module keeps its buffers in an object that has `items`, but is not a dict.
        self._saved = [(c, dict(c.items()) if hasattr(c, "items") else list(c)) for c in containers]

    def restore(self) -> None:
        for container, saved in self._saved:
            if isinstance(saved, dict):
                _restore_dict(container, saved)
            elif len(container) != len(saved) or not all(map(operator.is_, container, saved)):
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(saved)

    def __exit__(self, *_: object) -> None:
        self.restore()


def _restore_dict(table: Any, saved: dict[Any, Any]) -> None:
    """Write only what changed, since another thread may be reading a module's attributes."""
    now = dict(table.items())
    for key in now.keys() - saved.keys():
        del table[key]
    order, in_order = (key for key in now if key in saved), True
    for key, value in saved.items():
        in_order = in_order and key in now and next(order) in {key}
        if not in_order:  # this key and those after it go to the end, in turn
            table.pop(key, None)
        if not in_order or now[key] is not value:
            table[key] = value


def restoring(modules: Iterable[nn.Module]) -> ShallowSnapshot:
    """Undo a `with` block's assignments to `modules`, such as a fake tensor that `forward` kept."""
    return ShallowSnapshot(t for m in modules for t in (vars(m), m._parameters, m._buffers))


@contextmanager
def restoring_generators(devices: Iterable[torch.device] = ()) -> Iterator[None]:
    """Restore the random state of Python, NumPy, torch's CPU generator and `devices`."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state(legacy=False))
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {device for device in devices if device.type not in ("cpu", "meta")}:
            backend = torch.get_device_module(device)
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        yield


@contextmanager
def preserved(
    root: nn.Module, inputs: Any, *, training: bool | None = None, copy_buffers: bool = True
) -> Iterator[None]:
    """Restore train/eval modes, buffers, attributes, hooks and random generators after the block.

    Args:
        inputs: What the module will be called with. Their devices' generators are restored too.
        training: The mode during the block. `train` is not called, since some modules override it
            to change their weights.
        copy_buffers: Pass False if the block computes nothing, and so changes no buffer in place.
    """
    tensors = [*root.parameters(), *root.buffers(), *tensors_in(inputs)]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise TypeError(f"{type(root).__name__} has lazy parameters; run it on data once first")
    copies = {id(buffer): buffer.clone() for buffer in root.buffers()} if copy_buffers else {}

    with restoring_generators(x.device for x in tensors), ExitStack() as restore:
        for module in root.modules():
            # `forward` may add to these, as it does to a cache, or when it installs hooks.
            held = [x for x in vars(module).values() if isinstance(x, dict | list | set | deque)]
            restore.enter_context(ShallowSnapshot([vars(module), module._buffers, *held]))
            restore.callback(setattr, module, "training", module.training)  # for a scripted module
            module.training = module.training if training is None else training
            for name, buffer in list(module._buffers.items()):
                module._buffers[name] = copies.get(id(buffer), buffer)
        if is_compiler_loaded():  # hooks would make a compiled module compile again
            restore.enter_context(torch.compiler.set_stance("force_eager"))
        yield
