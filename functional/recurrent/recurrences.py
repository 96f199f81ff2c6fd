"""Recurrences over whole sequences.

Each takes a first state, or None for zeros, and returns `(outputs, final state)`. A `(batch, seq)`
mask is True at the steps to keep. The others change no state and output zeros, wherever they are.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ...shapes.errors import ShapeError, format_shape
from ...shapes.requirements import at_least
from ...shapes.spec import Spec
from ..operation import operation
from ..options import Channels
from ..sequences import require_boolean, require_sequence, require_sizes
from .cells import (
    Nonlinearity,
    Pair,
    check_nonlinearity,
    conv_lstm_cell,
    conv_lstm_cell_shape,
    state_shape,
    zero_maps,
    zero_state,
)
from .scan import scan, step_through


def _recurrent_shape(gates: int) -> Any:
    def rule(x: Any, *args: Any, mask: Any = None, activation: str = "tanh", **kwargs: Any) -> Any:
        check_nonlinearity(activation)
        require_sequence(x)
        _check_steps(x, mask)
        final = state_shape(gates, x, *args, **kwargs)
        h = final[0] if gates == 4 else final
        return Spec((*x.shape[:2], h.shape[1]), x.dtype), final

    return rule


@operation(_recurrent_shape(1))
def rnn(
    x: Tensor,
    state: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    activation: Nonlinearity = "tanh",
) -> tuple[Tensor, Tensor]:
    """Run `rnn_cell`: `(batch, seq, features)` gives `(batch, seq, units)` and the final state.

    Examples:
        >>> one = torch.ones(1, 1)
        >>> F.rnn(torch.ones(1, 3, 1), None, one, one, activation="relu")[0].flatten()
        tensor([1., 2., 3.])
    """
    first = zero_state(x, weight_hh) if state is None else state
    y, (h,) = scan(f"rnn_{activation}", x, [first], (weight_ih, weight_hh, bias_ih, bias_hh), mask)
    return y, h


@operation(_recurrent_shape(3))
def gru(
    x: Tensor,
    state: Tensor | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Run `gru_cell`: `(batch, seq, features)` gives `(batch, seq, units)` and the final state.

    Examples:
        >>> y, h = F.gru(rv.Input("batch seq 2"), None, torch.ones(12, 2), torch.ones(12, 4))
        >>> y.shape, h.shape
        ((batch, seq, 4), (batch, 4))
    """
    first = zero_state(x, weight_hh) if state is None else state
    y, (h,) = scan("gru", x, [first], (weight_ih, weight_hh, bias_ih, bias_hh), mask)
    return y, h


@operation(_recurrent_shape(4))
def lstm(
    x: Tensor,
    state: Pair | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    mask: Tensor | None = None,
) -> tuple[Tensor, Pair]:
    """Run `lstm_cell`: `(batch, seq, features)` gives `(batch, seq, units)` and the final `(h, c)`.

    Examples:
        >>> y, (h, c) = F.lstm(rv.Input("batch seq 2"), None, torch.ones(16, 2), torch.ones(16, 4))
        >>> y.shape, c.shape
        ((batch, seq, 4), (batch, 4))
    """
    first = [zero_state(x, weight_hh)] * 2 if state is None else list(state)
    y, (h, c) = scan("lstm", x, first, (weight_ih, weight_hh, bias_ih, bias_hh), mask)
    return y, (h, c)


def conv_lstm_shape(x: Any, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
    h, c = conv_lstm_cell_shape(frame_of(x), *args, **kwargs)
    _check_steps(x, mask)
    return Spec((*x.shape[:2], *h.shape[1:]), x.dtype), (h, c)


@operation(conv_lstm_shape)
def conv_lstm(
    x: Tensor,
    state: Pair | None,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    channels: Channels = "first",
) -> tuple[Tensor, Pair]:
    """Run `conv_lstm_cell` over `(batch, seq, channels, *spatial)`. Also gives the final `(h, c)`.

    Examples:
        >>> weights = torch.ones(8, 1, 3), torch.ones(8, 2, 3)
        >>> F.conv_lstm(rv.Input("batch seq 1 w"), None, *weights)[0].shape
        (batch, seq, 2, w)
    """

    def step(frame: Tensor, state: Any) -> Pair:
        return conv_lstm_cell(
            frame, state, weight_ih, weight_hh, bias_ih, bias_hh, channels=channels
        )

    first = [zero_maps(x[:, 0], weight_hh, channels)] * 2 if state is None else list(state)
    y, (h, c) = step_through(step, x, first, mask)
    return y, (h, c)


def frame_of(x: Any) -> Spec:
    """One step of a sequence of feature maps."""
    if not 4 <= x.ndim <= 6:
        raise ShapeError(
            "expected (batch, seq, channels, *spatial) with 1 to 3 spatial axes, "
            f"got {format_shape(x.shape)}"
        )
    return Spec((x.shape[0], *x.shape[2:]), x.dtype)


def _check_steps(x: Any, mask: Any) -> None:
    if not at_least(x.shape[1], 1):
        raise ShapeError(f"expected at least one step, got {format_shape(x.shape)}", blame=[(x, 1)])
    if mask is not None:
        lengths = "lengths become a mask as torch.arange(seq) < lengths[:, None]"
        hint = lengths if mask.ndim == 1 else None
        require_sizes("the mask", mask, ("batch", "seq"), x.shape[:2], hint=hint)
        require_boolean(mask)
