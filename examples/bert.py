"""BERT as a sentence encoder, with the weights of `sentence-transformers/all-MiniLM-L6-v2`.

Run `python -m examples.bert` to compare three sentences. It needs `transformers`, to tokenize.
"""

from typing import Any

import ranvier as rv
from ranvier import functional as F, layers as L

from .published import Weights, load, renamed

REPOSITORY = "sentence-transformers/all-MiniLM-L6-v2"


def bert(
    vocabulary: int = 30522, width: int = 384, depth: int = 6, heads: int = 12, **options: Any
) -> rv.Model:
    """Gives a vector for each token, and their normalized mean for each sentence."""
    tokens = rv.Input("batch seq: int64", name="tokens")
    mask = rv.Input("batch seq: bool", name="mask", default=True)
    segments = rv.Input("batch seq: int64", name="segments", default=0)
    x = L.Embedding(vocabulary, width, name="words")(tokens)
    x = x + L.Embedding(2, width, name="segments")(segments)
    x = L.LearnedPositions(512, name="positions")(x)
    x = L.Dropout(0.1)(L.LayerNorm(eps=1e-12, name="norm")(x))
    for index in range(depth):
        parts = L.MultiHeadAttention(heads, dropout=0.1), L.FeedForward(4 * width)
        x = L.TransformerBlock(
            *parts, norm_first=False, eps=1e-12, dropout=0.1, name=f"block_{index}"
        )(x, mask=mask)
    sentences = F.l2_normalize((x * mask[..., None]).sum(1))
    return rv.Model([tokens, mask, segments], {"tokens": x, "sentences": sentences}, **options)


RENAMES = {
    "pooler|position_ids": None,
    "embeddings.word_embeddings": "words",
    "embeddings.token_type_embeddings": "segments",
    "embeddings.position_embeddings": "positions",
    "embeddings.LayerNorm": "norm",
    "encoder.layer.": "block_",
    r"self\.(q|k|v)[a-z]+": r"\1_proj",
    "attention.output.dense": "attention.out_proj",
    "attention.output.LayerNorm": "attention_norm",
    "intermediate.dense": "feed_forward.up_proj",
    "output.dense": "feed_forward.down_proj",
    "output.LayerNorm": "feed_forward_norm",
}


def from_transformers(weights: Weights) -> Weights:
    return renamed(weights, RENAMES)


def pretrained() -> rv.Model:
    return load(bert(device="meta"), REPOSITORY, from_transformers)


if __name__ == "__main__":
    from transformers import AutoTokenizer

    texts = ["A cat sat on the mat.", "The kitten is resting on a rug.", "Interest rates rose."]
    batch = AutoTokenizer.from_pretrained(REPOSITORY)(texts, padding=True, return_tensors="pt")
    vectors = pretrained()(batch.input_ids, batch.attention_mask.bool())["sentences"]
    for text, similarity in zip(texts, (vectors @ vectors[0]).tolist(), strict=True):
        print(f"{similarity:5.2f}  {text}")
