"""Runs a module without leaving a trace on it."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from ..functional.containers import deep_flatten


def tensors_in(tree: Any) -> list[torch.Tensor]:
    """The tensors among a container's leaves."""
    return [leaf for leaf in deep_flatten(tree)[0].values() if isinstance(leaf, torch.Tensor)]


@contextmanager
def preserved(root: nn.Module, *, copy_buffers: bool = True) -> Iterator[None]:
    """Restore modes, buffers, attributes and every random generator after the block.

    Args:
        copy_buffers: Whether the block computes, and so may change a buffer in place.
    """
    tensors = list(itertools.chain(root.parameters(), root.buffers()))
    if any(map(nn.parameter.is_lazy, tensors)):
        raise TypeError(f"{type(root).__name__} has lazy parameters; run it on data once first")
    modules = list(root.modules())
    saved = [(table, dict(table)) for m in modules for table in (vars(m), m._buffers)]
    if copy_buffers:
        copies = {id(buffer): buffer.clone() for buffer in root.buffers()}
        for module in modules:
            module._buffers.update({k: copies.get(id(b)) for k, b in module._buffers.items()})

    accelerator = torch.accelerator.current_accelerator()
    devices = {t.device.index for t in tensors if accelerator and t.device.type == accelerator.type}
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices, device_type=accelerator.type if devices else "cpu"):  # type: ignore[union-attr]
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        for table, contents in saved:
            table.clear()
            table.update(contents)


def set_training(root: nn.Module, training: bool) -> None:
    """Set the flags alone: some modules override `train` to change their weights."""
    for module in root.modules():
        module.training = training
