"""Runs a module without leaving a trace on it."""

from __future__ import annotations

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..functional.trees.leaves import tensors_in
from ..shapes.torch_internals import is_compiler_loaded


@contextmanager
def preserved(root: nn.Module, inputs: Any, *, copy_buffers: bool = True) -> Iterator[None]:
    """Restore modes, buffers, attributes and every random generator after the block.

    Args:
        inputs: What the module will be called with, whose devices have generators too.
        copy_buffers: Whether the block computes, and so may change a buffer in place.
    """
    tensors = [*root.parameters(), *root.buffers(), *tensors_in(inputs)]
    if any(map(nn.parameter.is_lazy, tensors)):
        raise TypeError(f"{type(root).__name__} has lazy parameters; run it on data once first")
    copies = {id(buffer): buffer.clone() for buffer in root.buffers()} if copy_buffers else {}

    with ExitStack() as restore:
        for module in root.modules():
            restore.callback(
                _put_back, module, module.training, {**vars(module)}, dict(module._buffers.items())
            )
        for module in root.modules():
            for name, buffer in list(module._buffers.items()):
                module._buffers[name] = copies.get(id(buffer), buffer)

        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        for device in {x.device for x in tensors if x.device.type not in ("cpu", "meta")}:
            backend = torch.get_device_module(device)
            restore.callback(backend.set_rng_state, backend.get_rng_state(device), device)
        if is_compiler_loaded():  # hooks would make a compiled module compile again
            restore.enter_context(torch.compiler.set_stance("force_eager"))
        yield


def _put_back(
    module: nn.Module, training: bool, attributes: dict[str, Any], buffers: dict[str, Any]
) -> None:
    vars(module).clear()
    vars(module).update(attributes)
    module.training = training  # a scripted module keeps it elsewhere
    for name, _ in list(module._buffers.items()):
        if name not in buffers:
            del module._buffers[name]
    for name, buffer in buffers.items():
        module._buffers[name] = buffer


def set_training(root: nn.Module, training: bool) -> None:
    """Set the flags alone: some modules override `train` to change their weights."""
    for module in root.modules():
        module.training = training
