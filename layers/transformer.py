"""The transformer block, and its feed-forward half."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

from torch import Tensor

from .. import functional as F, initializers
from ..functional.activations import ActivationLike, resolve
from ..functional.options import positive, probability
from ..functional.sequences import require_sequence
from ..functional.transformer.attention import Cache, cached_length, preallocated_length
from ..functional.transformer.masks import clear_padding
from ..graph import Layer
from ..graph.layer import typed_as
from ..initializers.lookup import InitializerLike
from ..shapes.errors import ShapeError, unknown_name
from ..shapes.requirements import at_least
from .attention import MultiHeadAttention, fixed_features
from .linear import Dense
from .normalization import LayerNorm, RMSNorm

_NORMS = {"layer": LayerNorm, "rms": RMSNorm}


class FeedForward(Layer):
    """Widens the last axis to `hidden` and narrows it again: `down_proj(activation(up_proj(x)))`.

    Args:
        gated: Computes `down_proj(activation(gate_proj(x)) * up_proj(x))` instead. That is SwiGLU
            with `"silu"`, and GEGLU with `"gelu"`.
        dropout: The share of the hidden units dropped in training.

    Examples:
        >>> L.FeedForward(256, activation="silu", gated=True)(rv.Input("batch seq 64")).shape
        (batch, seq, 64)
    """

    def __init__(
        self,
        hidden: int,
        *,
        activation: ActivationLike = "gelu",
        gated: bool = False,
        dropout: float = 0.0,
        bias: bool = True,
        weight_init: InitializerLike = "glorot_uniform",
        bias_init: InitializerLike = "zeros",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.hidden, self.activation = positive("hidden", hidden), resolve(activation)
        self.gated, self.dropout, self.bias = gated, probability("dropout", dropout), bias
        self.weight_init = initializers.get(weight_init)
        self.bias_init = initializers.get(bias_init)

    def declare(self, x: Any) -> None:
        def dense(units: int) -> Dense:
            return Dense(
                units, bias=self.bias, weight_init=self.weight_init, bias_init=self.bias_init
            )

        if self.gated:
            self.gate_proj = dense(self.hidden)
        self.up_proj, self.down_proj = dense(self.hidden), dense(fixed_features(x))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.gate_proj(x) if self.gated else self.up_proj(x)
        if self.activation is not None:
            hidden = self.activation(hidden)
        if self.gated:
            hidden = hidden * self.up_proj(x)
        if self.dropout:
            hidden = F.dropout(hidden, self.dropout, training=self.training)
        y: Tensor = self.down_proj(hidden)
        return y


# This tells a type checker whether a block's call may have further options, for its attention.
if TYPE_CHECKING:
    import typing_extensions

    Attention = typing_extensions.TypeVar("Attention", MultiHeadAttention, Layer, default=Any)  # type: ignore[misc]
else:
    Attention = TypeVar("Attention")  # `default=` needs Python 3.13


class TransformerBlock(Layer, Generic[Attention]):
    """Attention, any cross-attention, then a feed-forward, each with a residual and a norm.

    The norms are `attention_norm`, `cross_attention_norm` and `feed_forward_norm`.

    Args:
        attention: A `MultiHeadAttention`, or a layer that is called in the same way.
        feed_forward: A `FeedForward`, or any layer that keeps the shape.
        cross_attention: Makes it a decoder block, which is called with a context.
        norm: `"layer"` or `"rms"`.
        norm_first: Normalizes each branch's input, as GPT-2 and Llama do. Otherwise each sum is
            normalized, as in BERT. Unlike torch's, it is True by default.
        dropout: The share of each branch's output dropped in training.

    Examples:
        >>> block = L.TransformerBlock(L.MultiHeadAttention(4, causal=True), L.FeedForward(256))
        >>> block(rv.Input("batch seq 64")).shape
        (batch, seq, 64)
    """

    def __init__(
        self,
        attention: Attention,
        feed_forward: Layer,
        *,
        cross_attention: Layer | None = None,
        norm: Literal["layer", "rms"] = "layer",
        norm_first: bool = True,
        eps: float = 1e-5,
        dropout: float = 0.0,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not isinstance(attention, Layer) or not isinstance(feed_forward, Layer):
            raise TypeError(
                "a block is made of layers, as in "
                "TransformerBlock(L.MultiHeadAttention(8), L.FeedForward(2048))"
            )
        if norm not in _NORMS:
            raise unknown_name("norm", norm, _NORMS)
        self.norm_first, self.dropout = norm_first, probability("dropout", dropout)
        self.attention_norm = _NORMS[norm](eps=eps)
        self.attention: Layer = attention
        self.cross_attention_norm = None if cross_attention is None else _NORMS[norm](eps=eps)
        self.cross_attention = cross_attention
        self.feed_forward_norm, self.feed_forward = _NORMS[norm](eps=eps), feed_forward

    @overload
    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
        cache: None = None,
        context_cache: None = None,
    ) -> Tensor: ...

    @overload
    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
        cache: Sequence[Tensor],
        context_cache: None = None,
    ) -> tuple[Tensor, Cache]: ...

    @overload
    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
        cache: None = None,
        context_cache: Sequence[Tensor],
    ) -> tuple[Tensor, Cache]: ...

    @overload
    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
        cache: Sequence[Tensor],
        context_cache: Sequence[Tensor],
    ) -> tuple[Tensor, Cache, Cache]: ...

    @overload
    def forward(
        self: TransformerBlock[Layer], x: Tensor, context: Tensor | None = None, **options: Any
    ) -> Any: ...

    def forward(
        self,
        x: Tensor,
        context: Tensor | None = None,
        *,
        mask: Tensor | None = None,
        context_mask: Tensor | None = None,
        bias: Tensor | None = None,
        positions: Tensor | None = None,
        cache: Sequence[Tensor] | None = None,
        context_cache: Sequence[Tensor] | None = None,
        **options: Any,
    ) -> Tensor | tuple[Tensor, Cache] | tuple[Tensor, Cache, Cache]:
        """Returns the output, followed by each cache that is given: `cache`, then `context_cache`.

        Args:
            mask: Passed to the self-attention, as are `bias`, `positions`, `cache` and any
                `options` that an attention layer of your own takes.
            context_mask: The cross-attention's mask.
            context_cache: The `(keys, values)` of the context, or `()` at first. Pass the same
                context to every call: the positions that the cache holds are not projected again.
        """
        cross_attention = self.cross_attention
        if cross_attention is None and (context is not None or context_mask is not None):
            raise TypeError("this block has no cross_attention for a context; a mask goes in mask=")
        if cross_attention is None and context_cache is not None:
            raise TypeError("this block has no cross_attention for a context_cache; see cache=")
        if cross_attention is not None and context is None:
            raise TypeError("this block has cross_attention, so call it with a context")

        if (mask is not None or bias is not None) and x.ndim == 3:
            # Attention does this too, but the norms and the feed-forward also need it.
            x = clear_padding(x, mask, bias, preallocated_length(cache))

        norm: Any = self.attention_norm
        given = {"mask": mask, "bias": bias, "positions": positions, "cache": cache}
        options.update({key: value for key, value in given.items() if value is not None})
        try:
            y = self.attention(self._pre_norm(x, norm), **options)
        except ShapeError as error:
            if _masks_the_context(mask, x, context):
                error.hint = "mask= is the self-attention's; pass the context's as context_mask="
            raise
        caches: list[Any] = []
        if cache is not None:
            y, extended = y
            caches.append(extended)
        x = self._add_branch(x, y, norm)
        del y
        if cross_attention is not None:
            norm = self.cross_attention_norm
            if context_cache is None:
                y = cross_attention(self._pre_norm(x, norm), context, mask=context_mask)
            else:
                new = _not_cached(context, context_cache)
                y, extended = cross_attention(
                    self._pre_norm(x, norm), new, mask=context_mask, cache=context_cache
                )
                caches.append(extended)
            x = self._add_branch(x, y, norm)
            del y
        norm = self.feed_forward_norm
        x = self._add_branch(x, self.feed_forward(self._pre_norm(x, norm)), norm)
        return (x, *caches) if caches else x

    if TYPE_CHECKING:

        @typed_as(forward)
        def __call__(self) -> None: ...

    def _pre_norm(self, x: Tensor, norm: Layer) -> Any:
        return norm(x) if self.norm_first else x

    def _add_branch(self, x: Tensor, branch: Tensor, norm: Layer) -> Any:
        if self.dropout:
            branch = F.dropout(branch, self.dropout, training=self.training)
        return x + branch if self.norm_first else norm(x + branch)


def _not_cached(context: Any, cache: Sequence[Tensor]) -> Any:
    """The positions of the context that come after those in the cache."""
    if preallocated_length(cache) is not None:
        raise TypeError("a context_cache has a fixed size already: pass (keys, values), or ()")
    require_sequence(context, "the context")
    held = cached_length(cache)
    if not at_least(context.shape[1], held):
        raise ShapeError(
            f"the context has {context.shape[1]} positions, but its cache holds {held}",
            hint="pass the whole context to every call, and start another with context_cache=()",
        )
    return context.narrow(1, held, context.shape[1] - held)


def _masks_the_context(mask: Any, x: Any, context: Any) -> bool:
    if mask is None or context is None or not mask.ndim or (x.ndim, context.ndim) != (3, 3):
        return False
    return bool(mask.shape[-1] == context.shape[1] != x.shape[1])
