"""Calls torch's native recurrent kernels."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

# Every state is a list here: [h], or [h, c]. The first part is the output.
Scanned: TypeAlias = tuple[Tensor, list[Tensor]]


def run_kernel(kind: str, x: Tensor, state: Sequence[Tensor], weights: Sequence[Tensor]) -> Scanned:
    """Call the native kernel on `(seq, batch, features)`."""
    if x.is_cuda:  # cuDNN wants the weights side by side, and warns at each call otherwise
        parts = torch.cat([w.flatten() for w in weights]).split([w.numel() for w in weights])
        weights = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
    layered = [part[None].contiguous() for part in state]
    has_bias, for_backward = len(weights) == 4, torch.is_grad_enabled()
    options = has_bias, 1, 0.0, for_backward, False, False
    y, *final = getattr(torch, kind)(
        x, layered if kind == "lstm" else layered[0], weights, *options
    )
    return y, [part[0] for part in final]
