"""Finds each parameter's entries in an optimizer's saved state."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...functional.trees.nodes import format_keys
from .hyperparameters import Group
from .stepper import State


def saved_entries(saved: Mapping[str, Any], groups: list[Group]) -> State:
    """Match by name where both sides have names, and by position otherwise."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "as_optimizer: expected an optimizer's state_dict, got one with "
            f"{format_keys(list(saved))}"
        )
    if len(saved["param_groups"]) != len(groups):
        raise ValueError(
            f"as_optimizer: the saved state has {len(saved['param_groups'])} parameter groups, "
            f"not {len(groups)}"
        )
    return {
        param: saved["state"][index]
        for group, theirs in zip(groups, saved["param_groups"], strict=True)
        for param, index in zip(group["params"], _indices(group, theirs), strict=True)
        if index in saved["state"]
    }


def _indices(group: Group, theirs: Group) -> list[Any]:
    """List the saved index of each of `group`'s parameters."""
    indices: list[Any] = theirs["params"]
    # torch.distributed.checkpoint has matched by name already, and gives names for indices.
    matched = any(isinstance(index, str) for index in indices)
    if matched or "param_names" not in group or "param_names" not in theirs:
        if len(indices) != len(group["params"]):
            raise ValueError(
                f"as_optimizer: a saved group has {len(indices)} parameters, "
                f"not {len(group['params'])}"
            )
        return indices

    names = group["param_names"]
    if names == theirs["param_names"]:
        return indices
    by_name = dict(zip(theirs["param_names"], indices, strict=True))
    sides = {"lacks": set(names) - by_name.keys(), "has the unknown": by_name.keys() - set(names)}
    facts = [f"{verb} {format_keys(sorted(found))}" for verb, found in sides.items() if found]
    if facts:
        raise ValueError(f"as_optimizer: the saved state {' and '.join(facts)}")
    return [by_name[name] for name in names]
