"""Matrix products."""

from typing import Any

from ...functional.linear import dense_shape
from ...shapes.broadcasting import broadcast
from ...shapes.errors import ShapeError, format_dtype, format_shape
from ...shapes.requirements import agree
from ...shapes.spec import Spec
from .table import Shape, rule


@rule("matmul")
def matmul(a: Any, b: Any) -> Shape:
    both = f"{format_shape(a.shape)} by {format_shape(b.shape)}"
    if a.ndim == 0 or b.ndim == 0:
        raise ShapeError(f"cannot multiply {both}", hint="scale by a scalar with *")
    if a.dtype != b.dtype and not (a.dtype.is_floating_point and b.dtype.is_floating_point):
        raise ShapeError(f"cannot multiply {format_dtype(a.dtype)} by {format_dtype(b.dtype)}")
    inner = -min(b.ndim, 2)
    if not agree(a.shape[-1], b.shape[inner]):
        swapped = a.shape[-1] == b.shape[-1]
        raise ShapeError(
            f"cannot multiply {both}: the inner sizes are {a.shape[-1]} and {b.shape[inner]}",
            hint="transpose the right side with .mT" if swapped else None,
            blame=[(a, -1), (b, inner)],
        )
    try:
        batch = broadcast(a.shape[:-2], b.shape[:-2])
    except ShapeError as error:
        raise ShapeError(f"cannot multiply {both}: for the leading axes, {error.fact}") from None
    return (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])


@rule("mm")
def mm(a: Any, b: Any) -> Any:
    return matmul(a, b) if a.ndim == b.ndim == 2 else NotImplemented


@rule("bmm")
def bmm(a: Any, b: Any) -> Any:
    return matmul(a, b) if a.ndim == b.ndim == 3 and a.shape[0] == b.shape[0] else NotImplemented


@rule("linear")
def linear(x: Any, weight: Any, bias: Any = None) -> Any:
    return dense_shape(x, weight, bias) if weight.ndim == 2 else NotImplemented


@rule("einsum")
def einsum(equation: Any, *operands: Any) -> Any:
    if len(operands) == 1 and isinstance(operands[0], tuple | list):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or "." in equation or "->" not in equation:
        return NotImplemented
    left, output = equation.replace(" ", "").split("->")
    terms = left.split(",")
    if (
        len(terms) != len(operands)
        or not set(output) <= set(left)
        or len(set(output)) < len(output)
    ):
        return NotImplemented
    first: dict[str, tuple[Any, int]] = {}
    for term, x in zip(terms, operands, strict=True):
        if len(term) != x.ndim:
            raise ShapeError(
                f"{term!r} has {len(term)} axes, but its operand is {format_shape(x.shape)}"
            )
        for axis, letter in enumerate(term):
            other, at = first.setdefault(letter, (x, axis))
            if other.shape[at] == 1:
                first[letter] = x, axis
            elif x.shape[axis] != 1 and not agree(other.shape[at], x.shape[axis]):
                raise ShapeError(
                    f"{letter!r} is {other.shape[at]} in {format_shape(other.shape)} "
                    f"but {x.shape[axis]} in {format_shape(x.shape)}",
                    blame=[(other, at), (x, axis)],
                )
    return Spec((x.shape[axis] for x, axis in map(first.__getitem__, output)), operands[0].dtype)
