"""The native recurrent kernels as one operator that `torch.compile` does not look into.

Left to itself the compiler unrolls a recurrence, which fixes the length and takes minutes, and it
cannot differentiate an LSTM whose input needs no gradient. This file is imported only to compile.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .scanning import run_kernel

# What each forward pass saved for its backward pass, for as long as the compiled graph holds the
# ticket that came with its outputs. If the compiler copies the ticket, the pass is computed again.
_pullbacks: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()

_TAGS = [torch.Tag.cudagraph_unsafe]


def _parts(kind: str) -> int:
    return 2 if kind == "lstm" else 1


def _kernel(kind: str) -> Callable[[list[Tensor]], list[Tensor]]:
    def run(inputs: list[Tensor]) -> list[Tensor]:
        x, *rest = inputs
        y, state = run_kernel(kind, x, rest[: _parts(kind)], rest[_parts(kind) :])
        return [y, *state]

    return run


def _fresh(tensors: list[Tensor]) -> list[Tensor]:
    """The compiler may overwrite an operator's results, and expects them contiguous."""
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


@torch.library.custom_op("ranvier::recur", mutates_args=(), tags=_TAGS)
def recur(kind: str, inputs: list[Tensor], for_backward: bool) -> list[Tensor]:
    """`[x, *state, *weights]` gives `[y, *state, ticket]`, with the sequence axis first."""
    ticket = inputs[0].new_zeros(1)
    if not for_backward:
        return [*_fresh(_kernel(kind)(inputs)), ticket]
    outputs, _pullbacks[ticket.untyped_storage()] = torch.func.vjp(_kernel(kind), inputs)[:2]
    return [*_fresh(outputs), ticket]


@torch.library.custom_op("ranvier::recur_backward", mutates_args=(), tags=_TAGS)
def _recur_backward(
    kind: str, inputs: list[Tensor], ticket: Tensor, gradients: list[Tensor]
) -> list[Tensor]:
    pullback = _pullbacks.pop(ticket.untyped_storage(), None)
    if pullback is None:
        pullback = torch.func.vjp(_kernel(kind), inputs)[1]
    return _fresh(pullback(gradients, retain_graph=False, create_graph=False)[0])


@recur.register_fake
def _recur_shapes(kind: str, inputs: list[Tensor], for_backward: bool) -> list[Tensor]:
    x, h = inputs[:2]
    shapes = [(x.shape[0], *h.shape), *[h.shape] * _parts(kind), (1,)]
    return [x.new_empty(shape) for shape in shapes]


@_recur_backward.register_fake
def _gradient_shapes(kind: str, inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.kind = inputs[0]
    ctx.save_for_backward(*inputs[1], output[-1])


def _backward(ctx: Any, gradients: list[Tensor]) -> tuple[Any, ...]:
    *inputs, ticket = ctx.saved_tensors
    return None, _recur_backward(ctx.kind, inputs, ticket, gradients[:-1]), None


recur.register_autograd(_backward, setup_context=_save)
