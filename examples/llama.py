"""Llama, with the weights of `HuggingFaceTB/SmolLM2-135M-Instruct`.

Run `python -m examples.llama "a question"` for an answer. It needs `transformers`, to tokenize.
"""

import sys
from typing import Any

import ranvier as rv
from ranvier import layers as L

from .generation import decoder_inputs, generate
from .published import Weights, load, renamed

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"

LLAMA_2_70B: dict[str, Any] = {
    "vocabulary": 32000,
    "width": 8192,
    "depth": 80,
    "heads": 64,
    "kv_heads": 8,
    "hidden": 28672,
    "rotary": 10_000,
    "tied": False,
}


def llama(
    vocabulary: int = 49152,
    width: int = 576,
    depth: int = 30,
    heads: int = 9,
    kv_heads: int = 3,
    hidden: int = 1536,
    rotary: float = 100_000,
    tied: bool = True,
    preallocated: bool = False,
    **options: Any,
) -> rv.Model:
    """Gives `(logits, caches)`. For a larger one, try `llama(**LLAMA_2_70B, device="meta")`."""
    inputs = decoder_inputs(depth, kv_heads, width // heads, preallocated)
    tokens, caches, mask, positions = inputs
    words, extended = L.Embedding(vocabulary, width, name="words"), []
    x = words(tokens)
    for index, cache in enumerate(caches):
        attention = L.MultiHeadAttention(
            heads, kv_heads=kv_heads, causal=True, rotary=rotary, bias=False
        )
        feed_forward = L.FeedForward(hidden, activation="silu", gated=True, bias=False)
        block = L.TransformerBlock(attention, feed_forward, norm="rms", name=f"block_{index}")
        x, cache = block(x, mask=mask, positions=positions, cache=cache)
        extended.append(cache)
    head = L.TiedHead(words, name="head") if tied else L.Dense(vocabulary, bias=False, name="head")
    return rv.Model(inputs, (head(L.RMSNorm(eps=1e-5, name="norm")(x)), extended), **options)


RENAMES = {
    "model.embed_tokens": "words",
    "model.norm": "norm",
    "lm_head": "head",
    "model.layers.": "block_",
    "input_layernorm": "attention_norm",
    "self_attn": "attention",
    "o_proj": "out_proj",
    "post_attention_layernorm": "feed_forward_norm",
    "mlp": "feed_forward",
}


def from_transformers(weights: Weights) -> Weights:
    return renamed(weights, RENAMES)


def pretrained(preallocated: bool = True) -> rv.Model:
    return load(llama(preallocated=preallocated, device="meta"), REPOSITORY, from_transformers)


if __name__ == "__main__":
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(REPOSITORY)
    chat = [{"role": "user", "content": " ".join(sys.argv[1:]) or "What is a neuron?"}]
    prompt = tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_dict=True, return_tensors="pt"
    ).input_ids
    answer = generate(pretrained(), prompt, 100, stop=tokenizer.eos_token_id)[0]
    print(tokenizer.decode(answer, skip_special_tokens=True))
