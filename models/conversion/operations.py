"""The steps for what a `forward` does by side effect. A saved file may name them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...functional.operation import operation
from ...functional.trees.leaves import tensors_in
from ...shapes.errors import ShapeError, format_shape, unknown_name
from ...shapes.requirements import agree
from ...shapes.spec import Spec

# The in-place methods that have no out-of-place twin.
RANDOM_FILLS = ("bernoulli_", "exponential_", "normal_", "random_", "uniform_")
IN_PLACE_ONLY = ("__setitem__", "copy_", "fill_", "fill_diagonal_", "zero_", *RANDOM_FILLS)

# The functions that autocast runs in lower precision.
AUTOCAST: dict[str, Callable[..., Tensor]] = {
    name: getattr(torch, name, None) or getattr(torch.nn.functional, name)
    for name in """
        matmul mm bmm mv addmm addmv baddbmm einsum tensordot linear scaled_dot_product_attention
        conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    """.split()  # noqa: SIM905
}
LIMITS = ("min", "max", "eps", "tiny")


def _like_first(x: Any, *_: Any) -> Spec:
    return Spec(x.shape, x.dtype)


def _updated_shape(x: Any, method: str, *_: Any, **__: Any) -> Spec:
    if method not in IN_PLACE_ONLY:
        raise unknown_name("in-place method", method, IN_PLACE_ONLY)
    return _like_first(x)


@operation(_updated_shape)
def updated(x: Tensor, method: str, *args: Any, **kwargs: Any) -> Tensor:
    """A copy of `x` on which the in-place `method` has been called."""
    copy = x.clone()
    getattr(copy, method)(*args, **kwargs)
    return copy


@operation(_like_first)
def after(x: Tensor, *unused: Tensor) -> Tensor:
    """`x`. It keeps the steps that made `unused` in the model, since they have side effects."""
    return x


@operation(_like_first)
def assign(buffer: Tensor, value: Tensor) -> Tensor:
    """`value`, after copying it into `buffer`."""
    buffer.copy_(value.detach())
    return value


@operation(_like_first)
def check_all(condition: Tensor, message: str) -> Tensor:
    """`condition`, after raising `message` unless all of it is true."""
    if not torch.compiler.is_compiling() and not condition._is_all_true():
        raise RuntimeError(message)
    return condition


def _limit_shape(name: str, dtype: torch.dtype, device: Any = None) -> Spec:
    if name not in LIMITS:
        raise unknown_name("limit", name, LIMITS)
    return Spec((), dtype)


@operation(_limit_shape)
def finfo(name: str, dtype: torch.dtype, device: Any = None) -> Tensor:
    """One of `torch.finfo`'s numbers as a tensor, so that it follows the model's dtype."""
    return torch.full((), getattr(torch.finfo(dtype), name), dtype=dtype, device=device)


@operation()
def without_autocast(name: str, *args: Any, **kwargs: Any) -> Tensor:
    """Call one of the functions in `AUTOCAST` with autocast turned off."""
    with torch.autocast(tensors_in(args, kwargs)[0].device.type, enabled=False):
        return AUTOCAST[name](*args, **kwargs)


def _grouped_shape(rows: Any, weights: Any, **_: Any) -> Spec:
    if (rows.ndim, weights.ndim) != (2, 3) or not agree(rows.shape[1], weights.shape[1]):
        shapes = f"{format_shape(rows.shape)} and {format_shape(weights.shape)}"
        raise ShapeError(f"expected (rows, in) and (groups, in, out), got {shapes}")
    return Spec((rows.shape[0], weights.shape[2]), rows.dtype)


@operation(_grouped_shape)
def grouped_mm(rows: Tensor, weights: Tensor, **options: Any) -> Tensor:
    """Torch's function, with a shape rule: its kernel for fake tensors takes only bfloat16."""
    return torch.nn.functional.grouped_mm(rows, weights, **options)


OPERATIONS = (after, assign, check_all, finfo, grouped_mm, updated, without_autocast)
