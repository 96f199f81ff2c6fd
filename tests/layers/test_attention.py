"""Attention's masks, cache and errors. The contract suite holds its values."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L


def built(heads=2, **options):
    return rv.build(L.MultiHeadAttention(heads, **options), "batch seq 8")


def torch_twin(layer):
    twin = nn.MultiheadAttention(8, layer.heads, batch_first=True)
    projections = layer.q_proj, layer.k_proj, layer.v_proj
    twin.in_proj_weight.data = torch.cat([p.weight for p in projections]).detach()
    twin.out_proj.load_state_dict(layer.out_proj.state_dict())
    return twin


@pytest.mark.parametrize("axes", ["bk", "bqk", "bhqk"])
def test_a_mask_lands_on_its_axes_when_every_size_is_equal(axes):
    layer, x = built(4), torch.randn(4, 4, 8)
    mask = torch.rand((4,) * len(axes)) < 0.5
    mask[..., 0] = True
    full = mask[tuple(slice(None) if axis in axes else None for axis in "bhqk")].expand(4, 4, 4, 4)
    assert_close(layer(x, mask=mask), torch_twin(layer)(x, x, x, attn_mask=~full.flatten(0, 1))[0])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dropout", [0.0, 0.5], ids=["fused", "unfused"])
@pytest.mark.parametrize("how", ["mask", "bias", "causal"])
def test_a_query_that_sees_no_key_gives_zeros_and_finite_gradients(how, dropout, dtype):
    inputs = [torch.randn(1, 2, n, 4, dtype=dtype, requires_grad=True) for n in (3, 2, 2)]
    seen = torch.tensor([[[False, False], [True, False], [True, True]]])
    option = {"mask": seen, "bias": seen.float().log(), "causal": True}[how]
    y = F.attention(*inputs, dropout=dropout, **{how: option})
    assert not y[:, :, 0].any()
    assert all(t.isfinite().all() for t in (y, *torch.autograd.grad(y.sum(), inputs)))


@pytest.mark.parametrize("how", ["mask", "bias"])
def test_an_exported_graph_needs_no_kernel_to_handle_such_a_query(how, monkeypatch):
    def naive(q, k, v, mask, *_, **__):
        return (q @ k.mT / 2 + (mask.log() if how == "mask" else mask)).softmax(-1) @ v

    x, seen = torch.randn(1, 1, 2, 4), torch.tensor([[[False, False], [True, True]]])
    option = {how: seen if how == "mask" else seen.log()}
    expected = F.attention(x, x, x, **option)
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    monkeypatch.setitem(F.attention.__wrapped__.__globals__, "scaled_dot_product_attention", naive)
    assert_close(F.attention(x, x, x, **option), expected)


@pytest.mark.parametrize("rotary", [None, True, L.Rotary(features=2, interleaved=True)], ids=repr)
def test_decoding_in_chunks_equals_one_pass(rotary):
    layer = built(kv_heads=1, causal=True, rotary=rotary, q_norm=L.RMSNorm(), k_norm=L.RMSNorm())
    x, cache, parts = torch.randn(2, 7, 8), (), []
    for chunk in x.split([2, 1, 3, 1], 1):
        y, cache = layer(chunk, cache=cache)
        parts.append(y)
    assert_close(torch.cat(parts, 1), layer(x))
    assert [part.shape for part in cache] == [(2, 1, 7, 4)] * 2


def test_queries_align_to_the_last_key():
    layer, x = built(causal=True, rotary=True), torch.randn(2, 5, 8)
    assert_close(layer(x[:, 3:], x), layer(x)[:, 3:])


def test_a_cached_context_is_not_projected_again():
    layer, x, context = built(), torch.randn(2, 1, 8), torch.randn(2, 5, 8)
    y, cache = layer(x, context, cache=())
    assert_close(layer(x, context[:, :0], cache=cache)[0], y)


def test_query_and_key_norms_and_the_scale_reach_the_scores():
    layer, x = built(1, q_norm=L.RMSNorm(), k_norm=L.RMSNorm(), scale=0.25), torch.randn(2, 3, 8)
    cosines = torch.cosine_similarity(layer.q_proj(x)[:, :, None], layer.k_proj(x)[:, None], -1)
    expected = layer.out_proj((8 * 0.25 * cosines).softmax(-1) @ layer.v_proj(x))
    assert_close(layer(x), expected, atol=1e-4, rtol=1e-4)


def test_dropout_acts_in_training_only():
    x = torch.randn(2, 5, 8)
    block = L.TransformerBlock(L.MultiHeadAttention(2), L.FeedForward(4), dropout=1.0)
    assert_close(rv.build(block, x)(x), x)
    assert not torch.equal(block.eval()(x), x)
    layer = built(dropout=1.0)
    assert not layer(x).any()
    assert_close(layer.eval()(x), torch_twin(layer)(x, x, x)[0])


def cached_model():
    x = rv.Input("batch seq 8")
    cache = rv.Input("batch 1 past 4", default=0), rv.Input("batch 1 past 4", default=0)
    attention = L.MultiHeadAttention(2, kv_heads=1, causal=True, rotary=True)
    return rv.Model([x, cache], L.TransformerBlock(attention, L.FeedForward(4))(x, cache=cache))


def test_an_omitted_cache_is_empty_and_takes_the_autocast_dtype():
    model, x = cached_model(), torch.randn(2, 3, 8)
    with torch.autocast("cpu", torch.bfloat16):
        keys, _ = model(x, model(x)[1])[1]
    assert (keys.shape, keys.dtype) == ((2, 1, 6, 4), torch.bfloat16)


def test_compiled_decoding_does_not_recompile_as_the_cache_grows():
    graphs, model = [], cached_model()
    compiled = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    with torch.no_grad():
        x, cache = torch.randn(2, 1, 8), model(torch.randn(2, 3, 8))[1]
        for _ in range(4):
            expected, (y, cache) = model(x, cache)[0], compiled(x, cache)
            assert_close(y, expected)
    assert len(graphs) <= 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": "b t"}, r"(?s)boolean mask.*\.bool\(\).*bias="),
        ({"mask": "t t: bool"}, r"pass mask\[None\]"),
        ({"mask": "t: bool"}, r"a mask of \(batch, key\)"),
        ({"mask": "b t: bool", "context": "b s 8"}, "a mask covers the keys"),
        ({"mask": "b t: bool", "cache": ("b 2 p 4",) * 2}, r"\(b, p\+t\), got \(b, t\)"),
        ({"bias": "b t t"}, r"\[:, None\]"),
        ({"bias": "t t: bool"}, "pass booleans as mask="),
        ({"context": "s b 8"}, "the batch axis comes first"),
        ({"context": "b t: bool"}, "pass a mask as mask="),
        ({"cache": ("b p 2 4",) * 2}, r"cached keys to be \(batch, kv_heads, past, head_dim\)"),
        ({"cache": ("b 2 p 4", "b 2 q 4")}, "cached values"),
    ],
)
def test_a_wrong_argument_is_refused_with_the_fix(options, message):
    with pytest.raises(rv.ShapeError, match=message):
        L.MultiHeadAttention(2)(rv.Input("b t 8"), **F.deep_new(options, rv.Input))


def block(**options):
    return L.TransformerBlock(L.MultiHeadAttention(2), L.FeedForward(4), **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: L.MultiHeadAttention(3)(x), "(?s)8 features do not divide into 3.*head_dim="),
        (lambda x: L.MultiHeadAttention(4, kv_heads=3), "multiple of kv_heads"),
        (lambda x: L.MultiHeadAttention(2, bias=["o_proj"]), "did you mean 'out_proj'"),
        (lambda x: L.MultiHeadAttention(8, rotary=True)(x), "even head_dim"),
        (lambda x: L.MultiHeadAttention(2)(x, positions=x[..., 0]), "no effect without rotary"),
        (lambda x: L.MultiHeadAttention(2)(x, cache=x), r"a pair \(keys, values\)"),
        (lambda x: L.MultiHeadAttention(2)(x.transpose(1, 2)), "t has no fixed size"),
        (lambda x: L.TransformerBlock(8, 32), "made of layers"),
        (lambda x: block(norm="rmsnorm"), "did you mean 'rms'"),
        (lambda x: block()(x, x), "no cross_attention"),
        (lambda x: block(cross_attention=L.MultiHeadAttention(2))(x), "with a context"),
    ],
)
def test_a_wrong_option_is_refused_with_the_fix(mistake, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mistake(rv.Input("b t 8"))
