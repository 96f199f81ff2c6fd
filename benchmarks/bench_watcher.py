"""What watching costs on a training step of a real size."""

from collections.abc import Iterator

import torch

import ranvier as rv

from .harness import Comparison


def comparisons(device: torch.device) -> Iterator[Comparison]:
    from transformers import GPT2Config, GPT2LMHeadModel

    # distilgpt2's architecture. Random weights take the same time, and need no download.
    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=6)).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)
    tokens = torch.randint(model.config.vocab_size, (4, 128), device=device)
    watcher = rv.watch()

    def step() -> float:
        torch.manual_seed(0)
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return float(loss.detach())

    def watched_step() -> float:
        with watcher:
            return step()

    if watched_step() != step() or watcher.findings or watcher.faults:
        raise RuntimeError("watching changed the loss, or found fault with a correct model")
    yield Comparison(
        "Watched training step, distilgpt2, 4x128 tokens", "unwatched", watched_step, step, 1 / 1.2
    )
