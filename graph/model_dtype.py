"""Finds the weight whose dtype counts as the model's dtype."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from .inputs import Input


def choose_reference(model: nn.Module, inputs: list[Input]) -> tuple[str, ...] | None:
    """The path of the first matrix that is not after a cast. Norms often stay in float32."""
    usual = {torch.get_default_dtype(), *(x.dtype for x in inputs)}
    weights = [
        (p.ndim < 2, tuple(path.split(".")))
        for path, p in model.named_parameters()
        if p.is_floating_point() and (p.dtype in usual or not _is_new(model, path))
    ]
    return min(weights, key=lambda weight: weight[0])[1] if weights else None


def reference_weight(model: nn.Module, path: tuple[str, ...] | None) -> Tensor | None:
    """The weight at `path`, or the model's first floating one if that has been removed."""
    if path is None:
        return None
    owner: Any = model
    for name in path[:-1]:
        owner = owner._modules.get(name)
        if owner is None:
            break
    weight: Tensor | None = None if owner is None else owner._parameters.get(path[-1])
    if weight is None:
        return next((p for p in model.parameters() if p.is_floating_point()), None)
    return weight


def _is_new(model: nn.Module, path: str) -> bool:
    owner, _, name = path.rpartition(".")
    return name in getattr(model.get_submodule(owner), "_unallocated", ())
