"""Linear maps and table look-ups."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..shapes.broadcasting import axis_index
from ..shapes.errors import ShapeError, format_dtype, format_shape, move_axis_hint
from ..shapes.requirements import agree
from ..shapes.spec import Spec
from .normalization import require_features
from .operation import operation
from .options import positive, require_floating, require_shape

ONE_FEATURE = "for one number a sample, add the feature axis with [:, None]"


def dense_shape(x: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
    if weight.ndim != 2:
        raise ShapeError(f"the weight must be (out, in), got {format_shape(weight.shape)}")
    units, features = weight.shape
    _require_width(x, features)
    require_shape("the bias", bias, (units,))
    return (*x.shape[:-1], units)


def _require_width(x: Any, features: Any) -> None:
    if x.ndim == 0 or not agree(x.shape[-1], features):
        others = [axis for axis in range(1, x.ndim) if x.shape[axis] == features]
        hint = move_axis_hint(x.ndim, others[0], -1) if others else None
        raise ShapeError(
            f"expected {features} features on the last axis, got {format_shape(x.shape)}",
            hint=ONE_FEATURE if x.ndim == 1 and features == 1 else hint,
            blame=[(x, -1)] if x.ndim else [],
        )
    require_floating(x)


@operation(dense_shape)
def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`: `(..., in)` and `(out, in)` give `(..., out)`.

    Examples:
        >>> F.dense(torch.ones(1, 3), torch.ones(2, 3))
        tensor([[3., 3.]])
    """
    return torch.nn.functional.linear(x, weight, bias)


def bilinear_shape(left: Any, right: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
    if weight.ndim != 3:
        raise ShapeError(f"the weight must be (out, left, right), got {format_shape(weight.shape)}")
    units = weight.shape[0]
    _require_width(left, weight.shape[1])
    _require_width(right, weight.shape[2])
    require_shape("the bias", bias, (units,))
    if left.ndim != right.ndim or not all(map(agree, left.shape[:-1], right.shape[:-1])):
        raise ShapeError(
            f"the leading axes differ: {format_shape(left.shape)} and {format_shape(right.shape)}",
            hint="nothing broadcasts here; use .expand",
        )
    return (*left.shape[:-1], units)


@operation(bilinear_shape)
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ weight @ right + bias`: `(..., m)`, `(..., n)` and `(out, m, n)` give `(..., out)`.

    Examples:
        >>> F.bilinear(torch.ones(1, 2), torch.ones(1, 3), torch.ones(1, 2, 3))
        tensor([[6.]])
    """
    return torch.bilinear(left, right, weight, bias)


def add_bias_shape(x: Any, bias: Any, *, dim: int = -1) -> tuple[Any, ...]:
    require_features(x, [axis_index(dim, x.shape)], [bias])
    return tuple(x.shape)


@operation(add_bias_shape)
def add_bias(x: Tensor, bias: Tensor, *, dim: int = -1) -> Tensor:
    """Add a vector along `dim`, keeping the dtype of `x`.

    Examples:
        >>> F.add_bias(torch.zeros(1, 2, 1), torch.tensor([1.0, 2]), dim=1).flatten()
        tensor([1., 2.])
    """
    if bias.dtype != x.dtype:
        bias = bias.to(x.dtype)
    trailing = x.ndim - 1 - dim % x.ndim
    return x + (bias.reshape(-1, *[1] * trailing) if trailing else bias)


def expand_batch_shape(x: Any, like: Any) -> Spec:
    if like.ndim == 0:
        raise ShapeError("expected a tensor with a batch axis, got a scalar")
    return Spec((like.shape[0], *x.shape), x.dtype)


@operation(expand_batch_shape)
def expand_batch(x: Tensor, like: Tensor) -> Tensor:
    """A view of `x` for each sample of `like`: `(...)` gives `(batch, ...)`.

    Examples:
        >>> F.expand_batch(torch.ones(1, 8), torch.ones(4, 5, 8)).shape
        torch.Size([4, 1, 8])
    """
    return x.expand(like.shape[0], *x.shape)


def embedding_shape(indices: Any, weight: Any, *, padding_idx: int | None = None) -> Spec:
    if weight.ndim != 2:
        raise ShapeError(
            f"the table must be (vocabulary, features), got {format_shape(weight.shape)}"
        )
    if indices.dtype not in (torch.int64, torch.int32):
        raise ShapeError(
            f"expected int64 or int32 indices, got {format_dtype(indices.dtype)}",
            hint='declare the input as in rv.Input("batch seq: int64"), or convert it with .long()',
        )
    padding_row(padding_idx, weight.shape[0])
    return Spec((*indices.shape, weight.shape[1]), weight.dtype)


def padding_row(padding_idx: int | None, vocabulary: int) -> int | None:
    """`padding_idx` counted from the front of the table."""
    if padding_idx is None:
        return None
    row = positive("padding_idx", padding_idx, -vocabulary)
    if row >= vocabulary:
        raise ValueError(f"padding_idx must be below the vocabulary of {vocabulary}, not {row}")
    return row % vocabulary


@operation(embedding_shape)
def embedding(indices: Tensor, weight: Tensor, *, padding_idx: int | None = None) -> Tensor:
    """Look up rows: `(...)` and `(vocabulary, features)` give `(..., features)`.

    Args:
        padding_idx: A row that gets no gradient.

    Examples:
        >>> F.embedding(torch.tensor([1]), torch.eye(3))
        tensor([[0., 1., 0.]])
    """
    try:
        return torch.nn.functional.embedding(indices, weight, padding_idx)
    except IndexError:
        raise IndexError(
            f"indices run from {int(indices.min())} to {int(indices.max())}, but the vocabulary of "
            f"{len(weight)} allows 0 to {len(weight) - 1}"
        ) from None
