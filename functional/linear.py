"""Linear maps and table look-ups."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..shapes.broadcasting import axis_index
from ..shapes.errors import ShapeError, format_dtype, format_shape
from ..shapes.requirements import agree
from ..shapes.spec import Spec
from .normalization import require_features
from .operation import operation
from .options import require_floating, require_shape


def dense_shape(x: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
    if weight.ndim != 2:
        raise ShapeError(f"the weight must be (out, in), got {format_shape(weight.shape)}")
    units, features = weight.shape
    if x.ndim == 0 or not agree(x.shape[-1], features):
        others = [axis for axis in range(1, x.ndim) if x.shape[axis] == features]
        raise ShapeError(
            f"expected {features} features on the last axis, got {format_shape(x.shape)}",
            hint=f"axis {others[0]} has that size; see .movedim({others[0]}, -1)"
            if others
            else None,
            blame=[(x, -1)] if x.ndim else [],
        )
    require_floating(x)
    require_shape("the bias", bias, (units,))
    return (*x.shape[:-1], units)


@operation(dense_shape)
def dense(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`: `(..., in)` and `(out, in)` give `(..., out)`.

    Example:
        >>> F.dense(torch.ones(1, 3), torch.ones(2, 3))
        tensor([[3., 3.]])
    """
    return torch.nn.functional.linear(x, weight, bias)


def bilinear_shape(left: Any, right: Any, weight: Any, bias: Any = None) -> tuple[Any, ...]:
    if weight.ndim != 3:
        raise ShapeError(f"the weight must be (out, left, right), got {format_shape(weight.shape)}")
    units = weight.shape[0]
    for x, features in ((left, weight.shape[1]), (right, weight.shape[2])):
        dense_shape(x, Spec((units, features), weight.dtype), bias)
    if left.ndim != right.ndim or not all(map(agree, left.shape[:-1], right.shape[:-1])):
        raise ShapeError(
            f"the leading axes differ: {format_shape(left.shape)} and {format_shape(right.shape)}",
            hint="nothing broadcasts here; use .expand",
        )
    return (*left.shape[:-1], units)


@operation(bilinear_shape)
def bilinear(left: Tensor, right: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ weight @ right + bias`: `(..., m)`, `(..., n)` and `(out, m, n)` give `(..., out)`.

    Example:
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

    Example:
        >>> F.add_bias(torch.zeros(1, 2, 1), torch.tensor([1.0, 2]), dim=1).flatten()
        tensor([1., 2.])
    """
    return x + bias.to(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - dim % x.ndim))


def expand_batch_shape(x: Any, like: Any) -> Spec:
    if like.ndim == 0:
        raise ShapeError("expected a tensor with a batch axis, got a scalar")
    return Spec((like.shape[0], *x.shape), x.dtype)


@operation(expand_batch_shape)
def expand_batch(x: Tensor, like: Tensor) -> Tensor:
    """A view of `x` for each sample of `like`: `(...)` gives `(batch, ...)`.

    Example:
        >>> F.expand_batch(torch.ones(1, 8), torch.ones(4, 5, 8)).shape
        torch.Size([4, 1, 8])
    """
    return x.expand(like.shape[0], *x.shape)


def embedding_shape(indices: Any, weight: Any) -> Spec:
    if weight.ndim != 2:
        raise ShapeError(
            f"the table must be (vocabulary, features), got {format_shape(weight.shape)}"
        )
    if indices.dtype not in (torch.int64, torch.int32):
        raise ShapeError(
            f"expected int64 or int32 indices, got {format_dtype(indices.dtype)}",
            hint='declare the input as in rv.Input("batch seq: int64"), or convert it with .long()',
        )
    return Spec((*indices.shape, weight.shape[1]), weight.dtype)


@operation(embedding_shape)
def embedding(indices: Tensor, weight: Tensor) -> Tensor:
    """Look up rows: `(...)` and `(vocabulary, features)` give `(..., features)`.

    Example:
        >>> F.embedding(torch.tensor([1]), torch.eye(3))
        tensor([[0., 1., 0.]])
    """
    try:
        return torch.nn.functional.embedding(indices, weight)
    except IndexError:
        raise IndexError(
            f"indices run from {int(indices.min())} to {int(indices.max())}, but the vocabulary of "
            f"{len(weight)} allows 0 to {len(weight) - 1}"
        ) from None
