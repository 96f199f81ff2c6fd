"""Operators whose result has a size that depends on their input's values."""

from collections.abc import Sequence
from typing import Any

from ..shapes.broadcasting import axis_index, broadcast
from ..shapes.dims import Size, data_dependent_size, product
from ..shapes.errors import ShapeError, format_shape
from ..shapes.spec import Spec
from .signature import New, Signature, broadcasting, from_right, replacing, unary
from .table import operators


def total_of(x: Any, what: str) -> Size:
    """The `"count_nonzero"` or the `"sum"` of `x`: a name for a symbol, a number for a constant."""
    if isinstance(x, Spec):
        return x.size_from_values(what)
    return data_dependent_size() if x.is_meta else int(getattr(x, what)())


def is_composing(operands: Sequence[Any]) -> bool:
    """False for the watcher, which reads the sizes from the result."""
    return any(isinstance(x, Spec) for x in operands)


@operators("nonzero argwhere", "input as_tuple", dtype="asked")
@operators("where_indices", "input|condition as_tuple=True", dtype="asked")
def nonzero(input: Any, as_tuple: bool = False) -> Signature:
    found = New(total_of(input, "count_nonzero") if is_composing([input]) else None)
    if as_tuple:
        return unary(input, parts=[[found]] * max(input.ndim, 1))
    return unary(input, [found, New(input.ndim)])


@operators("masked_select", "input mask", dtype="asked")
def masked_select(input: Any, mask: Any) -> Signature:
    shape, size = broadcast(input, mask), None
    if is_composing([input, mask]):
        own = (1,) * (len(shape) - mask.ndim) + tuple(mask.shape)
        copies = product(wide for wide, n in zip(shape, own, strict=True) if n == 1)
        size = total_of(mask, "count_nonzero") * copies
    return broadcasting(input, mask)._replace(result=[New(size)])


@operators("unique", "input sorted return_inverse return_counts dim", dtype="asked")
@operators("unique_consecutive", "input return_inverse return_counts dim", dtype="asked")
def unique(
    input: Any, return_inverse: bool = False, return_counts: bool = False, dim: Any = None
) -> Signature:
    found = New(data_dependent_size() if is_composing([input]) else None)
    values: Any = [found]
    inverse: Any = range(input.ndim)
    if dim is not None:
        axis = axis_index(dim, input.shape)
        values, inverse = replacing(input, axis, found), [axis]
    return unary(input, parts=[values, *[inverse] * return_inverse, *[[found]] * return_counts])


@operators("bincount", "input weights minlength", dtype="asked")
def bincount(input: Any, operands: Sequence[Any]) -> Signature:
    if any(x.ndim != 1 for x in operands):
        shapes = " and ".join(format_shape(x.shape) for x in operands)
        raise ShapeError(f"counts along a vector, but got {shapes}", hint="flatten it")
    found = New(data_dependent_size() if is_composing(operands) else None)
    return Signature([(x, from_right(x)) for x in operands], [found], exact=[-1])
