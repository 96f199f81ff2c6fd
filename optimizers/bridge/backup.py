"""A copy of many tensors, which a few kernel launches save or restore."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ...shapes.torch_internals import foreach_copy_


class _Packed(NamedTuple):
    flat: Tensor
    parts: list[Tensor]  # views of `flat`


class Backup:
    """Takes twice the memory of `tensors`, which must not require a gradient."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        kinds: dict[object, list[Tensor]] = {}
        for tensor in tensors:
            kinds.setdefault((tensor.device, tensor.dtype), []).append(tensor)
        self._groups = [(kind, _packed(kind), _packed(kind)) for kind in kinds.values()]

    def save(self) -> None:
        for tensors, saved, _ in self._groups:
            foreach_copy_(saved.parts, tensors)

    def restore(self) -> None:
        for tensors, saved, _ in self._groups:
            foreach_copy_(tensors, saved.parts)

    def restore_if(self, flag: Tensor) -> None:
        """`restore` if a boolean scalar is true, without reading it."""
        for tensors, saved, scratch in self._groups:
            foreach_copy_(scratch.parts, tensors)
            torch.where(flag.to(saved.flat.device), saved.flat, scratch.flat, out=scratch.flat)
            foreach_copy_(tensors, scratch.parts)


def memory_of(tensor: Tensor | None) -> object:
    """A value that changes if `tensor` is resized, or is given other memory."""
    return None if tensor is None else (tensor.data_ptr(), tensor.shape)


def _packed(like: list[Tensor]) -> _Packed:
    sizes = [tensor.numel() for tensor in like]
    flat = like[0].new_empty(sum(sizes))
    parts = zip(flat.split_with_sizes(sizes), like, strict=True)
    return _Packed(flat, [part.view_as(tensor) for part, tensor in parts])
