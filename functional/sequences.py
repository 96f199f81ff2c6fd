"""Shape checks shared by attention, positions and recurrent functions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..shapes.errors import ShapeError, format_dtype, format_shape
from ..shapes.requirements import agree
from .options import require_floating


def require_axes(what: str, x: Any, axes: Sequence[str]) -> None:
    """Check that `x` is floating, with one axis for each name in `axes`."""
    if x.ndim != len(axes) and x.dtype.is_floating_point:
        missing = "a missing axis is never assumed; add it with .unsqueeze"
        raise ShapeError(
            f"expected {what} to be {format_shape(axes)}, got {format_shape(x.shape)}",
            hint=missing if x.ndim < len(axes) else None,
        )
    require_floating(x)


def require_sequence(x: Any, what: str = "the input") -> None:
    require_axes(what, x, ("batch", "seq", "features"))


def require_sizes(
    what: str,
    x: Any,
    axes: Sequence[str],
    sizes: Sequence[Any],
    *,
    shared: Sequence[str] = (),
    hint: str | None = None,
) -> None:
    """Check that `x` has `sizes`, which `axes` names. An axis in `shared` may also be 1."""
    blame = []
    if x.ndim == len(sizes):
        for axis, size in enumerate(x.shape):
            if not ((axes[axis] in shared and size == 1) or agree(size, sizes[axis])):
                blame.append((x, axis))
        if not blame:
            return
    raise ShapeError(
        f"expected {what} to be {format_shape(axes)} = {format_shape(sizes)}, "
        f"got {format_shape(x.shape)}",
        hint=hint,
        blame=blame[:1],
    )


def require_boolean(mask: Any, otherwise: str = "") -> None:
    """Refuse a mask of numbers, since libraries disagree on whether 0 means dropped or kept."""
    if not hasattr(mask, "dtype"):
        raise TypeError(f"a mask is a boolean tensor, not a {type(mask).__name__}")
    if mask.dtype != torch.bool:
        raise ShapeError(
            f"expected a boolean mask, True where kept; got {format_dtype(mask.dtype)}",
            hint=f'convert ones and zeros with .bool(), or declare the input ": bool"{otherwise}',
        )
