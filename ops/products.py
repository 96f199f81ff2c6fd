"""Matrix products in every spelling, as sums over labelled axes."""

import math
import re
from collections.abc import Hashable, Sequence
from typing import Any

from ..shapes.broadcasting import broadcast
from ..shapes.errors import ShapeError, format_dtype, format_shape
from ..shapes.requirements import agree
from .signature import Labels, Removal, Signature, axes_of, from_right
from .table import operators


def contraction_cost(signature: Signature | None) -> Any:
    """Contracts from left to right, keeping only the labels that are still needed."""
    if signature is None:
        return 0
    sizes, terms = signature.sizes(), [labels for _, labels in signature.operands]
    total, held = 0, set(terms[0])
    for index, term in enumerate(terms[1:], start=1):
        needed = set(signature.result).union(*terms[index + 1 :])
        summed = held.intersection(term) - needed
        held = held.union(term) & needed
        if summed:
            total += math.prod(size for label, size in sizes.items() if label in held | summed)
    return total


_PRODUCT: Any = {"removal": Removal.CONTRACTED, "cost": contraction_cost}


@operators("matmul", "input other", dtype="same", **_PRODUCT)
@operators("mm", "input other|mat2 rank=2", dtype="same", **_PRODUCT)
@operators("bmm", "input other|mat2 rank=3", dtype="same", **_PRODUCT)
@operators("mv dot sparse_mm", "input other|vec|mat2|tensor", **_PRODUCT)
@operators("rmatmul", "other input", **_PRODUCT)
@operators(
    "addmm addmv baddbmm", "bias|input input|mat1|mat|batch1 other|mat2|vec|batch2", **_PRODUCT
)
def matmul(input: Any, other: Any, rank: int | None = None) -> Signature:
    a, b = input, other

    def refusal(reason: str, **details: Any) -> ShapeError:
        both = f"{format_shape(a.shape)} by {format_shape(b.shape)}"
        return ShapeError(f"cannot multiply {both}{reason}", **details)

    if a.ndim == 0 or b.ndim == 0:
        raise refusal("", hint="scale by a scalar with *")
    if rank and not a.ndim == b.ndim == rank:
        raise refusal(f": both must have {rank} axes", hint="use matmul, or unsqueeze")
    if a.dtype != b.dtype and not (a.dtype.is_floating_point and b.dtype.is_floating_point):
        raise ShapeError(f"cannot multiply {format_dtype(a.dtype)} by {format_dtype(b.dtype)}")
    inner = -min(b.ndim, 2)
    if not agree(a.shape[-1], b.shape[inner]):
        raise refusal(
            f": the inner sizes are {a.shape[-1]} and {b.shape[inner]}",
            hint="transpose the right side with .mT" if a.shape[-1] == b.shape[-1] else None,
            blame=[(a, -1), (b, inner)],
        )
    try:
        batch = range(-len(broadcast(a.shape[:-2], b.shape[:-2])), 0)
    except ShapeError as error:
        raise refusal(f": for the leading axes, {error.fact}") from None
    left = [*from_right(a, 2), *"ik"[-a.ndim :]]
    right = [*from_right(b, 2), *"kj"[: b.ndim]]
    result = [*batch, *(label for label in "ij" if label in left + right)]
    return Signature([(a, left), (b, right)], result, exact=batch if rank else ())


@operators("einsum", "equation *operands", dtype="promoted", **_PRODUCT)
def einsum(equation: Any, operands: Sequence[Any]) -> Signature | None:
    if not isinstance(equation, str):
        return None
    given, arrow, wanted = equation.replace(" ", "").partition("->")
    if len(given.split(",")) != len(operands):
        raise ShapeError(f"{given!r} does not have a term for each of {len(operands)} operands")
    terms = [(x, _labels(term, x)) for term, x in zip(given.split(","), operands, strict=True)]
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    known = {label for _, labels in terms for label in labels}
    spare = sorted(label for label in known if isinstance(label, int))
    result = [each for token in _tokens(wanted) for each in (spare if token == "..." else token)]
    if not known.issuperset(result) or len(set(result)) < len(result):
        raise ShapeError(f"each letter of the result {wanted!r} must come once, and from {given!r}")
    repeated = [label for _, labels in terms for label in labels if labels.count(label) > 1]
    return Signature(terms, result, exact=repeated)


def _tokens(term: str) -> list[str]:
    return re.findall(r"\.\.\.|.", term)


def _labels(term: str, x: Any) -> Labels:
    """The letters of `term`, with its ellipsis as integers that count from the right."""
    spare = from_right(x, sum(map(str.isalpha, term)))
    labels: list[Hashable] = [
        c for token in _tokens(term) for c in (spare if token == "..." else token)
    ]
    if len(labels) != x.ndim:
        raise ShapeError(
            f"{term!r} has {len(labels)} axes, but its operand is {format_shape(x.shape)}"
        )
    return labels


@operators("tensordot", "input|a other|b dims", **_PRODUCT)
@operators("inner", "input other dims=([-1],[-1])", **_PRODUCT)
def tensordot(input: Any, other: Any, dims: Any = 2) -> Signature | None:
    if isinstance(dims, int):
        dims = range(-dims, 0), range(dims)
    if not (isinstance(dims, Sequence) and len(dims) == 2 and input.ndim and other.ndim):
        return None
    summed = dict(zip(axes_of(dims[1], other), axes_of(dims[0], input), strict=True))
    right = [summed.get(axis, input.ndim + axis) for axis in range(other.ndim)]
    result = [label for label in (*range(input.ndim), *right) if label not in summed.values()]
    return Signature([(input, range(input.ndim)), (other, right)], result)


@operators("outer|ger", "input other|vec2")
def outer(input: Any, other: Any) -> Signature:
    return Signature([(input, "i"), (other, "j")], "ij")


@operators("cdist", "input|x1 other|x2")
def cdist(input: Any, other: Any) -> Signature:
    left, right = from_right(input, 2), from_right(other, 2)
    operands = [(input, [*left, *"ik"]), (other, [*right, *"jk"])]
    return Signature(operands, [*max(left, right, key=len), *"ij"], exact="k")
