"""Stores a transformation's nested state as torch does: a flat dict for each parameter."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ...functional.trees.containers import deep_flatten, deep_unflatten
from ...functional.trees.nodes import split
from ...functional.trees.paths import leaves_by_path
from ..leafwise import COUNTED


# A transformation gets the parameters in a dict with keys of these types. Whatever the state holds
# under such a key belongs to that parameter, also in a transformation that the user wrote.
class Name(str):
    __slots__ = ()


class Position(int):
    __slots__ = ()


Key = Name | Position

# The flat state of each parameter. State that all parameters share is under `None`.
Entries = dict[Key | None, dict[str, Any]]


class Slot:
    """Where one leaf of the state is stored."""

    __slots__ = ("name", "owner")

    def __init__(self, owner: Key | None, name: str) -> None:
        self.owner, self.name = owner, name


def take_apart(state: Any) -> tuple[Any, Entries]:
    """Split a state into its layout, which has a `Slot` in place of each leaf, and its entries.

    An entry is named for the innermost field that holds it: `mu`, then `mu_2` for another.
    """
    leaves, structure = deep_flatten(state)
    entries: Entries = {}
    slots = []
    for path, leaf in leaves.items():
        owner = next((part for part in path if isinstance(part, Name | Position)), None)
        field = next((part for part in reversed(path) if type(part) is str), "state")
        stored = entries.setdefault(owner, {})
        name, repeat = field, 1
        while name in stored:
            repeat += 1
            name = f"{field}_{repeat}"
        stored[name] = leaf
        slots.append(Slot(owner, name))
    return deep_unflatten(structure, slots), entries


def with_own_counts(state: Any, params: Mapping[Key, Tensor]) -> Any:
    """Give each parameter its own step count in every built-in state that corrects for bias."""
    if isinstance(state, COUNTED):
        paths = leaves_by_path(state[1:])
        owners = {path[1] for path in paths if len(path) == 2}
        if all(len(path) == 2 for path in paths) and all(owner in params for owner in owners):
            counts = {key: _count(param) for key, param in params.items() if key in owners}
            return state._replace(count=counts)
    parts = split(state)
    if parts is None:
        return state
    return parts[0].build([with_own_counts(child, params) for child in parts[1]])


def _count(param: Tensor) -> Tensor:
    # The fused kernels read float32 counts, from the GPU if that is where they run.
    return torch.zeros((), dtype=torch.float32, device=param.device if param.is_cuda else "cpu")


def assemble(layout: Any, entries: Entries) -> Any:
    """The inverse of `take_apart`, for only those parameters that are in `entries`."""
    if isinstance(layout, Slot):
        return entries[layout.owner][layout.name]
    node, children = split(layout)  # type: ignore[misc]
    kept = {
        key: child
        for key, child in zip(node.keys, children, strict=True)
        if not isinstance(key, Name | Position) or key in entries
    }
    return node._replace(keys=tuple(kept)).build([assemble(x, entries) for x in kept.values()])
