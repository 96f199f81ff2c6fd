"""GPT-2, with the weights of `distilbert/distilgpt2`.

Run `python -m examples.gpt2` to continue a sentence. It needs `transformers`, to tokenize.
"""

from typing import Any

import ranvier as rv
from ranvier import layers as L

from .generation import decoder_inputs, generate
from .published import Weights, load, renamed

REPOSITORY = "distilbert/distilgpt2"


def gpt2(
    vocabulary: int = 50257,
    width: int = 768,
    depth: int = 6,
    heads: int = 12,
    preallocated: bool = False,
    **options: Any,
) -> rv.Model:
    """Gives `(logits, caches)`."""
    inputs = decoder_inputs(depth, heads, width // heads, preallocated)
    tokens, caches, mask, positions = inputs
    words, extended = L.Embedding(vocabulary, width, name="words"), []
    start = caches[0][2] if preallocated else caches[0][0].shape[2]
    x = L.LearnedPositions(1024, name="positions")(words(tokens), positions, start=start)
    x = L.Dropout(0.1)(x)
    for index, cache in enumerate(caches):
        attention = L.MultiHeadAttention(heads, causal=True, dropout=0.1)
        feed_forward = L.FeedForward(4 * width, activation="gelu_tanh")
        block = L.TransformerBlock(attention, feed_forward, dropout=0.1, name=f"block_{index}")
        x, cache = block(x, mask=mask, cache=cache)
        extended.append(cache)
    logits = L.TiedHead(words, name="head")(L.LayerNorm(name="norm")(x))
    return rv.Model(inputs, (logits, extended), **options)


RENAMES = {
    r"\.attn\.bias|lm_head": None,
    "transformer.wte": "words",
    "transformer.wpe": "positions",
    "transformer.ln_f": "norm",
    r"transformer\.h\.": "block_",
    "ln_1": "attention_norm",
    "attn.c_proj": "attention.out_proj",
    "ln_2": "feed_forward_norm",
    "mlp.c_fc": "feed_forward.up_proj",
    "mlp.c_proj": "feed_forward.down_proj",
}


def from_transformers(weights: Weights) -> Weights:
    """The blocks' matrices are stored transposed, and the queries, keys and values as one."""
    converted = {}
    for key, tensor in renamed(weights, RENAMES).items():
        tensor = tensor.t() if key.startswith("block_") else tensor
        if "c_attn" in key:
            for letter, part in zip("qkv", tensor.chunk(3), strict=True):
                converted[key.replace("attn.c_attn", f"attention.{letter}_proj")] = part
        else:
            converted[key] = tensor
    return converted


def pretrained(preallocated: bool = True) -> rv.Model:
    return load(gpt2(preallocated=preallocated, device="meta"), REPOSITORY, from_transformers)


if __name__ == "__main__":
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(REPOSITORY)
    text = "The nodes of Ranvier are"
    prompt = tokenizer(text, return_tensors="pt").input_ids
    print(text, tokenizer.decode(generate(pretrained(), prompt, 20)[0]), sep="")
