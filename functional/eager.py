"""Tells when a shortcut is safe that only plain, eager execution can take."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad


def is_eager(x: Tensor) -> bool:
    """Whether nothing traces or transforms what is done to `x`."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or torch._C._is_tracing()
        or is_mapped(x)
        or torch._C._len_torch_dispatch_stack()
    )


def is_mapped(x: Tensor) -> bool:
    """Whether `x` may stand for many tensors. A gradient can, even after a plain forward pass."""
    return torch._C._are_functorch_transforms_active() or (
        not torch.compiler.is_compiling()
        and torch._C._functorch.is_legacy_batchedtensor(x)  # as under `is_grads_batched`
    )


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def is_constant(x: Tensor) -> bool:
    """Whether `x` carries neither a gradient nor a tangent."""
    return not x.requires_grad and forward_ad.unpack_dual(x).tangent is None


def are_plain_float32(*tensors: Tensor | None) -> bool:
    """Whether those given are float32 and of no subclass, and the CPU's autocast leaves them so."""
    return not torch.is_autocast_enabled("cpu") and all(
        x is None or (type(x) in (Tensor, nn.Parameter) and x.dtype == torch.float32)
        for x in tensors
    )


def has_full_float32() -> bool:
    """Whether the CPU's products and convolutions are both left at full precision."""
    onednn: Any = torch.backends.mkldnn
    return {onednn.matmul.fp32_precision, onednn.conv.fp32_precision} <= {"none", "ieee"}


def is_eager_on_cpu(x: Tensor) -> bool:
    return is_eager(x) and x.is_cpu


def is_unwatched_on_cpu(x: Tensor) -> bool:
    """Whether, besides, no torch function mode would see other calls than it expects."""
    return is_eager_on_cpu(x) and not torch._C._is_torch_function_mode_enabled()
