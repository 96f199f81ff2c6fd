import math

import torch
from torch import nn
from torch.nn import functional as T

from ranvier import layers as L

from . import Case


def linear(dense, x):
    return x @ dense.weight.T + (0 if dense.bias is None else dense.bias)


def rotate(x, positions, base=10_000.0):
    """As complex numbers, whose parts are the two halves of `(batch, seq, heads, head_dim)`."""
    half = x.shape[-1] // 2
    frequencies = torch.tensor([base ** (-i / half) for i in range(half)], dtype=x.dtype)
    turned = torch.complex(*x.chunk(2, -1)) * (1j * positions[..., None, None] * frequencies).exp()
    return torch.cat([turned.real, turned.imag], -1)


def attend(m, x, context=None, *, mask=None, bias=0, cache=None, base=None):
    """Attention from its definition, for a `(batch, key)` mask."""
    source = x if context is None else context
    past = 0 if cache is None else cache[0].shape[2]
    q = linear(m.q_proj, x).unflatten(2, (m.heads, -1))
    k, v = (linear(p, source).unflatten(2, (m.kv_heads, -1)) for p in (m.k_proj, m.v_proj))
    if base:
        q, k = (rotate(each, past + torch.arange(x.shape[1]), base) for each in (q, k))
    k, v = k.transpose(1, 2), v.transpose(1, 2)
    if cache is not None:
        k, v = torch.cat([cache[0], k], 2), torch.cat([cache[1], v], 2)

    groups = [head * m.kv_heads // m.heads for head in range(m.heads)]
    scores = torch.einsum("bqhd,bhkd->bhqk", q, k[:, groups]) / math.sqrt(q.shape[-1]) + bias
    weights = scores.exp() * (1 if mask is None else mask[:, None, None])
    if m.causal:
        queries, keys = scores.shape[2:]
        weights = weights * (torch.arange(keys) <= torch.arange(keys - queries, keys)[:, None])
    total = weights.sum(-1, keepdim=True)
    y = torch.einsum("bhqk,bhkd->bqhd", weights / total.where(total > 0, 1), v[:, groups])
    y = linear(m.out_proj, y.flatten(2))
    return y if cache is None else (y, (k, v))


def sinusoids(length, features):
    waves = (math.sin, math.cos)
    rows = [
        [waves[i % 2](at / 10_000 ** (i // 2 * 2 / features)) for i in range(features)]
        for at in range(length)
    ]
    return torch.tensor(rows, dtype=torch.float64)


def swiglu(m, x):
    return linear(m.down_proj, T.silu(linear(m.gate_proj, x)) * linear(m.up_proj, x))


def llama_block(m, x):
    def rms(norm, x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-3).sqrt() * norm.weight

    x = x + attend(m.attention, rms(m.attention_norm, x), base=10_000)
    return x + swiglu(m.feed_forward, rms(m.feed_forward_norm, x))


def torch_block(m, x, context=None, *, context_mask=None):
    """torch.nn's encoder or decoder layer, running on the block's parameters."""
    attentions = {"self_attn": m.attention, "multihead_attn": m.cross_attention}
    norms = filter(None, [m.attention_norm, m.cross_attention_norm, m.feed_forward_norm])
    modules = {f"norm{i}": norm for i, norm in enumerate(norms, 1)}
    modules |= {"linear1": m.feed_forward.up_proj, "linear2": m.feed_forward.down_proj}
    modules |= {f"{name}.out_proj": a.out_proj for name, a in attentions.items() if a}
    parameters = {}
    for kind in ("weight", "bias"):
        parameters |= {f"{name}.{kind}": getattr(module, kind) for name, module in modules.items()}
        for name, a in attentions.items():
            if a:
                parts = [getattr(p, kind) for p in (a.q_proj, a.k_proj, a.v_proj)]
                parameters[f"{name}.in_proj_{kind}"] = torch.cat(parts)

    make = nn.TransformerEncoderLayer if context is None else nn.TransformerDecoderLayer
    twin = make(4, 2, 6, 0.0, "gelu", batch_first=True, norm_first=m.norm_first)
    if context is None:
        return torch.func.functional_call(twin, parameters, x, strict=True)
    later = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    masks = {"tgt_mask": later, "memory_key_padding_mask": ~context_mask}
    return torch.func.functional_call(twin, parameters, (x, context), masks, strict=True)


CASES = [
    Case(lambda: L.MultiHeadAttention(2, causal=True), "b t 4", attend, "b 4"),
    Case(
        lambda: L.MultiHeadAttention(3, head_dim=2, bias=["q_proj"]),
        ("b t 4", "b s 5"),
        attend,
        ("b t 4", "b s 4"),
        {"mask": "b s: bool", "bias": "3 t s"},
    ),
    Case(
        lambda: L.MultiHeadAttention(4, kv_heads=2, head_dim=4, causal=True, rotary=100),
        "b t 4",
        lambda m, x, **options: attend(m, x, base=100, **options),
        "b t 6",
        {"mask": "b p+t: bool", "cache": ("b 2 p 4", "b 2 p 4")},
    ),
    Case(L.SinusoidalPositions, "b t 5", lambda m, x: x + sinusoids(*x.shape[1:]), "b 5"),
    Case(lambda: L.LearnedPositions(8), "b t 4", lambda m, x: x + m.weight[: x.shape[1]], "b 9 4"),
    Case(
        lambda: L.LearnedPositions(3),
        ("b t 4", "b t: int64"),
        lambda m, x, positions: x + m.weight[positions],
        ("b t 4", "b t"),
    ),
    Case(
        lambda: L.Rotary(50.0),
        ("b 2 t 6", "b t: int64"),
        lambda m, x, at: rotate(x.transpose(1, 2), at, 50).transpose(1, 2),
        ("b 2 t 5", "b t: int64"),
    ),
    Case(lambda: L.FeedForward(6, activation="silu", gated=True), "b t 4", swiglu, "b t 3"),
    Case(
        lambda: L.FeedForward(6, dropout=0.3, bias=False),
        "b 4",
        lambda m, x: linear(m.down_proj, T.dropout(T.gelu(linear(m.up_proj, x)), 0.3, m.training)),
        "b 3",
    ),
    Case(
        lambda: L.TransformerBlock(
            L.MultiHeadAttention(2, kv_heads=1, causal=True, rotary=True, bias=False),
            L.FeedForward(6, activation="silu", gated=True, bias=False),
            norm="rms",
            eps=1e-3,
        ),
        "b t 4",
        llama_block,
        "b t 6",
    ),
    Case(
        lambda: L.TransformerBlock(L.MultiHeadAttention(2), L.FeedForward(6), norm_first=False),
        "b t 4",
        torch_block,
        "b 4",
    ),
    Case(
        lambda: L.TransformerBlock(
            L.MultiHeadAttention(2, causal=True),
            L.FeedForward(6),
            cross_attention=L.MultiHeadAttention(2),
        ),
        ("b t 4", "b s 4"),
        torch_block,
        ("b t 4", "b s 3"),
        {"context_mask": "b s: bool"},
    ),
]
