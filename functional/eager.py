"""Tells when a shortcut is safe that only plain, eager execution can take."""

from __future__ import annotations

import torch
from torch import Tensor


def is_eager(x: Tensor) -> bool:
    """Whether nothing traces or transforms what is done to `x`."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
    )


def is_eager_on_cpu(x: Tensor) -> bool:
    return is_eager(x) and x.is_cpu
