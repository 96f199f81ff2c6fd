"""The symbols that a model starts from."""

from __future__ import annotations

import itertools
from keyword import iskeyword
from typing import Any

import torch

from ..shapes.broadcasting import broadcast
from ..shapes.callsite import user_site
from ..shapes.dims import Dim, Size
from ..shapes.dtypes import dtype_name, has_dtype, representative
from ..shapes.errors import ShapeError, format_shape
from ..shapes.patterns import Axis, Pattern, PatternLike, compute, names_of, parse
from ..shapes.spec import Spec
from .symbol import Node, Symbol

_anonymous = itertools.count(1)


class Input(Symbol):
    """A symbol for one of a model's inputs.

    Args:
        pattern: The shape, such as `"batch 3 h w"` or `"batch seq: int64"`. Its rank is fixed.
        dtype: A dtype or a kind. By default the input is floating, and follows the model's dtype.
        name: What errors call the input, and the keyword that passes it.
        default: Makes the input optional. A number or a tensor is broadcast to the input's shape,
            where a named axis that no given input has is 0. `None` is passed to layers as None.

    Examples:
        >>> rv.Input("batch seq: int64", name="tokens")
        Input((batch, seq), int64)
    """

    def __init__(
        self,
        pattern: PatternLike,
        dtype: Any = None,
        name: str | None = None,
        *,
        default: Any = ...,
    ) -> None:
        if name is not None and (not str.isidentifier(name) or iskeyword(name) or name == "self"):
            raise ValueError(f"an input's name must be usable as a keyword argument; got {name!r}")
        parsed = parse(pattern)
        axes = tuple(_single_named_axis(axis) for axis in parsed.axes)
        self.pattern = Pattern(axes, dtype=_dtype(parsed.dtype, dtype))
        self.name, self.default = name, default
        spec = Spec(_sizes(self.pattern), representative(str(self.pattern.dtype)))
        super().__init__(spec, Node(None, (), {"name": name}, user_site(), [spec]))
        _check_default(default, spec)


def _single_named_axis(axis: Axis) -> Axis:
    """Reject an axis that may be several axes or either of two sizes, and name an unnamed one."""
    if axis.is_run or axis.or_one:
        raise ValueError(
            f"an input has a fixed rank and one size an axis, so {axis.text} is refused"
        )
    if isinstance(axis.size, Dim):
        return parse(f"{axis.size}").axes[0]
    if axis.name is None and axis.size is None:
        return axis._replace(name=f"_{next(_anonymous)}")
    return axis


def _sizes(pattern: Pattern) -> list[Size]:
    formulas = [axis.name if axis.size is None else axis.size for axis in pattern.axes]
    known: dict[str, Size] = {n: Dim.named(n) for formula in formulas for n in names_of(formula)}
    for axis in pattern.axes:
        if axis.name is not None and axis.size is not None:
            known[axis.name] = compute(axis.size, known)
    sizes = [compute(formula, known) for formula in formulas]
    if any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError(f"a size cannot be negative: {pattern} is {format_shape(sizes)}")
    return sizes


def _dtype(in_pattern: str | None, given: Any) -> str:
    if given is None:
        return in_pattern or "float"
    name = dtype_name(given)
    if in_pattern is not None and not has_dtype(representative(name), in_pattern):
        raise ValueError(f"the pattern says {in_pattern}, but dtype= says {name}")
    return name


def _check_default(default: Any, spec: Spec) -> None:
    if isinstance(default, torch.Tensor):
        if broadcast(spec, default) != spec.shape:
            shapes = (
                f"{format_shape(default.shape)} does not broadcast to {format_shape(spec.shape)}"
            )
            raise ShapeError(f"a default of shape {shapes}", who="Input")
    elif default is not ... and default is not None and not isinstance(default, int | float):
        raise TypeError(f"a default is a number, a tensor or None, not {type(default).__name__}")
