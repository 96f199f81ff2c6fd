"""Greedy decoding of SmolLM2-135M-Instruct in float32, against `generate` and the growing cache."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import transformers

from examples import llama
from examples.generation import generate

from .harness import Comparison

STEPS, HISTORY = 32, 2000
PROMPTS = [
    "Once upon a time, in a village by the sea, there lived a",
    "The three laws of motion are",
    "To bake a loaf of bread, first",
    "A neuron is",
]


def comparisons(device: torch.device) -> Iterator[Comparison]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama.REPOSITORY, padding_side="left")
    peer: Any = transformers.AutoModelForCausalLM.from_pretrained(
        llama.REPOSITORY, dtype=torch.float32
    )
    peer, model = peer.to(device).eval(), llama.pretrained().to(device)
    growing = llama.pretrained(preallocated=False).to(device)
    stop = tokenizer.eos_token_id

    for work, texts in {"one prompt": PROMPTS[:1], "4 padded prompts": PROMPTS}.items():
        batch = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        mask = None if batch.attention_mask.all() else batch.attention_mask.bool()
        ours = partial(generate, model, batch.input_ids, STEPS, mask=mask, stop=stop)
        theirs = partial(peer.generate, **batch, max_new_tokens=STEPS, do_sample=False)
        torch.testing.assert_close(ours(), theirs()[:, -STEPS:])
        work = f"SmolLM2, {STEPS} greedy tokens, {work}"
        yield Comparison(work, "transformers' generate", ours, theirs, 1.2)
        copying = partial(generate, growing, batch.input_ids, STEPS, mask=mask, stop=stop)
        torch.testing.assert_close(ours(), copying())
        yield Comparison(work, "the growing cache", ours, copying)

    with torch.inference_mode():
        text = torch.randint(len(tokenizer), (1, HISTORY + 1), device=device)
        history, token = text[:, :-1], text[:, -1:]
        caches = growing(history)[1]
        room = partial(torch.nn.functional.pad, pad=(0, 0, 0, STEPS))
        slots = [(room(k), room(v), text.new_full((), HISTORY)) for k, v in caches]
        ours, copying = partial(model, token, slots), partial(growing, token, caches)
        torch.testing.assert_close(ours()[0], copying()[0], atol=1e-3, rtol=1e-3)
        work = f"SmolLM2, a step after {HISTORY} tokens"
        yield Comparison(work, "the growing cache", ours, copying, 1.0)
