"""Attention and recurrent layers against torch.nn, forward and backward, on the same weights.

Where torch.nn has no such layer, the peer is the module that one would write by hand.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import ranvier as rv
from ranvier import layers as L

from .harness import Comparison
from .twins import copy_weights

BATCH, LENGTH, WIDTH, HEADS, HIDDEN = 8, 128, 256, 8, 1024


def comparisons(device: torch.device) -> Iterator[Comparison]:
    for group in (attention, blocks, positions, recurrent, cells, convolutional):
        yield from group(device)


def compare(
    work: str, peer: str, x: Tensor, ours: Callable[[], Tensor], theirs: Callable[[], Tensor]
) -> Comparison:
    """Check both sides' outputs and gradients for `x`, and time them with their backward passes."""
    upstream = torch.randn_like(ours())

    def step(forward: Callable[[], Tensor]) -> tuple[Tensor, Tensor | None]:
        x.grad = None
        y = forward()
        torch.autograd.backward(y, upstream)
        return y, x.grad

    torch.testing.assert_close(step(ours), step(theirs), atol=1e-3, rtol=1e-3)
    return Comparison(work, peer, partial(step, ours), partial(step, theirs), 0.95)


def sample(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape or (BATCH, LENGTH, WIDTH), device=device, requires_grad=True)


def padding_mask(x: Tensor) -> Tensor:
    """Lengths from half to all."""
    batch, length = x.shape[:2]
    lengths = torch.linspace(length // 2, length, batch, device=x.device).long()
    return torch.arange(length, device=x.device) < lengths[:, None]


def build(layer: rv.Layer, *inputs: Tensor) -> rv.Model:
    """`layer` as a model runs it. A second input is the mask."""
    x, *mask = symbols = [rv.Input(tuple(x.shape), x.dtype) for x in inputs]
    y = layer(x, mask=mask[0]) if mask else layer(x)
    return rv.Model(symbols, y, device=inputs[0].device)


@torch.no_grad()
def copy_attention(ours: Any, theirs: nn.MultiheadAttention) -> None:
    projections = ours.q_proj, ours.k_proj, ours.v_proj
    theirs.in_proj_weight.copy_(torch.cat([projection.weight for projection in projections]))
    copy_weights(ours.out_proj, theirs.out_proj)


def attention(device: torch.device) -> Iterator[Comparison]:
    x = sample(device)
    mask, later = padding_mask(x), nn.Transformer.generate_square_subsequent_mask(LENGTH, device)
    variants: dict[str, tuple[list[Tensor], dict[str, Any]]] = {
        "plain": ([x], {}),
        "causal": ([x], {"attn_mask": later, "is_causal": True}),
        "padded": ([x, mask], {"key_padding_mask": ~mask}),
    }
    for variant, (inputs, options) in variants.items():
        layer = L.MultiHeadAttention(HEADS, causal=variant == "causal")
        ours = partial(build(layer, *inputs), *inputs)
        peer = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True, device=device)
        copy_attention(layer, peer)
        theirs = partial(output_of, peer, x, x, x, need_weights=False, **options)
        yield compare(f"MultiHeadAttention, {variant}", "nn.MultiheadAttention", x, ours, theirs)


