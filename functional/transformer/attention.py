"""Scaled dot-product attention, and its cache."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ...shapes.compiler import is_exporting
from ...shapes.dims import Dim, is_nonnegative
from ...shapes.eager import is_eager_on_cpu, needs_gradient
from ...shapes.errors import ShapeError, format_shape
from ...shapes.requirements import at_least, divisible
from ...shapes.spec import Spec
from ..nonfinite import is_known_finite
from ..operation import operation
from ..options import probability
from ..sequences import require_axes, require_sizes
from . import preallocated
from .masks import check_bias, check_mask, unmask_empty_rows, without_nonfinite

# `(keys, values)`, or if preallocated, `(keys, values, length)`.
Cache: TypeAlias = tuple[Tensor, ...]

_KEYS = ("batch", "kv_heads", "key", "head_dim")
_CACHED = ("batch", "kv_heads", "past", "head_dim")
_SLOTS = ("batch", "kv_heads", "capacity", "head_dim")
_TINY = torch.finfo(torch.float32).tiny

# With fewer keys than fill a vector register, and no mask, torch's CPU kernel turns NaN into 0.
_FEW_KEYS = 16


def attention_shape(
    query: Any,
    key: Any,
    value: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    dropout: float = 0.0,
    length: Any = None,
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
    if not _has_keys(queries, keys):
        raise ShapeError(
            "there are no keys to attend to",
            hint="a context may be empty only if a cache holds its keys",
            blame=[(key, 2)],
        )
    if length is not None:
        preallocated.check_count("the length", length)
    if mask is not None:
        check_mask(mask, (batch, heads, queries, keys), is_preallocated=length is not None)
    if bias is not None:
        check_bias(bias, (batch, heads, queries, keys))
    return (batch, heads, queries, value.shape[3])


def _has_keys(queries: Any, keys: Any) -> bool:
    """Whether there can be a key, if one is needed. An empty sequence may attend to itself."""
    if isinstance(queries, Dim) or isinstance(keys, Dim):
        return is_nonnegative(keys - queries) or at_least(keys, 1)
    return bool(keys > 0 or queries == 0)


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
    length: Tensor | None = None,
) -> Tensor:
    """Attend from `(batch, heads, query, head_dim)` to `(batch, kv_heads, key, head_dim)`.

    Consecutive query heads share a key head. A query that may see no key gives zeros. Unlike in
    torch, a NaN or an infinity in a key or a value reaches only the queries that may see it.

    Args:
        mask: True where a key is kept: `(batch, key)`, `(batch, query, key)` or
            `(batch, heads, query, key)`. Any axis but the last may be 1.
        bias: Added to the scaled scores, and broadcast to `(batch, heads, query, key)`.
        causal: Hides later keys. Unlike torch's `is_causal`, it aligns the last query to the last
            key, as a cache needs, and it combines with a mask and a bias.
        scale: Multiplies the scores. By default it is `head_dim ** -0.5`.
        dropout: The share of the weights to drop. Pass 0 outside training.
        length: For a preallocated cache, an integer tensor with no axes. Only the first `length`
            keys are in use, and `causal` aligns to the last of those. Hidden keys and values that
            are not finite may be set to zero, in place.

    Examples:
        >>> values = torch.tensor([2.0, 4.0]).reshape(1, 1, 2, 1)
        >>> F.attention(0 * values, values, values, causal=True).flatten()
        tensor([2., 3.])
    """
    if mask is not None and mask.ndim < 4:
        mask = mask[:, None, None] if mask.ndim == 2 else mask[:, None]
    used = None if length is None else preallocated.with_room(length, 0, key.shape[2])
    if isinstance(used, Tensor):
        in_use = preallocated.used_mask(used, query.shape[2], key, causal)
        mask, causal = in_use if mask is None else mask & in_use, False
    elif used is not None:
        key, value = key.narrow(2, 0, used), value.narrow(2, 0, used)
        mask = None if mask is None else mask.narrow(-1, 0, used)
        bias = bias if bias is None or not bias.ndim else bias.narrow(-1, 0, used)
        if not used:
            attention_shape(query, key, value)  # which refuses queries that have no keys
    if used is not None and key.dtype != query.dtype:
        key, value = key.to(query.dtype), value.to(query.dtype)

    queries, keys = query.shape[2], key.shape[2]
    is_causal = False
    if causal and queries != 1:
        # torch's kernel scales the scores after it masks them, and `0 * -inf` is NaN.
        is_positive = scale is None or scale >= _TINY
        if mask is None and bias is None and is_positive and _always_equal(queries, keys):
            is_causal = True
        else:
            earlier = query.new_ones((1, 1, queries, keys), dtype=torch.bool).tril(keys - queries)
            mask = earlier if mask is None else mask & earlier
    if bias is not None:
        bias = bias.to(query.dtype)[(None,) * (4 - bias.ndim)]
        mask = bias if mask is None else torch.where(mask, bias, -torch.inf)

    if mask is None and not is_causal:
        if is_eager_on_cpu(query) and keys < _FEW_KEYS and not is_known_finite(query, key):
            mask = query.new_ones((1, 1, 1, keys), dtype=torch.bool)
        return _attend(query, key, value, mask, dropout, is_causal, scale)

    if isinstance(used, Tensor) and mask is not None and _always_equal(queries, 1):
        is_inference = not (dropout or needs_gradient(query, key, value, mask))
        if is_inference and mask.shape[1] in (1, key.shape[1]):
            return _decoding_step(query, key, value, mask, scale)

    options = mask, dropout, is_causal, scale
    if is_causal or dropout or needs_gradient(query, key, value, mask):
        if is_known_finite(query, key, value):
            return _attend(query, key, value, *options)
    elif is_eager_on_cpu(query) and is_known_finite(y := _attend(query, key, value, *options)):
        return y  # In decoding, checking the output reads far less than checking the cache.
    query, key, value, nan_rows = without_nonfinite(query, key, value, mask)
    y = _attend(query, key, value, *options)
    return y + torch.where(nan_rows, torch.nan, 0).to(y.dtype)


def _decoding_step(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None
) -> Tensor:
    """Attend from one query to a preallocated cache, without a cleaned copy of that cache."""
    batch, heads, _, head_dim = query.shape
    # The heads of a group go on the query axis, since some kernels would repeat the keys for them.
    query = query.reshape(batch, key.shape[1], heads // key.shape[1], head_dim)
    if torch.compiler.is_compiling():
        y = preallocated.attend_in_one_pass(query, key, value, mask, scale)
    else:
        preallocated.clear_hidden(key, value, mask)
        y = _attend(query, key, value, mask, 0.0, False, scale)
    return y.reshape(batch, heads, 1, value.shape[3])


def _always_equal(queries: Any, keys: Any) -> bool:
    """Compare two lengths without adding a guard to an exported graph."""
    if not is_exporting():
        return bool(queries == keys)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(queries == keys)


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: float,
    is_causal: bool,
    scale: float | None,
) -> Tensor:
    empty = None
    if mask is not None and (not query.is_cpu or is_exporting()):
        mask, empty = unmask_empty_rows(mask)  # on the CPU, torch zeroes those rows itself
    grouped = True if query.shape[1] != key.shape[1] else False  # noqa: SIM210 (not a SymBool)
    y = scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=grouped
    )
    return y if empty is None else y.masked_fill(empty, 0)


def _split_heads_shape(x: Any, heads: int) -> tuple[Any, ...]:
    return (x.shape[0], heads, x.shape[1], x.shape[2] // heads)


@operation(_split_heads_shape)
def split_heads(x: Tensor, heads: int) -> Tensor:
    """`(batch, seq, heads * head_dim)` gives `(batch, heads, seq, head_dim)`."""
    batch, length, features = x.shape
    if length == 1:  # a decoding step, where the overhead of each operation matters
        return x.reshape(batch, heads, 1, features // heads)
    return x.reshape(batch, length, heads, features // heads).transpose(1, 2)


def cached_length(cache: Sequence[Tensor] | None) -> Any:
    """Check `cache`, and return how many positions it holds: a size, or a tensor."""
    if cache is not None and (not isinstance(cache, (tuple, list)) or len(cache) not in (0, 2, 3)):
        raise TypeError(
            f"a cache is a pair (keys, values), each {format_shape(_CACHED)}, or () to start one, "
            "or if it is preallocated, (keys, values, length)"
        )
    if not cache:
        return 0
    require_axes("the cached keys", cache[0], _CACHED)
    if len(cache) == 2:
        return cache[0].shape[2]
    preallocated.check_count("a cache's length", cache[2])
    return cache[2]


def preallocated_length(cache: object) -> Any:
    """The `length` of a preallocated cache, and None for anything else."""
    is_triple = isinstance(cache, (tuple, list)) and len(cache) == 3
    return cache[2] if is_triple and getattr(cache[2], "ndim", None) == 0 else None  # type: ignore[index]


def _extend_cache_shape(cache: Sequence[Any], key: Any, value: Any) -> tuple[Any, ...]:
    length, extended = cached_length(cache), []
    size, axes = cache[0].shape[2], _CACHED if len(cache) == 2 else _SLOTS
    for what, old, new in (("keys", cache[0], key), ("values", cache[1], value)):
        batch, heads, added, head_dim = new.shape
        require_sizes(f"the cached {what}", old, axes, (batch, heads, size, head_dim))
        if len(cache) == 2:
            extended.append(Spec((batch, heads, size + added, head_dim), new.dtype))
    return tuple(extended) or (*cache[:2], length)


@operation(_extend_cache_shape)
def extend_cache(cache: Sequence[Tensor], key: Tensor, value: Tensor) -> Cache:
    """The cached keys and values followed by the new ones.

    A pair is copied, and takes the new ones' dtype. A preallocated cache is written in place.
    """
    if len(cache) == 3:
        return preallocated.write(cache, key, value)
    keys, values = cache
    if keys.dtype != key.dtype:  # under autocast, an empty cache has the weights' dtype
        keys, values = keys.to(key.dtype), values.to(value.dtype)
    if _always_equal(key.shape[2], 0):  # a context that is all cached already
        return keys, values
    return torch.cat([keys, key], 2), torch.cat([values, value], 2)
