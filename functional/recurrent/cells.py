"""One step of each recurrence. Weights have torch.nn's layouts and gate order."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from ...shapes.errors import ShapeError, format_shape, unknown_name
from ...shapes.spec import Spec
from ..convolution import conv, conv_shape
from ..linear import dense_shape
from ..operation import operation
from ..options import Channels, channel_axis, require_floating, require_shape
from ..sequences import require_axes, require_sizes
from ..windows import map_shape

Pair: TypeAlias = tuple[Tensor, Tensor]
Nonlinearity: TypeAlias = Literal["tanh", "relu"]


def state_shape(
    gates: int,
    x: Any,
    state: Any,
    weight_ih: Any,
    weight_hh: Any,
    bias_ih: Any = None,
    bias_hh: Any = None,
) -> Any:
    """Check a state and weights against `(batch, ..., features)`, and describe the next state."""
    if weight_hh.ndim != 2 or weight_hh.shape[0] != gates * weight_hh.shape[1]:
        raise ShapeError(
            f"weight_hh must be ({gates} * units, units), got {format_shape(weight_hh.shape)}"
        )
    require_shape("weight_ih", weight_ih, (weight_hh.shape[0], weight_ih.shape[-1]))
    dense_shape(x, weight_ih)
    _check_biases(bias_ih, bias_hh, weight_hh)
    spec = Spec((x.shape[0], weight_hh.shape[1]), x.dtype)
    return _check_state(state, spec, ("batch", "units"), is_pair=gates == 4)


def _cell_shape(gates: int) -> Any:
    def rule(x: Any, *args: Any, activation: str = "tanh", **kwargs: Any) -> Any:
        check_nonlinearity(activation)
        require_step(x)
        return state_shape(gates, x, *args, **kwargs)

    return rule


@operation(_cell_shape(1))
def rnn_cell(
    x: Tensor,
    state: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    activation: Nonlinearity = "tanh",
) -> Tensor:
    """An Elman step: `(batch, features)` and `(batch, units)`, or None for zeros, give the next.

    Examples:
        >>> weights = torch.ones(1, 2), torch.ones(1, 1)
        >>> F.rnn_cell(torch.ones(1, 2), None, *weights, activation="relu")
        tensor([[2.]])
    """
    kernel = torch.rnn_tanh_cell if activation == "tanh" else torch.rnn_relu_cell
    state = zero_state(x, weight_hh) if state is None else state
    return kernel(x, state, weight_ih, weight_hh, bias_ih, bias_hh)


@operation(_cell_shape(3))
def gru_cell(
    x: Tensor,
    state: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Tensor:
    """A GRU step: `(batch, features)` and `(batch, units)`, or None for zeros, give the next.

    Examples:
        >>> F.gru_cell(torch.ones(1, 2), torch.ones(1, 1), torch.zeros(3, 2), torch.zeros(3, 1))
        tensor([[0.5000]])
    """
    state = zero_state(x, weight_hh) if state is None else state
    return torch.gru_cell(x, state, weight_ih, weight_hh, bias_ih, bias_hh)


@operation(_cell_shape(4))
def lstm_cell(
    x: Tensor,
    state: Pair | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Pair:
    """An LSTM step: `(batch, features)` and `(h, c)`, or None for zeros, give the next `(h, c)`.

    Examples:
        >>> F.lstm_cell(torch.ones(1, 2), None, torch.zeros(4, 2), torch.zeros(4, 1))
        (tensor([[0.]]), tensor([[0.]]))
    """
    h, c = (zero_state(x, weight_hh),) * 2 if state is None else state
    h, c = torch.lstm_cell(x, (h, c), weight_ih, weight_hh, bias_ih, bias_hh)
    return h, c


def conv_lstm_cell_shape(
    x: Any,
    state: Any,
    weight_ih: Any,
    weight_hh: Any,
    bias_ih: Any = None,
    bias_hh: Any = None,
    *,
    channels: Channels = "first",
) -> Any:
    gates = conv_shape(x, weight_ih, padding="same", channels=channels)
    filters = weight_ih.shape[0] // 4
    if weight_ih.shape[0] % 4 or weight_hh.shape != (4 * filters, filters, *weight_ih.shape[2:]):
        raise ShapeError(
            "the weights must be (4 * filters, channels, *kernel) and (4 * filters, filters, "
            f"*kernel), got {format_shape(weight_ih.shape)} and {format_shape(weight_hh.shape)}"
        )
    _check_biases(bias_ih, bias_hh, weight_hh)
    spatial = gates[2:] if channels == "first" else gates[1:-1]
    spec = Spec(map_shape(gates[0], filters, spatial, channels), x.dtype)
    axes = map_shape("batch", "filters", ["_"] * len(spatial), channels)
    return _check_state(state, spec, axes, is_pair=True)


@operation(conv_lstm_cell_shape)
def conv_lstm_cell(
    x: Tensor,
    state: Pair | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    channels: Channels = "first",
) -> Pair:
    """An LSTM step on `(batch, channels, *spatial)`, with "same" convolutions as its linear maps.

    Examples:
        >>> weights = torch.ones(8, 1, 3), torch.ones(8, 2, 3)
        >>> F.conv_lstm_cell(torch.ones(1, 1, 5), None, *weights)[0].shape
        torch.Size([1, 2, 5])
    """
    axis = channel_axis(channels)
    h, c = (zero_maps(x, weight_hh, channels),) * 2 if state is None else state
    weight = torch.cat([weight_ih, weight_hh], 1)
    bias = None if bias_ih is None or bias_hh is None else bias_ih + bias_hh
    gates = conv(torch.cat([x, h], axis), weight, bias, padding="same", channels=channels)
    return apply_gates(gates, c, axis)


def apply_gates(gates: Tensor, c: Tensor, axis: int) -> Pair:
    """An LSTM's next `(h, c)`, from the inputs of its four gates, which lie along `axis`."""
    input_gate, forget_gate, candidate, output_gate = gates.chunk(4, axis)
    c = torch.addcmul(forget_gate.sigmoid() * c, input_gate.sigmoid(), candidate.tanh())
    return output_gate.sigmoid() * c.tanh(), c