def output_of(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return module(*args, **kwargs)[0]


def blocks(device: torch.device) -> Iterator[Comparison]:
    x = sample(device)
    block = L.TransformerBlock(L.MultiHeadAttention(HEADS), L.FeedForward(HIDDEN))
    ours = partial(build(block, x), x)
    peer = nn.TransformerEncoderLayer(
        WIDTH, HEADS, HIDDEN, 0.0, "gelu", batch_first=True, norm_first=True, device=device
    )
    copy_attention(block.attention, peer.self_attn)
    copy_weights(block.feed_forward, nn.Sequential(peer.linear1, peer.linear2))
    yield compare("TransformerBlock", "nn.TransformerEncoderLayer", x, ours, partial(peer, x))

    sizes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    gate, up, down = linears = nn.ModuleList(nn.Linear(*size, device=device) for size in sizes)
    model = build(L.FeedForward(HIDDEN, activation="silu", gated=True), x)
    copy_weights(model, linears)

    def swiglu() -> Any:
        return down(nn.functional.silu(gate(x)) * up(x))

    yield compare("FeedForward, gated", "nn.Linear by hand", x, partial(model, x), swiglu)


def positions(device: torch.device) -> Iterator[Comparison]:
    x, places = sample(device, 32, 512, WIDTH), torch.arange(512, device=device)
    model, table = build(L.LearnedPositions(512), x), nn.Embedding(512, WIDTH, device=device)
    copy_weights(model, table)
    yield compare(
        "LearnedPositions", "nn.Embedding", x, partial(model, x), lambda: x + table(places)
    )

    def angles(features: int) -> Tensor:
        exponents = torch.arange(0, features, 2, device=device) / features
        return torch.outer(places, 10_000**-exponents)

    waves = torch.stack([angles(WIDTH).sin(), angles(WIDTH).cos()], -1).flatten(1)
    ours = partial(build(L.SinusoidalPositions(), x), x)
    yield compare("SinusoidalPositions", "a stored table", x, ours, lambda: x + waves)

    heads = sample(device, BATCH, HEADS, 512, 64)
    cos, sin = angles(64).repeat(1, 2).cos(), angles(64).repeat(1, 2).sin()

    def rotate() -> Tensor:
        first, second = heads.chunk(2, -1)
        return heads * cos + torch.cat([-second, first], -1) * sin

    yield compare(
        "Rotary", "stored tables", heads, partial(build(L.Rotary(), heads), heads), rotate
    )


def recurrent(device: torch.device) -> Iterator[Comparison]:
    x = sample(device, 32, 64, 128)
    mask = padding_mask(x)
    lengths = mask.sum(1).cpu()

    def packed(peer: nn.Module) -> Tensor:
        y, _ = peer(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(y, batch_first=True)[0]

    for kind in ("RNN", "GRU", "LSTM"):
        for variant in ("plain", "padded", "bidirectional"):
            both, layer = variant == "bidirectional", getattr(L, kind)(WIDTH)
            inputs = [x, mask] if variant == "padded" else [x]
            model = build(L.Bidirectional(layer) if both else layer, *inputs)
            peer = getattr(nn, kind)(128, WIDTH, batch_first=True, bidirectional=both).to(device)
            copy_weights(model, peer)
            theirs = partial(packed, peer) if variant == "padded" else partial(output_of, peer, x)
            yield compare(f"{kind}, {variant}", f"nn.{kind}", x, partial(model, *inputs), theirs)


def cells(device: torch.device) -> Iterator[Comparison]:
    x = sample(device, 64, WIDTH)
    for kind in ("RNNCell", "GRUCell", "LSTMCell"):
        model, peer = build(getattr(L, kind)(512), x), getattr(nn, kind)(WIDTH, 512).to(device)
        copy_weights(model, peer)
        ours, theirs = (
            partial(output_of, module, x) if kind == "LSTMCell" else partial(module, x)
            for module in (model, peer)
        )
        yield compare(kind, f"nn.{kind}", x, ours, theirs)


def convolutional(device: torch.device) -> Iterator[Comparison]:
    x, layer = sample(device, 4, 8, 16, 32, 32), L.ConvLSTM(32, 3)
    model, conv = build(layer, x), nn.Conv2d(16 + 32, 4 * 32, 3, padding=1, device=device)
    weight_ih, weight_hh, bias, _ = layer.parameters()
    conv.load_state_dict({"weight": torch.cat([weight_ih, weight_hh], 1), "bias": bias})

    def by_hand() -> Tensor:
        h = c = x.new_zeros(4, 32, 32, 32)
        outputs = []
        for frame in x.unbind(1):
            i, f, g, o = conv(torch.cat([frame, h], 1)).chunk(4, 1)
            c = f.sigmoid() * c + i.sigmoid() * g.tanh()
            h = o.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs, 1)

    yield compare("ConvLSTM", "nn.Conv2d by hand", x, partial(model, x), by_hand)
