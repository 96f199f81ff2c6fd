"""Torch's RNN kernels as one custom operator, which `torch.compile` does not trace into.

Left to itself the compiler unrolls a recurrence, which fixes the length and takes minutes, and it
cannot differentiate an LSTM whose input needs no gradient. This file is imported only to compile.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .torch_kernels import run_kernel

_Pass: TypeAlias = tuple[list[Tensor], list[Tensor]]  # outputs, and the inputs they come from

# The autograd graph of each forward pass, keyed by a one-element `ticket` tensor that is returned
# with the outputs. It lives as long as the ticket. If that is copied, the forward pass is rerun.
_passes: weakref.WeakKeyDictionary[Any, _Pass] = weakref.WeakKeyDictionary()

_TAGS = [torch.Tag.cudagraph_unsafe]


def _parts(kind: str) -> int:
    return 2 if kind == "lstm" else 1


def _compute(kind: str, inputs: list[Tensor]) -> list[Tensor]:
    x, *rest = inputs
    y, state = run_kernel(kind, x, rest[: _parts(kind)], rest[_parts(kind) :])
    return [y, *state]


@contextmanager
def _with_autograd() -> Iterator[None]:
    """Turn autograd back on inside a custom operator, where `enable_grad` is not enough."""
    keys, exclude = torch._C.DispatchKey, torch._C._SetExcludeDispatchKeyGuard
    with (
        exclude(keys.AutogradFunctionality, False),
        exclude(keys.ADInplaceOrView, False),
        torch.enable_grad(),
    ):
        yield


def _record(kind: str, inputs: list[Tensor]) -> _Pass:
    with _with_autograd():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return _compute(kind, leaves), leaves


def _fresh(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The compiler may overwrite an operator's results, and expects them contiguous."""
    return [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in tensors]


def _unshared(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
    """As `_fresh`, but it copies only what is part of, or shares memory with, something else."""
    taken, results = {other.untyped_storage().data_ptr() for other in others}, []
    for tensor in tensors:
        memory = tensor.untyped_storage()
        is_whole = tensor.is_contiguous() and tensor.nbytes == memory.nbytes()
        results += [tensor] if is_whole and memory.data_ptr() not in taken else _fresh([tensor])
        taken.add(memory.data_ptr())
    return results


@torch.library.custom_op("ranvier::recur", mutates_args=(), tags=_TAGS)
def recur(kind: str, inputs: list[Tensor], for_backward: bool) -> list[Tensor]:
    """`[x, *state, *weights]` gives `[y, *state, ticket]`, with the sequence axis first."""
    ticket = inputs[0].new_zeros(1)
    if not for_backward:
        return [*_fresh(_compute(kind, inputs)), ticket]
    outputs, _ = _passes[ticket.untyped_storage()] = _record(kind, inputs)
    return [*_fresh(outputs), ticket]


@torch.library.custom_op("ranvier::recur_backward", mutates_args=(), tags=_TAGS)
def _recur_backward(
    kind: str, inputs: list[Tensor], ticket: Tensor, gradients: list[Tensor]
) -> list[Tensor]:
    key = ticket.untyped_storage()
    outputs, leaves = _passes.pop(key) if key in _passes else _record(kind, inputs)
    with _with_autograd():
        results = torch.autograd.grad(outputs, leaves, gradients)
    return _unshared(results, [*inputs, *gradients])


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
