"""Linear maps and table look-ups."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..shapes.errors import ShapeError, format_dtype, format_shape
from ..shapes.requirements import agree
from ..shapes.spec import Spec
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
