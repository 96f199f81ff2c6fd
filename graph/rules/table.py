"""The table of rules, and what they share.

A rule takes its operation's arguments and returns a shape, `Spec`s, or `NotImplemented` for a form
that it leaves to fake tensors. One name covers the operator, the method and the function.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import torch

from ...functional.containers import deep_new
from ...shapes.broadcasting import axis_index
from ...shapes.compiling import Function
from ...shapes.dims import Dim
from ...shapes.errors import ShapeError, format_shape
from ...shapes.requirements import at_least
from ...shapes.spec import Spec
from ..naming import operation_name
from ..symbol import leaves_of

Rule: TypeAlias = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]
Shape: TypeAlias = tuple[Any, ...]

_RULES: dict[str, Rule] = {}
_MODULES = {"_operator", "torch", "torch._C", "torch._C._nn", "torch._tensor"}
_MODULES |= {"torch.functional", "torch.nn.functional"}
_NUMPY_SPELLINGS = {"axis": "dim", "keepdims": "keepdim"}


def rule(names: str, *, dtype: Literal["same", "ask"] = "same") -> Callable[[Function], Function]:
    """Register a rule. A bare shape gets the first tensor's dtype, or the one torch gives."""

    def register(shape_rule: Function) -> Function:
        signature = inspect.signature(shape_rule)

        def apply(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            options = {_NUMPY_SPELLINGS.get(key, key): value for key, value in kwargs.items()}
            try:
                signature.bind(*args, **options)
            except TypeError:
                return NotImplemented
            result = shape_rule(*args, **options)
            if type(result) is not tuple or any(isinstance(item, Spec) for item in result):
                return result
            if dtype == "ask":
                return Spec(result, result_dtype(function, args, kwargs))
            return Spec(result, tensors_in(args, kwargs)[0].dtype)

        _RULES.update(dict.fromkeys(names.split(), apply))
        return shape_rule

    return register


def rule_for(function: Any) -> Rule | None:
    """The rule for one of torch's own functions. Another library's `add` is not torch's."""
    return _RULES.get(operation_name(function)) if is_torchs(function) else None


def is_torchs(function: Any) -> bool:
    module = getattr(getattr(function, "__objclass__", function), "__module__", None)
    return module in _MODULES


def tensors_in(*trees: Any) -> list[Any]:
    return [leaf for leaf in leaves_of(trees) if isinstance(leaf, Spec | torch.Tensor)]


def result_dtype(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.dtype:
    """Let torch apply its own promotion rules and argument checks, to tensors of one element."""

    def miniature(leaf: Any) -> Any:
        if isinstance(leaf, Spec | torch.Tensor):
            return torch.ones((1,) * leaf.ndim, dtype=leaf.dtype)
        return 1 if isinstance(leaf, Dim) else leaf

    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        args, kwargs = deep_new((args, kwargs), miniature)
        try:
            dtype: torch.dtype = function(*args, **kwargs).dtype
        except RuntimeError as error:
            raise ShapeError(str(error)) from None
    return dtype


def sizes_in(args: Sequence[Any]) -> Shape:
    """The sizes of `view(2, 3)` and of `view((2, 3))` alike."""
    sizes = tuple(args[0] if len(args) == 1 and isinstance(args[0], tuple | list) else args)
    for size in sizes:
        if not isinstance(size, Dim) and not hasattr(size, "__index__"):
            raise TypeError(f"a size is an integer, not {size!r}")
    return tuple(size if isinstance(size, Dim) else int(size) for size in sizes)


def counts_in(args: Sequence[Any], *, least: int = 0) -> Shape:
    """`sizes_in`, for sizes that cannot be negative."""
    sizes = sizes_in(args)
    if not all(at_least(size, least) for size in sizes):
        raise ShapeError(f"{format_shape(sizes)} holds a negative size")
    return sizes


def axes_in(dims: Any, shape: Shape) -> list[int]:
    """One axis or several, counted from the front."""
    axes = [axis_index(dim, shape) for dim in (dims if isinstance(dims, tuple | list) else [dims])]
    if len(set(axes)) < len(axes):
        raise ShapeError(f"dims {tuple(dims)} name an axis twice")
    return axes


def replaced(shape: Sequence[Any], axis: int, *sizes: Any) -> Shape:
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
