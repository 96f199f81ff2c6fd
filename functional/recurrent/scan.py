"""Runs a recurrent cell along a sequence: with torch's RNN kernels, or a step at a time."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ...shapes.compiler import is_exporting
from ...shapes.torch_internals import are_transforms_active
from .cells import apply_gates
from .torch_kernels import Scanned as Scanned, run_kernel

# Added to each gate at padded steps, to freeze an LSTM's cell state and to stop a ReLU RNN from
# growing without bound. The other kinds are bounded, and their outputs are their whole state.
_GATES_ON_PADDING = {"lstm": (-1e4, 1e4, 0.0, 0.0), "rnn_relu": (-1e4,)}


def scan(
    kind: str, x: Tensor, state: list[Tensor], weights: Sequence[Tensor | None], mask: Tensor | None
) -> Scanned:
    """Run the recurrence that torch calls `kind` over `(batch, seq, features)`."""
    given = [weight for weight in weights if weight is not None]
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)  # the kernels differ in what they cast themselves
        x, state, given = x.to(dtype), [s.to(dtype) for s in state], [w.to(dtype) for w in given]
    if are_transforms_active():  # which the kernels do not support
        return step_through(lambda x, state: _step(kind, x, state, given), x, state, mask)
    if mask is not None:
        return _scan_masked(kind, x, state, given, mask)
    y, state = _run(kind, x.transpose(0, 1), state, given)
    return y.transpose(0, 1), state


def step_through(
    step: Callable[[Tensor, list[Tensor]], Sequence[Tensor]],
    x: Tensor,
    state: list[Tensor],
    mask: Tensor | None,
) -> Scanned:
    """Apply `step` along axis 1. A masked step leaves the state as it was, and outputs zeros."""
    if mask is not None:
        mask = mask[(..., *[None] * (x.ndim - 2))]
        x = torch.where(mask, x, 0)  # padding may hold NaN, which would reach the gradients
    outputs = []
    for index, inputs in enumerate(x.unbind(1)):
        new = list(step(inputs, state))
        outputs.append(new[0])
        if mask is not None:
            new = [torch.where(mask[:, index], a, b) for a, b in zip(new, state, strict=True)]
        state = new
    y = torch.stack(outputs, 1)
    return y if mask is None else torch.where(mask, y, 0), state


def _run(kind: str, x: Tensor, state: list[Tensor], weights: list[Tensor]) -> Scanned:
    if not torch.compiler.is_compiling() or is_exporting():
        return run_kernel(kind, x, state, weights)
    from .compiled_kernels import recur

    y, *state, _ = recur(kind, [x, *state, *weights], torch.is_grad_enabled())
    return y, state


def _step(kind: str, x: Tensor, state: list[Tensor], weights: list[Tensor]) -> list[Tensor]:
    """What the native cells compute, in operations that every function transform supports."""
    linear: Any = torch.nn.functional.linear
    new, old = linear(x, *weights[0::2]), linear(state[0], *weights[1::2])
    if kind == "lstm":
        return list(apply_gates(new + old, state[1], 1))
    if kind == "gru":
        reset, update, _ = (new + old).sigmoid().chunk(3, 1)
        candidate = (new.chunk(3, 1)[2] + reset * old.chunk(3, 1)[2]).tanh()
        return [candidate + update * (state[0] - candidate)]
    return [(new + old).tanh() if kind == "rnn_tanh" else (new + old).relu()]


def _scan_masked(
    kind: str, x: Tensor, state: list[Tensor], weights: list[Tensor], mask: Tensor
) -> Scanned:
    """Move each sample's kept steps to the front, run the kernel, and move the outputs back.

    Unlike packing, it takes padding anywhere, and never synchronizes to read the lengths.
    """
    batch, length = mask.shape
    samples, kept = torch.arange(batch, device=x.device), mask[..., None]
    counts = mask.sum(1)
    places = torch.where(mask, mask.cumsum(1), counts[:, None] + (~mask).cumsum(1)) - 1
    rows = (places * batch + samples[:, None]).flatten()

    x = torch.where(kept, x, 0)
    if kind in _GATES_ON_PADDING:  # an extra feature, 1 on padding, adds those to the gates
        units = state[0].shape[1]
        column = torch.cat([x.new_full((units, 1), shift) for shift in _GATES_ON_PADDING[kind]])
        x = torch.cat([x, (~kept).to(x.dtype)], 2)
        weights = [torch.cat([weights[0], column], 1), *weights[1:]]
    x = x.flatten(0, 1)
    moved = torch.empty_like(x).index_copy(0, rows, x).unflatten(0, (length, batch))
    y, final = _run(kind, moved, state, weights)

    y = y.flatten(0, 1)
    last = y.index_select(0, (counts - 1).clamp(min=0) * batch + samples)
    h = torch.where(counts[:, None] > 0, last, state[0])
    return torch.where(kept, y.index_select(0, rows).unflatten(0, mask.shape), 0), [h, *final[1:]]
