"""The inputs of a language model with a key/value cache, and greedy decoding through them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

import ranvier as rv


def decoder_inputs(
    depth: int, kv_heads: int, head_dim: int, preallocated: bool = False
) -> list[Any]:
    """`[tokens, caches, mask, positions]`. All but the tokens may be left out of a call.

    A growing cache that is left out is empty. A preallocated one has room for just the tokens.
    """

    def cache() -> tuple[rv.Input, ...]:
        shape = ("batch", kv_heads, slots if preallocated else "past", head_dim)
        pair = rv.Input(shape, default=0), rv.Input(shape, default=0)
        return (*pair, rv.Input((), "int64", default=0)) if preallocated else pair

    slots = "others+seq" if preallocated else "past+seq"
    return [
        rv.Input("batch seq: int64", name="tokens"),
        [cache() for _ in range(depth)],
        rv.Input(("batch", slots), "bool", name="mask", default=None),
        rv.Input("batch seq: int64", name="positions", default=None),
    ]


@torch.inference_mode()
def generate(
    model: Callable[..., Any],
    prompt: Tensor,
    steps: int,
    *,
    mask: Tensor | None = None,
    stop: int | None = None,
    capacity: int | None = None,
    step: Callable[..., Any] | None = None,
) -> Tensor:
    """Continue `(batch, seq)` prompts, which are padded on the left, by their likeliest tokens.

    Args:
        stop: A token that ends a sample, and fills its row until every sample has ended.
        capacity: The size of preallocated caches. By default they just fit the text.
        step: Runs in place of `model` after the prompt. With preallocated caches of one capacity,
            `torch.compile(model, fullgraph=True)` compiles once, for any prompt and any `steps`.
    """
    text, tokens, caches = prompt, prompt, None
    positions = None if mask is None else (mask.cumsum(1) - 1).clamp(min=0)
    ended = torch.zeros_like(prompt[:, :1], dtype=torch.bool)
    room = steps if capacity is None else capacity - prompt.shape[1]
    if room < steps - 1:
        raise ValueError(f"{prompt.shape[1]} tokens and {steps} steps do not fit in {capacity}")
    for index in range(steps):
        call = model if step is None or index == 0 else step
        logits, caches = call(tokens, caches, mask, positions)
        tokens = logits[:, -1:].argmax(-1)
        if stop is not None:
            tokens = tokens.masked_fill(ended, stop)
            ended = tokens == stop
        text = torch.cat([text, tokens], 1)
        if stop is not None and ended.all():
            break
        if positions is not None:
            positions = positions[:, -1:] + 1
        if not caches or len(caches[0]) == 2:  # growing caches need a longer mask at every step
            mask = None if mask is None else pad(mask, (0, 1), value=True)
        elif index == 0:  # preallocated ones get all their room now, and then keep their shapes
            caches = [(pad(k, (0, 0, 0, room)), pad(v, (0, 0, 0, room)), n) for k, v, n in caches]
            mask = None if mask is None else pad(mask, (0, room), value=True)
    return text[:, prompt.shape[1] :]
