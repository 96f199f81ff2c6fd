"""Checks attention's mask and bias, and keeps NaN at masked positions out of the result.

A kernel gives a hidden key the weight 0, but still multiplies by it, and `0 * nan` is NaN.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...shapes.eager import is_eager
from ...shapes.errors import ShapeError, format_dtype, format_shape
from ...shapes.symbolic import Symbolic
from ..nonfinite import is_known_finite, norm
from ..sequences import require_boolean, require_sizes
from .preallocated import slots

_SCORES = ("batch", "heads", "query", "key")
_MASKS = {2: (0, 3), 3: (0, 2, 3), 4: (0, 1, 2, 3)}  # by rank, the axes of the scores


def check_mask(mask: Any, scores: tuple[Any, ...], *, is_preallocated: bool) -> None:
    require_boolean(mask, "; pass scores to be added as bias=")
    if mask.ndim not in _MASKS:
        raise ShapeError(
            "expected a mask of (batch, key), (batch, query, key) or (batch, heads, query, key), "
            f"got {format_shape(mask.shape)}"
        )
    axes = _MASKS[mask.ndim]
    names, sizes = [_SCORES[axis] for axis in axes], [scores[axis] for axis in axes]
    try:
        require_sizes("the mask", mask, names, sizes, shared=_SCORES[:3])
    except ShapeError as error:
        # Compared only on failure, since `torch.export` would keep each comparison as a guard.
        if tuple(mask.shape) == scores[2:]:
            error.hint = "a (query, key) mask needs its batch axis: pass mask[None]"
        elif is_preallocated and mask.shape[-1] != scores[3]:
            error.hint = "a mask covers every slot of a preallocated cache, in use or not"
        elif mask.shape[-1] == scores[2] and scores[2] != scores[3]:
            error.hint = (
                "a mask covers the keys: the context if there is one, and all that is cached"
            )
        raise


def check_bias(bias: Any, scores: tuple[Any, ...]) -> None:
    if not bias.dtype.is_floating_point:
        raise ShapeError(
            f"expected a floating bias, got {format_dtype(bias.dtype)}",
            hint="pass booleans as mask=, and convert numbers with .float()",
        )
    first = max(4 - bias.ndim, 0)
    try:
        require_sizes("the bias", bias, _SCORES[first:], scores[first:], shared=_SCORES[:3])
    except ShapeError as error:
        if bias.ndim in (2, 3) and bias.shape[0] == scores[0]:
            error.hint = (
                "axes are paired from the right; index a bias for each sample with [:, None]"
            )
        raise


def unmask_empty_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Unmask fully masked rows, so that no kernel divides by zero. Also return which they are."""
    if mask.dtype == torch.bool:
        empty = ~mask.any(-1, keepdim=True)
        return mask | empty, empty
    empty = (mask == -torch.inf).all(-1, keepdim=True)
    return mask.masked_fill(empty, 0), empty


def without_nonfinite(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Zero each query, key and value that could spread NaN through the mask.

    Args:
        mask: Boolean or additive, with four axes. `None` stands for the causal mask.

    Returns:
        The three tensors, and `(batch, heads, query, 1)`: True for the queries that were zeroed or
        that see something zeroed, whose output must be NaN.
    """
    groups = query.shape[1] // key.shape[1]
    bad_queries = _is_nonfinite(query)
    if mask is None:
        dropped = _is_nonfinite(key) | _is_nonfinite(value)
        nan_rows = bad_queries | (dropped.cumsum(2) > 0).repeat_interleave(groups, 1)
    else:
        visible = mask if mask.dtype == torch.bool else mask != -torch.inf
        dropped = ~visible.any(2).any(1)[:, None, :, None]
        nan_rows = bad_queries & visible.any(3, keepdim=True)
        if visible.shape[1] != 1 or visible.shape[2] != 1:  # A key may be hidden from only some.
            bad_keys = _is_nonfinite(key) | _is_nonfinite(value)
            dropped = dropped | bad_keys
            nan_rows = nan_rows | _sees_any(visible, bad_keys.repeat_interleave(groups, 1))
    key, value = torch.where(dropped, 0, key), torch.where(dropped, 0, value)
    return torch.where(bad_queries, 0, query), key, value, nan_rows


def _sees_any(visible: Tensor, keys: Tensor) -> Tensor:
    """Whether each query sees one of `keys`, which is boolean `(batch, heads, key, 1)`."""
    if not is_eager(keys):  # Compiled, this is fused. Eagerly it would be as large as the scores.
        return (visible & keys.mT).any(3, keepdim=True)
    return torch.einsum("bhqk,bhkd->bhqd", visible.float(), keys.float()) > 0


def _is_nonfinite(x: Tensor) -> Tensor:
    """Whether each vector along the last axis holds a NaN or an infinity."""
    return ~(x.detach().abs().amax(-1, keepdim=True) < torch.inf)


def clear_padding(
    x: Tensor, mask: Tensor | None, bias: Tensor | None, start: Tensor | None
) -> Tensor:
    """Zero the positions of `(batch, seq, features)` that no query sees, unless they are finite.

    They would put NaN in the gradient of every weight that reads them. `x` holds the last keys,
    or those from `start` in a preallocated cache. A mask or bias of the wrong shape is left for
    `attention` to refuse. A symbol is returned unchanged, so an inlined layer skips this.
    """
    if isinstance(x, Symbolic) or is_known_finite(x):
        return x
    batch, length = x.shape[:2]
    masks = [mask] if isinstance(mask, Tensor) and mask.dtype == torch.bool else []
    if isinstance(bias, Tensor):
        masks.append(bias[(None,) * (4 - bias.ndim)] != -torch.inf)
    for visible in masks:
        if visible.ndim > 1 and visible.shape[0] in (1, batch) and visible.shape[-1] >= length:
            seen, keys = visible.unsqueeze(1).flatten(1, -2).any(1), visible.shape[-1]
            if start is None:
                seen = seen[:, keys - length :]
            else:
                seen = seen.index_select(1, slots(start, length, keys, x.device))
            x = torch.where((seen | (norm(x, -1) < torch.inf))[..., None], x, 0)
    return x
