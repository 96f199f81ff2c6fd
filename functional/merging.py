"""Combining tensors element by element, and choosing between two computations."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..shapes.broadcasting import broadcast
from ..shapes.errors import ShapeError, format_dtype, format_shape
from ..shapes.spec import Spec
from .operation import holds_symbolic, operation
from .options import require_same_shape, require_tensors
from .trees.containers import deep_flatten, deep_new
from .trees.nodes import format_path


def merged_shape(tensors: Sequence[Any]) -> Spec:
    require_tensors(tensors, 2)
    shape, dtype = tensors[0].shape, tensors[0].dtype
    for x in tensors[1:]:  # a generator would cost as much as the comparisons
        if x.ndim != len(shape) or x.shape != shape or x.dtype != dtype:
            break
    else:  # the usual case: nothing broadcasts and nothing is promoted
        return Spec(shape, dtype)
    # As in torch, a scalar's dtype counts only if it is floating and the rest are not.
    floating = any(x.dtype.is_floating_point for x in tensors if x.ndim)
    counted = [x for x in tensors if x.ndim or (x.dtype.is_floating_point and not floating)]
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in counted or tensors])
    return Spec(broadcast(*tensors), dtype)


def difference_shape(tensors: Sequence[Any]) -> Spec:
    merged = merged_shape(tensors)
    if len(tensors) != 2:
        raise ShapeError(f"expected 2 tensors, got {len(tensors)}", hint="add up the others first")
    return merged


@operation(merged_shape)
def add(tensors: Sequence[Tensor]) -> Tensor:
    """The sum of two or more tensors, which broadcast as they do for `+`.

    Examples:
        >>> F.add([torch.ones(2), torch.ones(2), torch.ones(1)])
        tensor([3., 3.])
    """
    return functools.reduce(operator.add, tensors)


@operation(difference_shape)
def subtract(tensors: Sequence[Tensor]) -> Tensor:
    """The first of two tensors minus the second.

    Examples:
        >>> F.subtract([torch.zeros(2), torch.ones(2)])
        tensor([-1., -1.])
    """
    return tensors[0] - tensors[1]


@operation(merged_shape)
def multiply(tensors: Sequence[Tensor]) -> Tensor:
    """The product of two or more tensors, which broadcast as they do for `*`.

    Examples:
        >>> F.multiply([torch.tensor([1.0, 2]), torch.tensor([3.0])])
        tensor([3., 6.])
    """
    return functools.reduce(operator.mul, tensors)


def residual_shape(shortcut: Any, update: Any) -> Spec:
    if not hasattr(update, "shape"):
        raise TypeError(f"a residual branch must give one tensor, not a {type(update).__name__}")
    require_same_shape(
        "the shortcut and the branch",
        shortcut,
        update,
        "keep the input's shape in the branch, or project the shortcut to match, as in "
        "Residual(..., shortcut=L.Conv(filters, 1, stride=stride)) or shortcut=L.Dense(units)",
    )
    return merged_shape([shortcut, update])


@operation(residual_shape)
def residual(shortcut: Tensor, update: Tensor) -> Tensor:
    """`shortcut + update`, which must have the same shape: nothing broadcasts.

    Examples:
        >>> F.residual(torch.ones(2), torch.ones(2))
        tensor([2., 2.])
    """
    return shortcut + update


@operation()
def cond(
    predicate: Tensor | bool,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    *operands: Any,
) -> Any:
    """Call one of two functions on `operands`, as a scalar boolean says. It compiles as one graph.

    On symbols both are called, and must give the same shapes and dtypes.

    Examples:
        >>> F.cond(torch.tensor(False), torch.exp, torch.neg, torch.ones(2))
        tensor([-1., -1.])
    """
    _check_predicate(predicate)
    if holds_symbolic([predicate, *operands]):
        return _same_outputs(if_true(*operands), if_false(*operands))
    if torch.compiler.is_compiling() and isinstance(predicate, Tensor):
        return torch.cond(predicate, _copying(if_true, operands), _copying(if_false, operands))
    return if_true(*operands) if predicate else if_false(*operands)


def _check_predicate(predicate: Any) -> None:
    if isinstance(predicate, bool):
        return
    if not hasattr(predicate, "shape"):
        raise TypeError(f"the predicate is a boolean or a tensor, not a {type(predicate).__name__}")
    if predicate.dtype != torch.bool or any(size != 1 for size in predicate.shape):
        raise ShapeError(
            "the predicate must be one boolean, got "
            f"{format_dtype(predicate.dtype)} {format_shape(predicate.shape)}",
            hint="pass it first, reduced with .any() or .all(); "
            "to choose for each sample, use torch.where",
        )


def _same_outputs(left: Any, right: Any) -> Any:
    (ours, layout), (theirs, other_layout) = deep_flatten(left), deep_flatten(right)
    if layout != other_layout:
        shapes = [deep_new(side, lambda x: getattr(x, "shape", x)) for side in (left, right)]
        raise ShapeError(f"the branches give different containers: {shapes[0]} and {shapes[1]}")
    for (path, a), b in zip(ours.items(), theirs.values(), strict=True):
        what = f"the branches' outputs at {format_path(path)}" if path else "the branches' outputs"
        if not (hasattr(a, "shape") and hasattr(b, "shape")):
            raise TypeError(f"{what} must be tensors, got {a!r} and {b!r}")
        require_same_shape(what, a, b)
        if a.dtype != b.dtype:
            raise ShapeError(
                f"{what} are {format_dtype(a.dtype)} and {format_dtype(b.dtype)}",
                hint="convert one with .to(dtype)",
            )
    return left


def _copying(branch: Callable[..., Any], operands: Sequence[Any]) -> Callable[[], Any]:
    """`torch.cond` wants both branches to give new tensors, with the same strides."""
    return lambda: deep_new(
        branch(*operands), lambda y: y.clone(memory_format=torch.contiguous_format)
    )
