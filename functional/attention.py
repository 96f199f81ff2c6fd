"""Scaled dot-product attention, its masks and its cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ..shapes.compiling import is_exporting
from ..shapes.errors import ShapeError, format_dtype, format_shape
from ..shapes.requirements import divisible
from ..shapes.spec import Spec
from .operation import operation
from .options import probability
from .sequences import require_axes, require_boolean, require_sizes

Cache: TypeAlias = Sequence[Tensor]

_SCORES = ("batch", "heads", "query", "key")
_KEYS = ("batch", "kv_heads", "key", "head_dim")
_CACHED = ("batch", "kv_heads", "past", "head_dim")
_MASKS = {2: (0, 3), 3: (0, 2, 3), 4: (0, 1, 2, 3)}  # by rank, the axes of the scores


def attention_shape(
    query: Any,
    key: Any,
    value: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Any, ...]:
    probability("dropout", dropout)
    require_axes("the queries", query, ("batch", "heads", "query", "head_dim"))
    require_axes("the keys", key, _KEYS)
    require_axes("the values", value, _KEYS)
    batch, heads, queries, head_dim = query.shape
    kv_heads, keys = key.shape[1:3]
    require_sizes("the keys", key, _KEYS, (batch, kv_heads, keys, head_dim))
    require_sizes("the values", value, _KEYS, (batch, kv_heads, keys, value.shape[3]))
    if not divisible(heads, kv_heads):
        raise ShapeError(
            f"{heads} query heads do not divide among {kv_heads} key heads",
            hint="heads come before positions; see .transpose(1, 2)",
            blame=[(query, 1), (key, 1)],
        )
    if mask is not None:
        _check_mask(mask, (batch, heads, queries, keys))
    if bias is not None:
        _check_bias(bias, (batch, heads, queries, keys))
    return (batch, heads, queries, value.shape[3])


@operation(attention_shape)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Attend from `(batch, heads, query, head_dim)` to `(batch, kv_heads, key, head_dim)`.

    Consecutive query heads share a key head. A query that may see no key gives zeros.

    Args:
        mask: True where a key is kept: `(batch, key)`, `(batch, query, key)` or
            `(batch, heads, query, key)`. Any axis but the last may be 1.
        bias: Added to the scaled scores, and broadcast to `(batch, heads, query, key)`.
        causal: Hides later keys. Unlike torch's `is_causal`, it aligns the last query to the last
            key, as a cache needs, and it combines with a mask and a bias.
        scale: Multiplies the scores. By default it is `head_dim ** -0.5`.
        dropout: The share of the weights to drop. Pass 0 outside training.

    Examples:
        >>> values = torch.tensor([2.0, 4.0]).reshape(1, 1, 2, 1)
        >>> F.attention(0 * values, values, values, causal=True).flatten()
        tensor([2., 3.])
    """
    queries, keys = query.shape[2], key.shape[2]
    if mask is not None and mask.ndim < 4:
        mask = mask[:, None, None] if mask.ndim == 2 else mask[:, None]
    is_causal = False
    if causal and queries != 1:
        if queries == keys and mask is None and bias is None:
            is_causal = True
        else:
            earlier = query.new_ones((1, 1, queries, keys), dtype=torch.bool).tril(keys - queries)
            mask = earlier if mask is None else mask & earlier
    if bias is not None:
        bias = bias.to(query.dtype)[(None,) * (4 - bias.ndim)]
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)

    blind = None
    if mask is not None and (not query.is_cpu or is_exporting()):
        mask, blind = _open_blind_rows(mask)  # torch's CPU kernels give those zeros themselves
    grouped = True if query.shape[1] != key.shape[1] else False  # noqa: SIM210 (not a SymBool)
    y = scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=grouped
    )
    return y if blind is None else y.masked_fill(blind, 0)


def _open_blind_rows(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Let the queries that see no key see all, so that no kernel divides by zero; and say which."""
    if mask.dtype == torch.bool:
        blind = ~mask.any(-1, keepdim=True)
        return mask | blind, blind
    blind = (mask == -torch.inf).all(-1, keepdim=True)
    return mask.masked_fill(blind, 0), blind


def _split_heads_shape(x: Any, heads: int) -> tuple[Any, ...]:
    return (x.shape[0], heads, x.shape[1], x.shape[2] // heads)


@operation(_split_heads_shape)
def split_heads(x: Tensor, heads: int) -> Tensor:
    """`(batch, seq, heads * head_dim)` gives `(batch, heads, seq, head_dim)`."""
    batch, length, features = x.shape
    if length == 1:  # a step of decoding, whose time goes by the number of operations
        return x.reshape(batch, heads, 1, features // heads)
    return x.reshape(batch, length, heads, features // heads).transpose(1, 2)


def cached_length(cache: Cache | None) -> Any:
    """How many positions `cache` holds, having checked that it is one."""
    if cache is not None and (not isinstance(cache, (tuple, list)) or len(cache) not in (0, 2)):
        raise TypeError(
            f"a cache is a pair (keys, values), each {format_shape(_CACHED)}, or () to start one"
        )
    if not cache:
        return 0
    require_axes("the cached keys", cache[0], _CACHED)
    return cache[0].shape[2]


def _extend_cache_shape(cache: Cache, key: Any, value: Any) -> tuple[Spec, ...]:
    past, extended = cached_length(cache), []
    for what, old, new in (("keys", cache[0], key), ("values", cache[1], value)):
        batch, heads, length, head_dim = new.shape
        require_sizes(f"the cached {what}", old, _CACHED, (batch, heads, past, head_dim))
        extended.append(Spec((batch, heads, past + length, head_dim), new.dtype))
    return tuple(extended)


@operation(_extend_cache_shape)
def extend_cache(cache: Cache, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """The cached keys and values followed by the new ones, in the new ones' dtype."""
    keys, values = cache
    if keys.dtype != key.dtype:  # under autocast, an empty cache has the weights' dtype
        keys, values = keys.to(key.dtype), values.to(value.dtype)
    return torch.cat([keys, key], 2), torch.cat([values, value], 2)


def _check_mask(mask: Any, scores: tuple[Any, ...]) -> None:
    require_boolean(mask, "; pass scores to be added as bias=")
    if mask.ndim not in _MASKS:
        raise ShapeError(
            "expected a mask of (batch, key), (batch, query, key) or (batch, heads, query, key), "
            f"got {format_shape(mask.shape)}"
        )
    hint = None
    if tuple(mask.shape) == scores[2:]:
        hint = "a (query, key) mask needs its batch axis: pass mask[None]"
    elif mask.shape[-1] == scores[2] and scores[2] != scores[3]:
        hint = "a mask covers the keys: the context if there is one, and all that is cached"
    axes = _MASKS[mask.ndim]
    names, sizes = [_SCORES[axis] for axis in axes], [scores[axis] for axis in axes]
    require_sizes("the mask", mask, names, sizes, shared=_SCORES[:3], hint=hint)


def _check_bias(bias: Any, scores: tuple[Any, ...]) -> None:
    if not bias.dtype.is_floating_point:
        raise ShapeError(
            f"expected a floating bias, got {format_dtype(bias.dtype)}",
            hint="pass booleans as mask=, and convert numbers with .float()",
        )
    first = max(4 - bias.ndim, 0)
    hint = "axes are paired from the right; index a bias for each sample with [:, None]"
    require_sizes(
        "the bias",
        bias,
        _SCORES[first:],
        scores[first:],
        shared=_SCORES[:3],
        hint=hint if bias.ndim in (2, 3) and bias.shape[0] == scores[0] else None,
    )
