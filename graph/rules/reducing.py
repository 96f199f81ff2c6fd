"""Operations that remove axes."""

from typing import Any

import torch

from ...shapes.errors import ShapeError, format_dtype
from ...shapes.spec import Spec
from .pointwise import elementwise
from .table import axes_in, rule


@rule("sum mean prod amax amin argmax argmin any all logsumexp nansum", dtype="ask")
def reduce(x: Any, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if dim in ((), []):
        return NotImplemented  # some take this for every axis, and some for none
    if dim is None or not x.shape:
        return (1,) * x.ndim if keepdim else ()
    axes = axes_in(dim, x.shape)
    return tuple(1 if i in axes else n for i, n in enumerate(x.shape) if keepdim or i not in axes)


@rule("var std")
def spread(
    x: Any, dim: Any = None, unbiased: Any = None, keepdim: bool = False, *, correction: Any = None
) -> Any:
    if isinstance(dim, bool) or x.dtype.is_complex:
        return NotImplemented
    if not x.dtype.is_floating_point:
        raise ShapeError(f"expected a floating input, got {format_dtype(x.dtype)}")
    return reduce(x, dim, keepdim)


def _extreme(result: Any) -> Any:
    def extreme(x: Any, dim: Any = None, keepdim: bool = False) -> Any:
        if isinstance(dim, Spec | torch.Tensor):
            return elementwise(x, dim)
        shape = reduce(x, dim, keepdim)
        return shape if dim is None else result((Spec(shape, x.dtype), Spec(shape, torch.int64)))

    return extreme


rule("max", dtype="ask")(_extreme(torch.return_types.max))
rule("min", dtype="ask")(_extreme(torch.return_types.min))
