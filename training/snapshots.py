"""Undoes what a forward pass leaves in a model, besides its parameters."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

from ..graph.module_state import ShallowSnapshot
from ..optimizers.bridge.backup import Backup, memory_of

BufferName = tuple[nn.Module, str]

# Not copied: hooks, parameters and submodules, which torch's own tools add to as a model runs.
_MODULE_FIELDS = frozenset(vars(nn.Module()))

_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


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

    def changing_buffers(self) -> Iterator[str]:
        """Name the running statistics, and the buffers of the `state_dict` that have changed."""
        module, copies = self._module, {id(tensor): old for tensor, old in self._tensors}
        for name, buffer in module._buffers.items():
            old = copies.get(id(self._buffers.get(name)))
            saved = name not in module._non_persistent_buffers_set
            statistic = name in _STATISTICS and _is_plain_tensor(buffer)
            if statistic or (saved and old is not None and _differs(buffer, old)):
                yield name

    def restore(self) -> None:
        for name, buffer in self._buffers.items():
            self._module._buffers[name] = buffer
        self._containers.restore()
        for tensor, old in self._tensors:
            if tensor.shape != old.shape:
                tensor.data = old
            elif not torch.equal(tensor, old):
                tensor.detach().copy_(old)


class BufferBackup:
    """A copy of some buffers from before a step."""

    def __init__(self, names: Iterable[BufferName]) -> None:
        self._names = list(names)
        self._find()

    def save(self) -> None:
        if self._names and [memory_of(_buffer(*name)) for name in self._names] != self._memory:
            self._find()
        self.values.save()

    def restore(self) -> None:
        self.values.restore()
        put_back(self.replaced())

    def replaced(self) -> dict[BufferName, Tensor]:
        """The buffers at `save` whose place another tensor has taken."""
        found = self._found.items()
        return {name: old for name, old in found if memory_of(_buffer(*name)) != memory_of(old)}

    def _find(self) -> None:
        held = {name: _buffer(*name) for name in self._names}
        self._memory = [memory_of(buffer) for buffer in held.values()]
        self._found = {key: x.detach() for key, x in held.items() if x is not None}
        self.values = Backup(x for x in self._found.values() if not _is_expanded(x))


def put_back(buffers: Mapping[BufferName, Tensor]) -> None:
    for (module, name), buffer in buffers.items():
        module._buffers[name] = buffer


def _buffer(module: nn.Module, name: str) -> Tensor | None:
    buffers = module._buffers  # In a scripted module, it has no `get`.
    return buffers[name] if name in buffers else None  # noqa: SIM401


def _is_expanded(x: Tensor) -> bool:
    """Whether elements share memory, so that nothing can change `x` in place."""
    return any(size > 1 and not stride for size, stride in zip(x.shape, x.stride(), strict=True))


def _differs(buffer: Tensor | None, old: Tensor) -> bool:
    """Whether `buffer` has other values than `old`, in the same shape."""
    if type(buffer) is not Tensor or (buffer.shape, buffer.device) != (old.shape, old.device):
        return False
    return not torch.equal(buffer, old)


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
