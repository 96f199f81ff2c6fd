"""Reads an operator's entry for the shape and dtype of its result, as composing needs."""

import functools
import itertools
import warnings
from typing import Any

import torch

from ..functional.trees.containers import deep_new
from ..functional.trees.leaves import tensors_in
from ..shapes.dims import Dim
from ..shapes.errors import ShapeError
from ..shapes.expressions import Expression
from ..shapes.spec import Spec
from ..shapes.torch_internals import no_autocast, no_torch_function
from .signature import Signature
from .table import call, operator_for


def specs_of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call's result with a `Spec` for each tensor, or None if only fake tensors can tell."""
    entry = operator_for(function, args, kwargs)
    if entry is None or entry.dtype is None or not entry.knows(args, kwargs):
        return None
    result = call(entry.rule, entry.bind(args, kwargs))
    if isinstance(result, Spec) and isinstance(result.dtype, type):  # as in `dtype=float`
        return Spec(result.shape, torch.empty(0, dtype=result.dtype).dtype)
    if not isinstance(result, Signature):
        return result
    shapes = result.shapes()
    if entry.dtype == "asked":
        each = itertools.cycle(shapes)
        return deep_new(
            _on_one_element(function, args, kwargs), lambda y: Spec(next(each), y.dtype)
        )
    dtypes = [x.dtype for x in tensors_in(args, kwargs)]
    dtype = dtypes[0] if entry.dtype == "same" else entry.dtype
    if dtype == "promoted":
        if not all(given.is_floating_point for given in dtypes):
            return None
        dtype = functools.reduce(torch.promote_types, dtypes)
    specs = tuple(Spec(shape, dtype) for shape in shapes)
    return specs[0] if result.parts is None else specs


def _on_one_element(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Let torch apply its own promotion rules and argument checks, to tensors of one element."""

    def miniature(leaf: Any) -> Any:
        if isinstance(leaf, Spec | torch.Tensor):
            return torch.ones((1,) * leaf.ndim, dtype=leaf.dtype)
        return 1 if isinstance(leaf, Dim) else 1.0 if isinstance(leaf, Expression) else leaf

    # A variance of one element warns.
    with no_torch_function(), no_autocast(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*degrees of freedom")
        args, kwargs = deep_new((args, kwargs), miniature)
        try:
            return function(*args, **kwargs)
        except RuntimeError as error:
            raise ShapeError(str(error)) from None
