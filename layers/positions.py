"""Positional encoding layers."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from .. import functional as F, initializers
from ..functional.options import positive
from ..functional.sequences import require_sequence
from ..functional.transformer.angles import Frequencies, check_frequencies
from ..graph import Layer, Weight
from ..initializers.lookup import InitializerLike

_SMALL_NORMAL = initializers.normal(0.02)


class SinusoidalPositions(Layer):
    """Adds fixed sines and cosines of each position to `(batch, seq, features)`.

    A call takes `positions`, `(batch, seq)` or `(seq,)`, or else counts from `start`.

    Args:
        base: Pair `i` has the frequency `base ** (-2 * i / features)`.
        interleaved: Alternates sines and cosines. Otherwise all the sines come first. The default
            is the original Transformer's layout, where `Rotary`'s is that of most checkpoints.

    Examples:
        >>> L.SinusoidalPositions()(rv.Input("batch seq 64")).shape
        (batch, seq, 64)
    """

    def __init__(
        self, *, base: float = 10_000.0, interleaved: bool = True, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        check_frequencies(base)
        self.base, self.interleaved = base, interleaved

    def forward(
        self, x: Tensor, positions: Tensor | None = None, *, start: int | Tensor = 0
    ) -> Tensor:
        return F.sinusoidal_positions(
            x, positions, start=start, base=self.base, interleaved=self.interleaved
        )


class LearnedPositions(Layer):
    """Adds a learned vector for each position to `(batch, seq, features)`.

    A call takes integer `positions`, `(batch, seq)` or `(seq,)`, or else counts from `start`. A
    model's input check refuses a sequence that would go past `max_length`.

    Examples:
        >>> L.LearnedPositions(512)(rv.Input("batch seq 64")).shape
        (batch, seq, 64)
    """

    def __init__(
        self,
        max_length: int,
        *,
        weight_init: InitializerLike = _SMALL_NORMAL,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.max_length = positive("max_length", max_length)
        self.weight_init = initializers.get(weight_init)

    def declare(self, x: Any, positions: Any = None, *, start: Any = 0) -> None:
        require_sequence(x)
        self.weight = Weight((self.max_length, x.shape[2]), self.weight_init)

    def forward(
        self, x: Tensor, positions: Tensor | None = None, *, start: int | Tensor = 0
    ) -> Tensor:
        return F.learned_positions(x, self.weight, positions, start=start)


class Rotary(Layer):
    """Rotates `(batch, heads, seq, head_dim)` by position. Pass it to `MultiHeadAttention`.

    Args:
        base: Pair `i` has the frequency `base ** (-2 * i / features)`. For a rescaled scheme, pass
            the list of frequencies instead.
        features: Rotates only the first `features` of each head.
        interleaved: Pairs neighbours, as GPT-J does. Otherwise the halves pair up, as in Llama
            and most checkpoints. That is why the default is not that of `SinusoidalPositions`.

    Examples:
        >>> attention = L.MultiHeadAttention(4, rotary=L.Rotary(features=8, interleaved=True))
        >>> attention(rv.Input("batch seq 64")).shape
        (batch, seq, 64)
    """

    def __init__(
        self,
        base: Frequencies = 10_000.0,
        *,
        features: int | None = None,
        interleaved: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        check_frequencies(base)
        self.base, self.interleaved = base, interleaved
        self.features = None if features is None else positive("features", features)

    def forward(
        self, x: Tensor, positions: Tensor | None = None, *, start: int | Tensor = 0
    ) -> Tensor:
        return F.rotary(
            x,
            positions,
            start=start,
            base=self.base,
            features=self.features,
            interleaved=self.interleaved,
        )