def zero_state(x: Tensor, weight_hh: Tensor) -> Tensor:
    return x.new_zeros((x.shape[0], weight_hh.shape[1]))


def zero_maps(x: Tensor, weight_hh: Tensor, channels: Channels) -> Tensor:
    shape = list(x.shape)
    shape[channel_axis(channels)] = weight_hh.shape[1]
    return x.new_zeros(shape)


def require_step(x: Any) -> None:
    if x.ndim == 3:
        raise ShapeError(
            f"a cell takes one step, (batch, features); got {format_shape(x.shape)}",
            hint="L.RNN, L.GRU and L.LSTM take a whole sequence",
        )
    require_axes("the input", x, ("batch", "features"))


def check_nonlinearity(activation: str) -> None:
    if activation not in ("tanh", "relu"):
        raise unknown_name("activation", activation, ["tanh", "relu"])


def _check_biases(bias_ih: Any, bias_hh: Any, weight_hh: Any) -> None:
    if (bias_ih is None) != (bias_hh is None):
        raise ValueError("pass both bias_ih and bias_hh, or neither")
    require_shape("bias_ih", bias_ih, (weight_hh.shape[0],))
    require_shape("bias_hh", bias_hh, (weight_hh.shape[0],))


def _check_state(state: Any, spec: Spec, axes: Sequence[str], *, is_pair: bool) -> Any:
    if state is not None:
        parts = list(state) if isinstance(state, (tuple, list)) else [state]
        is_mask = len(parts) == 1 and getattr(parts[0], "dtype", None) == torch.bool
        if is_mask or (len(parts) != 2 if is_pair else parts[0] is not state):
            expected = "a pair (h, c), each" if is_pair else "one tensor,"
            raise ShapeError(
                f"expected the state to be {expected} {format_shape(spec.shape)}",
                hint="the second argument is the state; pass a mask as mask=" if is_mask else None,
            )
        for part in parts:
            if part is None:
                raise ValueError("give both h and c, or neither; an optional input takes default=0")
            layered = part.ndim == spec.ndim + 1
            hint = "unlike torch's, a state has no axis for layers; take state[0]"
            require_sizes("the state", part, axes, spec.shape, hint=hint if layered else None)
            require_floating(part)
    return (spec, spec) if is_pair else spec
