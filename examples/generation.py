"""The inputs of a language model with a key/value cache, and greedy decoding through them."""

from typing import Any

import torch
from torch import Tensor, nn

import ranvier as rv


def decoder_inputs(depth: int, kv_heads: int, head_dim: int) -> list[Any]:
    """`[tokens, caches, mask, positions]`. All but the tokens may be left out of a call."""
    cached = ("batch", kv_heads, "past", head_dim)
    return [
        rv.Input("batch seq: int64", name="tokens"),
        [(rv.Input(cached, default=0), rv.Input(cached, default=0)) for _ in range(depth)],
        rv.Input("batch past+seq: bool", name="mask", default=None),
        rv.Input("batch seq: int64", name="positions", default=None),
    ]


@torch.inference_mode()
def generate(
    model: nn.Module,
    prompt: Tensor,
    steps: int,
    *,
    mask: Tensor | None = None,
    stop: int | None = None,
) -> Tensor:
    """Continue `(batch, seq)` prompts, which are padded on the left, by their likeliest tokens.

    Args:
        stop: A token that ends a sample, and fills its row until every sample has ended.
    """
    text, tokens, caches = prompt, prompt, None
    positions = None if mask is None else (mask.cumsum(1) - 1).clamp(min=0)
    ended = torch.zeros_like(prompt[:, :1], dtype=torch.bool)
    for _ in range(steps):
        logits, caches = model(tokens, caches, mask, positions)
        tokens = logits[:, -1:].argmax(-1)
        if stop is not None:
            tokens = tokens.masked_fill(ended, stop)
            ended = tokens == stop
        text = torch.cat([text, tokens], 1)
        if stop is not None and ended.all():
            break
        if mask is not None and positions is not None:
            mask, positions = nn.functional.pad(mask, (0, 1), value=True), positions[:, -1:] + 1
    return text[:, prompt.shape[1] :]
