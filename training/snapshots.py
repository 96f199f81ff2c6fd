"""Undoes what a forward pass leaves in a model, besides its parameters."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ..graph.module_state import ShallowSnapshot

# Not copied: hooks, parameters and submodules, which torch's own tools add to as a model runs.
_MODULE_FIELDS = frozenset(vars(nn.Module()))


class Snapshot:
    """A copy of one module's own buffers and attributes.

    The two go together: a flag may say that a buffer was filled. Lists, dicts, sets, dataclasses
    and tensors that the module holds directly are copied too.

    Args:
        saved_only: Copy only the buffers that a `state_dict` holds.
    """

    def __init__(self, module: nn.Module, *, saved_only: bool = False) -> None:
        self._module = module
        left_out = module._non_persistent_buffers_set if saved_only else ()
        self._buffers = {k: v for k, v in module._buffers.items() if k not in left_out}
        own = {} if saved_only else vars(module)
        attributes = [value for name, value in own.items() if name not in _MODULE_FIELDS]
        containers = list(_containers(attributes))
        self._containers = ShallowSnapshot([own, *containers])
        items = [item for c in containers for item in (c.values() if isinstance(c, dict) else c)]
        held = [*self._buffers.values(), *attributes, *items]
        self._tensors = [(x, x.detach().clone()) for x in held if _is_plain_tensor(x)]

    def restore(self) -> None:
        for name, buffer in self._buffers.items():
            self._module._buffers[name] = buffer
        self._containers.restore()
        for tensor, old in self._tensors:
            if tensor.shape != old.shape:
                tensor.data = old
            elif not torch.equal(tensor, old):
                tensor.detach().copy_(old)


def _containers(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, (list, dict, set, deque)):
            yield value
        elif isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(type(value)):
            yield getattr(value, "__dict__", {})


def _is_plain_tensor(value: Any) -> TypeGuard[Tensor]:
    if not isinstance(value, Tensor) or isinstance(value, nn.Parameter):
        return False
    odd = nn.parameter.is_lazy(value) or value.is_meta or value.is_nested
    return value.layout is torch.strided and not odd
