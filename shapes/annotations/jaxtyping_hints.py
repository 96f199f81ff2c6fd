"""Checks jaxtyping's annotations. They are known by their base classes, so it is never imported."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import torch

from ..dims import is_size
from ..dtypes import DTYPES
from ..errors import ShapeError, format_dtype
from ..messages import wrong_dtype
from ..patterns import renamed
from .bindings import Binding, Constraint
from .expectations import Call, Expectation, Shaped
from .jaxtyping_axes import read_axes

# The dtypes to suggest converting to, best first.
_SUGGESTED = ("float32", "int64", "complex64", "bool", *DTYPES)


def is_array_hint(hint: Any) -> bool:
    """Whether `hint` is an annotation such as `Float[Tensor, "b t"]`."""
    return _is_from_jaxtyping(hint) and hasattr(hint, "dim_str")


def is_tree_hint(hint: Any) -> bool:
    """Whether `hint` is a `PyTree[...]`."""
    return _is_from_jaxtyping(hint) and hasattr(hint, "leaftype")


def holds_array_hint(hint: Any) -> bool:
    return is_array_hint(hint) or any(map(holds_array_hint, get_args(hint)))


def _is_from_jaxtyping(hint: Any) -> bool:
    return isinstance(hint, type) and type(hint).__module__.partition(".")[0] == "jaxtyping"


def cannot_enforce(hint: Any, reason: object) -> ValueError:
    name = hint.__name__ if _is_from_jaxtyping(hint) else hint
    return ValueError(f"checked cannot enforce {name}: {reason}")


class JaxtypingArray(Shaped):
    """`Float[base, "b t"]` and its kin. jaxtyping has merged any annotation nested inside it."""

    def __init__(self, base: Expectation, hint: Any) -> None:
        try:
            self.pattern, self.labelled, self.expressions = read_axes(hint.dim_str)
        except ValueError as error:
            raise cannot_enforce(hint, error) from None
        self.base = base
        # Names and regular expressions. `Shaped[...]` has a marker object in their place.
        self.allowed = hint.dtypes if isinstance(hint.dtypes, tuple | list) else None
        self.kind = hint.dtype.__name__
        if self.allowed is not None and self.allowed != hint.dtype.dtypes:
            self.kind = " or ".join(str(getattr(each, "pattern", each)) for each in self.allowed)
        every = dict.fromkeys(DTYPES[name][0] for name in _SUGGESTED)
        self.torch_dtypes = tuple(dtype for dtype in every if self._allows(format_dtype(dtype)))

    def constraints(self, value: Any, label: str, call: Call) -> list[Constraint]:
        numbers = {f"{{{each.text}}}": _number(each.text, call) for each in self.expressions}
        pattern = renamed(self.pattern, numbers) if numbers else self.pattern
        return [Constraint(label, tuple(value.shape), pattern)]

    def has_dtype(self, value: Any) -> bool:
        dtype = getattr(value, "dtype", None)
        if isinstance(dtype, torch.dtype):
            return dtype in self.torch_dtypes
        scalar = getattr(getattr(dtype, "type", None), "__name__", None)
        names = scalar, getattr(dtype, "name", None), str(dtype).rpartition(".")[2]
        return dtype is not None and any(self._allows(name) for name in names if name)

    def dtype_error(self, value: Any, label: str) -> ShapeError:
        dtype, hint = getattr(value, "dtype", None), None
        if isinstance(dtype, torch.dtype) and self.torch_dtypes:
            hint = wrong_dtype(label, dtype, self.torch_dtypes[0]).hint
        fact = f"{label} has dtype {format_dtype(dtype)}, expected {self.kind}"
        return ShapeError(fact, hint=hint)

    def _allows(self, name: str) -> bool:
        return self.allowed is None or any(
            each.match(name) if isinstance(each, re.Pattern) else each == name
            for each in self.allowed
        )


class JaxtypingTree(Expectation):
    """`PyTree[leaf]`: a leaf, None, or a list, tuple or mapping of such trees."""

    def __init__(self, leaf: Expectation) -> None:
        self.leaf = leaf

    def key(self, value: Any) -> Any:
        children = _children(value) or ()
        return type(value), self.leaf.key(value), frozenset([self.key(c) for _, c in children])

    def check(self, value: Any, label: str, bindings: list[Binding], call: Call) -> list[Binding]:
        children = _children(value)
        if children is None:
            return self.leaf.check(value, label, bindings, call)
        if as_leaf := self.leaf.check(value, label, bindings, call.quietly()):
            return as_leaf
        for key, child in children:
            if bindings:
                bindings = self.check(child, f"{label}[{key!r}]", bindings, call)
        return bindings


def _children(value: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    return () if value is None else None


def _number(text: str, call: Call) -> Any:
    value = call.references[text]
    if isinstance(value, Exception):
        problem = f"{type(value).__name__}: {value}"
        raise TypeError(f"{call.who}: cannot evaluate {{{text}}}: {problem}") from value
    if is_size(value) or isinstance(value, (bool, float)):
        return value
    if getattr(value, "ndim", None) == 0 and hasattr(value, "item"):
        return value.item()
    raise TypeError(f"{call.who}: {{{text}}} must be a number to give a size, not {value!r}")
