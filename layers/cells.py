"""Recurrent cells, which take one step, and the base class of all recurrent layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor

from .. import functional as F, initializers
from ..functional.options import Channels, positive
from ..functional.recurrent.cells import Nonlinearity, Pair, check_nonlinearity, require_step
from ..functional.windows import PerAxis, check_options, filter_shape
from ..graph import Layer, Weight
from ..initializers.lookup import InitializerLike

_WEIGHTS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Gated(Layer):
    """The options and the four weights of any recurrence. Each weight stacks all the gates."""

    gates: ClassVar[int]

    def __init__(
        self,
        units: int,
        *,
        bias: bool = True,
        weight_init: InitializerLike = "glorot_uniform",
        recurrent_init: InitializerLike = "orthogonal",
        bias_init: InitializerLike = "zeros",
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.units = positive("units", units)
        self.weight_init = initializers.get(weight_init)
        self.recurrent_init = initializers.get(recurrent_init)
        self.bias_init = initializers.get(bias_init) if bias else None

    def declare(self, x: Any, state: Any = None) -> None:
        require_step(x)
        self._declare_in(self, "", x.shape[1])

    def _declare_in(self, owner: Layer, suffix: str, features: Any, *kernel: int) -> None:
        rows, area = self.gates * self.units, math.prod(kernel)
        each_gate = partial(_for_each_gate, self.recurrent_init, self.gates)
        weight_ih = Weight((rows, features, *kernel), self.weight_init)
        weight_hh = Weight((rows, self.units, *kernel), each_gate)
        fans = features * area, rows * area
        bias = self.bias_init and Weight([rows], self.bias_init, fans=fans)
        for name, weight in zip(_WEIGHTS, (weight_ih, weight_hh, bias, bias), strict=True):
            setattr(owner, name + suffix, weight)


def _for_each_gate(
    init: Any, gates: int, shape: Sequence[int], *, dtype: Any, device: Any, generator: Any
) -> Tensor:
    """Each gate's square matrix is drawn alone, so that it can be orthogonal or the identity."""
    one = shape[0] // gates, *shape[1:]
    return torch.cat(
        [init(one, dtype=dtype, device=device, generator=generator) for _ in range(gates)]
    )


def weights_of(layer: Layer, suffix: str = "") -> list[Any]:
    return [getattr(layer, name + suffix) for name in _WEIGHTS]


class RNNCell(Gated):
    """One step of `RNN`: `(batch, features)` and a `(batch, units)` state give the next state.

    Examples:
        >>> L.RNNCell(8)(rv.Input("batch 4")).shape
        (batch, 8)
    """

    gates = 1

    def __init__(
        self,
        units: int,
        *,
        activation: Nonlinearity = "tanh",
        bias: bool = True,
        weight_init: InitializerLike = "glorot_uniform",
        recurrent_init: InitializerLike = "orthogonal",
        bias_init: InitializerLike = "zeros",
        name: str | None = None,
    ) -> None:
        super().__init__(
            units,
            bias=bias,
            weight_init=weight_init,
            recurrent_init=recurrent_init,
            bias_init=bias_init,
            name=name,
        )
        check_nonlinearity(activation)
        self.activation = activation

    def forward(self, x: Tensor, state: Tensor | None = None) -> Tensor:
        return F.rnn_cell(x, state, *weights_of(self), activation=self.activation)


class GRUCell(Gated):
    """One step of `GRU`: `(batch, features)` and a `(batch, units)` state give the next state.

    Examples:
        >>> L.GRUCell(8)(rv.Input("batch 4"), rv.Input("batch 8")).shape
        (batch, 8)
    """

    gates = 3

    def forward(self, x: Tensor, state: Tensor | None = None) -> Tensor:
        return F.gru_cell(x, state, *weights_of(self))


class LSTMCell(Gated):
    """One step of `LSTM`: `(batch, features)` and `(h, c)` give the next `(h, c)`.

    Examples:
        >>> h, c = L.LSTMCell(8)(rv.Input("batch 4"))
        >>> h.shape
        (batch, 8)
    """

    gates = 4

    def forward(self, x: Tensor, state: Pair | None = None) -> Pair:
        return F.lstm_cell(x, state, *weights_of(self))


class ConvLSTMCell(Gated):
    """One step of `ConvLSTM`: `(batch, channels, *spatial)` and `(h, c)` give the next `(h, c)`.

    Examples:
        >>> h, c = L.ConvLSTMCell(8, 3)(rv.Input("batch 1 h w"))
        >>> h.shape
        (batch, 8, h, w)
    """

    gates = 4

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        *,
        bias: bool = True,
        weight_init: InitializerLike = "glorot_uniform",
        recurrent_init: InitializerLike = "orthogonal",
        bias_init: InitializerLike = "zeros",
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(
            positive("filters", filters),
            bias=bias,
            weight_init=weight_init,
            recurrent_init=recurrent_init,
            bias_init=bias_init,
            name=name,
        )
        check_options(kernel_size, 1, "same", 1)
        self.kernel_size, self.channels = kernel_size, channels

    def declare(self, x: Any, state: Any = None) -> None:
        self._declare_in(self, "", *filter_shape(x, self.kernel_size, self.channels))

    def forward(self, x: Tensor, state: Pair | None = None) -> Pair:
        return F.conv_lstm_cell(x, state, *weights_of(self), channels=self.channels)
