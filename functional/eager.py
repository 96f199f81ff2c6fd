"""Tells when a shortcut is safe that only plain, eager execution on the CPU can take."""

from __future__ import annotations

import torch
from torch import Tensor


def is_eager_on_cpu(x: Tensor) -> bool:
    """Whether nothing is tracing or capturing what is done to `x`."""
    return (
        not torch.compiler.is_compiling()
        and type(x) is Tensor
        and x.is_cpu
        and not torch._C._is_tracing()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
    )
