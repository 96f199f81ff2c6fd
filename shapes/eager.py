"""Tests for whether a tensor is a plain eager one, or is traced, vmapped or sharded."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .torch_internals import (
    are_transforms_active,
    count_dispatch_modes,
    has_function_mode,
    is_legacy_batched,
)

is_tracing: Callable[[], bool] = torch.jit.is_tracing  # type: ignore[attr-defined]


def is_eager(x: Tensor) -> bool:
    """True for a plain tensor outside compile, tracing, `torch.func` and any dispatch mode."""
    return not (
        torch.compiler.is_compiling()
        or type(x) is not Tensor
        or is_tracing()
        or is_mapped(x)
        or count_dispatch_modes()
    )


def is_mapped(x: Tensor) -> bool:
    """True if `x` may be batched by `vmap`. A gradient can be, even after a plain forward pass."""
    return are_transforms_active() or (
        not torch.compiler.is_compiling() and is_legacy_batched(x)  # as under `is_grads_batched`
    )


def is_sharded(value: object) -> bool:
    """Whether `value` is a DTensor, without importing that class."""
    return isinstance(value, Tensor) and hasattr(value, "placements")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def has_tangent(*tensors: Tensor | None) -> bool:
    return any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def is_constant(x: Tensor) -> bool:
    """True if `x` neither requires a gradient nor has a forward-mode tangent."""
    return not x.requires_grad and forward_ad.unpack_dual(x).tangent is None


def are_plain_float32(*tensors: Tensor | None) -> bool:
    """True if CPU autocast is off, and each is None or a float32 `Tensor` or `Parameter`."""
    return not torch.is_autocast_enabled("cpu") and all(
        x is None or (type(x) in (Tensor, nn.Parameter) and x.dtype == torch.float32)
        for x in tensors
    )


def is_eager_on_cpu(x: Tensor) -> bool:
    return is_eager(x) and x.is_cpu


def is_unwatched(x: Tensor) -> bool:
    """True in eager mode, when no `TorchFunctionMode` is active."""
    return is_eager(x) and not has_function_mode()


def is_unwatched_on_cpu(x: Tensor) -> bool:
    return is_unwatched(x) and x.is_cpu
