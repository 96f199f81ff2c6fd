"""Recurrent layers. Their parameters have the names, layouts and gate order of torch.nn's."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar, overload

import torch
from torch import Tensor

from .. import functional as F
from ..functional.options import Channels, positive
from ..functional.recurrent.cells import Nonlinearity, Pair, check_nonlinearity
from ..functional.recurrent.recurrences import frame_of
from ..functional.sequences import require_sequence
from ..functional.windows import PerAxis, check_options, filter_shape
from ..graph import Layer
from ..initializers.lookup import InitializerLike
from ..shapes import ShapeError
from .cells import Gated, weights_of

# These tell a type checker what a call returns.
State = TypeVar("State")
if TYPE_CHECKING:
    import typing_extensions

    WithState = typing_extensions.TypeVar(
        "WithState", Literal[False], Literal[True], bool, default=Literal[False]
    )
else:
    WithState = TypeVar("WithState")  # `default=` needs Python 3.13


class _Recurrent(Gated, Generic[State, WithState]):
    _recur: Callable[..., Any]  # the layer's function in `functional`

    def __init__(
        self,
        units: int,
        *,
        return_state: WithState = False,  # type: ignore[assignment]
        return_sequences: bool = True,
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
        self.return_state: bool = return_state
        self.return_sequences = return_sequences

    def declare(self, x: Any, state: Any = None, mask: Any = None) -> None:
        self._declare_in(self, "_l0", *self._features(x))

    @overload
    def forward(
        self: _Recurrent[State, Literal[False]],
        x: Tensor,
        state: Any = None,
        mask: Tensor | None = None,
    ) -> Tensor: ...

    @overload
    def forward(
        self: _Recurrent[State, Literal[True]],
        x: Tensor,
        state: Any = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, State]: ...

    @overload
    def forward(self, x: Tensor, state: Any = None, mask: Tensor | None = None) -> Any: ...

    def forward(self, x: Tensor, state: Any = None, mask: Tensor | None = None) -> Any:
        """Returns the output, or `(output, final state)` with `return_state`.

        Args:
            state: The initial state, batch-first. By default it is zero.
            mask: `(batch, seq)`, True at the steps to keep. The others change no state and output
                zeros, wherever they are.
        """
        y, state = self._run(x, state, weights_of(self, "_l0"), mask)
        return (y, state) if self.return_state else y

    def _run(self, x: Tensor, state: Any, weights: list[Any], mask: Tensor | None) -> Any:
        y, state = self._recur(x, state, *weights, mask=mask)
        if not self.return_sequences:
            y = state[0] if isinstance(state, tuple) else state
        return y, state

    def _features(self, x: Any) -> tuple[Any, ...]:
        require_sequence(x)
        return (x.shape[2],)

    def _feature_axis(self) -> int:
        return -1


class RNN(_Recurrent[Tensor, WithState]):
    """An Elman network: `(batch, seq, features)` gives `(batch, seq, units)`.

    It is called as `LSTM` is, and its state is one `(batch, units)` tensor.

    Examples:
        >>> L.RNN(8, activation="relu")(rv.Input("batch seq 4")).shape
        (batch, seq, 8)
    """

    gates = 1

    def __init__(
        self,
        units: int,
        *,
        activation: Nonlinearity = "tanh",
        return_state: WithState = False,  # type: ignore[assignment]
        return_sequences: bool = True,
        bias: bool = True,
        weight_init: InitializerLike = "glorot_uniform",
        recurrent_init: InitializerLike = "orthogonal",
        bias_init: InitializerLike = "zeros",
        name: str | None = None,
    ) -> None:
        super().__init__(
            units,
            return_state=return_state,  # type: ignore[arg-type]
            return_sequences=return_sequences,
            bias=bias,
            weight_init=weight_init,
            recurrent_init=recurrent_init,
            bias_init=bias_init,
            name=name,
        )
        check_nonlinearity(activation)
        self.activation = activation

    def _recur(self, *args: Any, **kwargs: Any) -> Any:
        return F.rnn(*args, **kwargs, activation=self.activation)


class GRU(_Recurrent[Tensor, WithState]):
    """A gated recurrent unit: `(batch, seq, features)` gives `(batch, seq, units)`.

    It is called as `LSTM` is, and its state is one `(batch, units)` tensor.

    Examples:
        >>> L.GRU(8, return_sequences=False)(rv.Input("batch seq 4")).shape
        (batch, 8)
    """

    gates = 3
    _recur = staticmethod(F.gru)


class LSTM(_Recurrent[Pair, WithState]):
    """A long short-term memory: `(batch, seq, features)` gives `(batch, seq, units)`.

    Its state is `(h, c)`, each `(batch, units)`: unlike torch's, with no axis for layers.

    Args:
        return_state: Returns `(output, final state)`.
        return_sequences: If False, the output is that of each sample's last kept step.
        recurrent_init: For `weight_hh_l0`, as `weight_init` is for `weight_ih_l0`.

    Examples:
        >>> y, (h, c) = L.LSTM(8, return_state=True)(rv.Input("batch seq 4"))
        >>> y.shape, h.shape
        ((batch, seq, 8), (batch, 8))
    """

    gates = 4
    _recur = staticmethod(F.lstm)


class ConvLSTM(_Recurrent[Pair, WithState]):
    """An `LSTM` over feature maps, with "same" convolutions in place of its matrix products.

    `(batch, seq, channels, *spatial)` gives `(batch, seq, filters, *spatial)`.

    Examples:
        >>> L.ConvLSTM(8, 3)(rv.Input("batch seq 1 h w")).shape
        (batch, seq, 8, h, w)
    """

    gates = 4

    def __init__(
        self,
        filters: int,
        kernel_size: PerAxis,
        *,
        return_state: WithState = False,  # type: ignore[assignment]
        return_sequences: bool = True,
        bias: bool = True,
        weight_init: InitializerLike = "glorot_uniform",
        recurrent_init: InitializerLike = "orthogonal",
        bias_init: InitializerLike = "zeros",
        channels: Channels = "first",
        name: str | None = None,
    ) -> None:
        super().__init__(
            positive("filters", filters),
            return_state=return_state,  # type: ignore[arg-type]
            return_sequences=return_sequences,
            bias=bias,
            weight_init=weight_init,
            recurrent_init=recurrent_init,
            bias_init=bias_init,
            name=name,
        )
        check_options(kernel_size, 1, "same", 1)
        self.kernel_size, self.channels = kernel_size, channels

    def _recur(self, *args: Any, **kwargs: Any) -> Any:
        return F.conv_lstm(*args, **kwargs, channels=self.channels)

    def _features(self, x: Any) -> tuple[Any, ...]:
        return filter_shape(frame_of(x), self.kernel_size, self.channels)

    def _feature_axis(self) -> int:
        if self.channels == "last":
            return -1
        return 2 if self.return_sequences else 1


class Bidirectional(Layer, Generic[State, WithState]):
    """Runs a recurrence both ways, with separate weights, and joins the outputs' features.

    Its state is `(forward state, backward state)`. With `return_sequences=False` it joins each
    direction's final output, so both halves have seen the whole sequence.

    Args:
        layer: A new `RNN`, `GRU`, `LSTM` or `ConvLSTM`, which gives the options. The weights are
            this layer's own, with torch's names: `weight_ih_l0`, `weight_ih_l0_reverse` and so on.

    Examples:
        >>> L.Bidirectional(L.LSTM(8))(rv.Input("batch seq 4")).shape
        (batch, seq, 16)
    """

    layer: _Recurrent[State, WithState]

    def __init__(self, layer: _Recurrent[State, WithState], *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not isinstance(layer, _Recurrent):
            got = type(layer)
            raise TypeError(
                "Bidirectional takes an L.RNN, L.GRU, L.LSTM or L.ConvLSTM, "
                f"not {got.__module__}.{got.__name__}"
            )
        if layer._declared:
            raise ValueError(
                "Bidirectional makes its own weights and would ignore this layer's; pass a new one"
            )
        vars(self)["layer"] = layer  # not a submodule: it never has weights

    def declare(self, x: Any, state: Any = None, mask: Any = None) -> None:
        for suffix in ("_l0", "_l0_reverse"):
            self.layer._declare_in(self, suffix, *self.layer._features(x))

    @overload
    def forward(
        self: Bidirectional[State, Literal[False]],
        x: Tensor,
        state: Any = None,
        mask: Tensor | None = None,
    ) -> Tensor: ...

    @overload
    def forward(
        self: Bidirectional[State, Literal[True]],
        x: Tensor,
        state: Any = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, tuple[State, State]]: ...

    @overload
    def forward(self, x: Tensor, state: Any = None, mask: Tensor | None = None) -> Any: ...

    def forward(self, x: Tensor, state: Any = None, mask: Tensor | None = None) -> Any:
        if state is not None and not (isinstance(state, (tuple, list)) and len(state) == 2):
            raise ShapeError(
                "expected the state to be a pair (forward state, backward state)",
                hint="the second argument is the state; pass a mask as mask=",
            )
        layer = self.layer
        ahead, back = (None, None) if state is None else state
        y, ahead = layer._run(x, ahead, weights_of(self, "_l0"), mask)
        mask = None if mask is None else mask.flip(1)
        reverse, back = layer._run(x.flip(1), back, weights_of(self, "_l0_reverse"), mask)
        reverse = reverse.flip(1) if layer.return_sequences else reverse
        y = torch.cat([y, reverse], layer._feature_axis())
        return (y, (ahead, back)) if layer.return_state else y
