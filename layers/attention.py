"""Multi-head attention."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, overload

import torch
from torch import Tensor

from .. import functional as F, initializers
from ..functional.options import positive, probability
from ..functional.sequences import require_sequence, require_sizes
from ..functional.transformer.attention import (
    Cache,
    cached_length,
    extend_cache,
    preallocated_length,
    split_heads,
)
from ..functional.transformer.masks import clear_padding
from ..functional.transformer.preallocated import read
from ..graph import Layer, Weight
from ..graph.layer import typed_as
from ..initializers.lookup import InitializerLike
from ..shapes import ShapeError, axis_index
from ..shapes.errors import unknown_name
from .linear import Dense
from .positions import Rotary

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "out_proj")


class MultiHeadAttention(Layer):
    """Attends from `(batch, seq, features)` to itself or to a context, and keeps that shape.

    It holds four `Dense` layers: `q_proj`, `k_proj`, `v_proj` and `out_proj`. A position that no
    query may see is padding: if it holds a NaN or an infinity, it is read as zeros.

    Args:
        kv_heads: Fewer heads for the keys and values, each shared by a group of query heads.
        head_dim: By default, `features // heads`.
        causal: Hides later keys. The last query is aligned to the last key.
        rotary: Rotates queries and keys by position: a base, True for 10,000, or a `Rotary`.
        q_norm: A layer applied to each head's queries before the rotation. `k_norm` is the keys'.
        scale: Multiplies the scores. By default it is `head_dim ** -0.5`.
        dropout: The share of the attention weights dropped in training.
        bias: Whether the projections have biases, or the names of those that do.

    Examples:
        >>> attention = L.MultiHeadAttention(8, kv_heads=2, causal=True, rotary=10_000)
        >>> cache = rv.Input("batch 2 past 8"), rv.Input("batch 2 past 8")
        >>> y, (keys, values) = attention(rv.Input("batch seq 64"), cache=cache)
        >>> y.shape, keys.shape
        ((batch, seq, 64), (batch, 2, past+seq, 8))
    """

    q_proj: Dense
    k_proj: Dense
    v_proj: Dense
    out_proj: Dense

    def __init__(
        self,
        heads: int,
        *,
        kv_heads: int | None = None,
        head_dim: int | None = None,
        causal: bool = False,
        rotary: float | Layer | None = None,
        q_norm: Layer | None = None,
        k_norm: Layer | None = None,
        scale: float | None = None,
        dropout: float = 0.0,
        bias: bool | Sequence[str] = True,
        weight_init: InitializerLike = "glorot_uniform",
        bias_init: InitializerLike = "zeros",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.heads = positive("heads", heads)
        self.kv_heads = self.heads if kv_heads is None else positive("kv_heads", kv_heads)
        if self.heads % self.kv_heads:
            raise ValueError(f"heads must be a multiple of kv_heads; got {heads} and {kv_heads}")
        self.head_dim = None if head_dim is None else positive("head_dim", head_dim)
        self.causal, self.scale, self.dropout = causal, scale, probability("dropout", dropout)
        self.rotary, self.q_norm, self.k_norm = _as_rotary(rotary), q_norm, k_norm
        self.biased = _biased(bias)
        self.weight_init = initializers.get(weight_init)
        self.bias_init = initializers.get(bias_init)

    def declare(self, x: Any, context: Any = None, **_: Any) -> None:
        require_sequence(x)
        features = fixed_features(x)
        if self.head_dim is None and features % self.heads:
            raise ShapeError(
                f"{features} features do not divide into {self.heads} heads",
                hint="choose a number of heads that divides them, or pass head_dim=",
                blame=[(x, -1)],
            )
        head_dim = self.head_dim or features // self.heads
        widths = self.heads * head_dim, self.kv_heads * head_dim, self.kv_heads * head_dim, features
        inits: Any = {"weight_init": self.weight_init, "bias_init": self.bias_init}
        for name, units in zip(_PROJECTIONS, widths, strict=True):
            self.add_module(name, Dense(units, bias=name in self.biased, **inits))

    def new_cache(self, batch: int, capacity: int, *, dtype: torch.dtype | None = None) -> Cache:
        """An empty preallocated cache, `(keys, values, length)`, on the device of the weights.

        Args:
            dtype: By default, that of the weights. Under autocast, pass autocast's.

        Examples:
            >>> attention = rv.build(L.MultiHeadAttention(2, causal=True), "batch seq 8")
            >>> cache = attention.new_cache(1, 16)
            >>> y, (keys, values, length) = attention(torch.ones(1, 3, 8), cache=cache)
            >>> keys.shape, length
            (torch.Size([1, 2, 16, 4]), tensor(3))
        """
        if not self._declared:
            raise ValueError("this layer has not seen an input yet; call rv.build first")
        weight = self.k_proj.weight
        batch, capacity = positive("batch", batch), positive("capacity", capacity)
        keys = weight.new_zeros(
            (batch, self.kv_heads, capacity, len(weight) // self.kv_heads), dtype=dtype
        )
        return keys, torch.zeros_like(keys), keys.new_zeros((), dtype=torch.int64)

    @overload
    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
        cache: None = None,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
        cache: Sequence[Tensor],
    ) -> tuple[Tensor, Cache]: ...

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
        cache: Sequence[Tensor] | None = None,
    ) -> Tensor | tuple[Tensor, Cache]:
        """Returns the output, or `(output, cache)` if given a cache.

        Args:
            context: `(batch, key, any)`, the source of the keys and values in place of `x`.
            mask: True where a key is kept: `(batch, key)`, `(batch, query, key)` or
                `(batch, heads, query, key)`. The key axis starts with what is cached. With a
                preallocated cache, it covers every slot.
            bias: Added to the scores, and broadcast to `(batch, heads, query, key)`.
            positions: `(batch, seq)` or `(seq,)`, for `rotary`. By default they follow the cache.
            cache: Earlier `(keys, values)`, each `(batch, kv_heads, past, head_dim)`, or `()`.
                Or a preallocated `(keys, values, length)`, as `new_cache` gives, which is written
                in place. Pass the returned cache to the next call, since it has the new length.
        """
        require_sequence(x)
        if context is not None:
            _check_context(context, x)
        source = x if context is None else context
        if mask is not None or bias is not None:
            source = clear_padding(source, mask, bias, preallocated_length(cache))
            x = source if context is None else x
        query = split_heads(self.q_proj(x), self.heads)
        key = split_heads(self.k_proj(source), self.kv_heads)
        value = split_heads(self.v_proj(source), self.kv_heads)
        query = query if self.q_norm is None else self.q_norm(query)
        key = key if self.k_norm is None else self.k_norm(key)

        past, rotary = read(cached_length(cache)), self.rotary
        if rotary is not None:
            start = past if context is None else past + source.shape[1] - x.shape[1]
            query = rotary(query, positions, start=start)
            key = rotary(key, positions, start=past)
        elif positions is not None:
            raise ValueError("positions have no effect without rotary=; see L.LearnedPositions")
        extended = extend_cache(cache, key, value) if cache else (key, value)
        in_use = {"length": extended[2]} if len(extended) == 3 else {}

        y = F.attention(
            query,
            extended[0],
            extended[1],
            mask=mask,
            bias=bias,
            causal=self.causal,
            scale=self.scale,
            dropout=self.dropout if self.training else 0.0,
            **in_use,
        )
        y = self.out_proj(y.transpose(1, 2).flatten(2))
        return y if cache is None else (y, extended)

    if TYPE_CHECKING:

        @typed_as(forward)
        def __call__(self) -> None: ...


def fixed_features(x: Any) -> int:
    """The size of the last axis, which must be known to size a sublayer's weights."""
    return Weight([x.shape[axis_index(-1, x.shape)]]).shape[0]


def _check_context(context: Any, x: Any) -> None:
    if context.dtype == torch.bool:
        raise ShapeError("the second argument is the context; pass a mask as mask=")
    require_sequence(context, "the context")
    axes, sizes = ("batch", "key", "features"), (x.shape[0], *context.shape[1:])
    require_sizes("the context", context, axes, sizes, hint="the batch axis comes first")


def _as_rotary(rotary: float | Layer | None) -> Layer | None:
    if rotary is None or isinstance(rotary, bool):
        return Rotary() if rotary else None
    return rotary if isinstance(rotary, Layer) else Rotary(rotary)


def _biased(bias: bool | Sequence[str]) -> tuple[str, ...]:
    if isinstance(bias, bool):
        return _PROJECTIONS if bias else ()
    names = (bias,) if isinstance(bias, str) else tuple(bias)
    for name in names:
        if name not in _PROJECTIONS:
            raise unknown_name("projection", name, _PROJECTIONS)
    return names
