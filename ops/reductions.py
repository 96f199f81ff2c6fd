"""Operators that remove or shorten axes by combining their values."""

from typing import Any

import torch

from ..shapes.errors import ShapeError, format_shape
from ..shapes.requirements import at_least
from .signature import (
    New,
    Removal,
    Role,
    Signature,
    axes_of,
    axis_of,
    broadcasting,
    replacing,
    unary,
)
from .table import operators

_SUM: Any = {"removal": Removal.SUMMED, "dtype": "asked"}
_OTHER: Any = {"removal": Removal.REDUCED, "dtype": "asked"}


@operators("sum mean nansum nanmean", "input dim keepdim dtype", **_SUM)
@operators("prod amax amin argmax argmin any all logsumexp", "input dim keepdim dtype", **_OTHER)
@operators("median nanmedian aminmax count_nonzero", "input dim keepdim", **_OTHER)
@operators("max", "input dim keepdim", with_tensor="maximum", **_OTHER)
@operators("min", "input dim keepdim", with_tensor="minimum", **_OTHER)
@operators("mode", "input dim=-1 keepdim", **_OTHER)
@operators("std var std_mean var_mean", "input dim unbiased keepdim correction", **_OTHER)
@operators("norm vector_norm", "input p|ord dim keepdim", removal=Removal.REDUCED)
@operators("quantile nanquantile", "input q dim keepdim", removal=Removal.REDUCED)
@operators("kthvalue", "input k dim=-1 keepdim", removal=Removal.REDUCED)
def reduction(
    input: Any, dim: Any = None, keepdim: bool = False, q: Any = None
) -> Signature | None:
    if (isinstance(dim, tuple | list) and not dim) or (torch.is_tensor(q) and q.ndim > 0):
        return None  # `dim=()` means every axis to some operators, and no axis to others
    gone = range(input.ndim) if dim is None or isinstance(dim, bool) else axes_of(dim, input)
    kept = [New(1, Role.KEPT)] * bool(keepdim)
    return unary(input, [each for i in range(input.ndim) for each in (kept if i in gone else [i])])


@operators("topk", "input k dim", removal=Removal.REDUCED)
def topk(input: Any, k: Any, dim: int = -1) -> Signature:
    return unary(input, replacing(input, axis_of(dim, input), New(k, Role.KEPT))[: input.ndim])


@operators("multinomial", "input num_samples replacement generator", dtype=torch.int64)
def multinomial(input: Any, num_samples: Any, replacement: bool = False) -> Signature:
    if input.ndim not in (1, 2):
        raise ShapeError(
            f"expected (classes,) or (batch, classes), got {format_shape(input.shape)}"
        )
    if not at_least(num_samples, 1) or not (replacement or at_least(input.shape[-1], num_samples)):
        raise ShapeError(
            f"cannot draw {num_samples} of {input.shape[-1]} classes",
            hint="draw from 1 to all of them, or pass replacement=True",
            blame=[(input, -1)],
        )
    return topk(input, num_samples)


@operators("cosine_similarity", "input|x1 other|x2 dim=1")
@operators("pairwise_distance", "input|x1 other|x2 p eps keepdim")
def comparison(input: Any, other: Any, dim: int = -1, keepdim: bool = False) -> Signature:
    both = broadcasting(input, other)
    result: list[Any] = list(both.result)
    axis = axis_of(dim, max(input, other, key=lambda x: x.ndim))
    result[axis : axis + 1] = [New(1, Role.KEPT)] * keepdim
    return both._replace(result=result)


@operators("diag", "input offset|diagonal")
@operators("diagonal", "input offset dim1")
def diag(input: Any, offset: int = 0) -> Signature | None:
    if offset or input.ndim > 2 or len(set(input.shape)) != 1:
        return None
    return Signature([(input, "i" * input.ndim)], "i" * (3 - input.ndim))


@operators("diag_embed", "input offset dim1")
def diag_embed(input: Any, offset: int = 0, dim1: int = -2) -> Signature | None:
    return None if offset or dim1 != -2 else unary(input, [*range(input.ndim), input.ndim - 1])
