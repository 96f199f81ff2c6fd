"""What attention hides reaches no output and no gradient, and what it shows does."""

from math import inf, nan

import pytest
import torch
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L

garbage = pytest.mark.parametrize("garbage", [nan, inf, -inf])
KEPT = torch.tensor([[True, True, True, False, False], [False, True, True, True, True]])


def by_hand(query, key, value, visible, scale=0.5):
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (scale * query @ key.mT).masked_fill(~visible, -inf)
    return scores.softmax(-1) @ value


def hiding(how):
    """Options for five positions and four heads, and what each query then sees."""
    earlier, kept = torch.ones(5, 5, dtype=torch.bool).tril(), KEPT[:, None, None]
    scattered = (torch.rand(2, 4, 5, 5) < 0.5) | torch.eye(5, dtype=torch.bool)
    options, visible = {
        "padding": ({"mask": KEPT}, kept),
        "causal": ({"causal": True}, earlier),
        "window": ({"causal": True, "mask": earlier.T[None].triu().tril(1).mT}, earlier.triu(-1)),
        "heads": ({"mask": scattered}, scattered),
        "bias": ({"bias": scattered[0].float().log()}, scattered[0]),
    }[how]
    return options, visible.expand(2, 4, 5, 5)


def outputs_and_gradients(attend, inputs, rows):
    inputs = [x.clone().requires_grad_() for x in inputs]
    y = attend(*inputs)[rows]
    return y, *torch.autograd.grad(y.sin().sum(), inputs)


@garbage
@pytest.mark.parametrize("which", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("how", ["padding", "causal", "window", "heads", "bias"])
def test_a_bad_key_or_value_reaches_only_the_queries_that_see_it(garbage, which, how):
    (options, visible), clean = hiding(how), [torch.randn(2, h, 5, 4) for h in (4, 2, 2)]
    dirty = [x.clone() for x in clean]
    dirty[which][0, 1, 3] = garbage
    reached = torch.zeros(2, 4, 5, dtype=torch.bool)
    reached[0, 2:] = visible[0, 2:, :, 3]

    def attend(*inputs):
        return F.attention(*inputs, **options)

    def mapped(*inputs):
        return torch.vmap(attend)(*[x[None] for x in inputs])[0]

    expected = outputs_and_gradients(lambda *x: by_hand(*x, visible), clean, ~reached)
    for run in (attend, mapped):
        assert_close(outputs_and_gradients(run, dirty, ~reached), expected)
        assert_close(run(*dirty)[~reached], expected[0])
        assert not run(*dirty)[reached].isfinite().any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_padding_may_be_so_large_that_scores_overflow(dtype, dropout):
    clean = list(torch.randn(3, 2, 2, 5, 4).to(dtype))
    dirty = [x.masked_fill(~KEPT[:, None, :, None], torch.finfo(dtype).max) for x in clean[1:]]

    def attend(*inputs):
        torch.manual_seed(0)
        return F.attention(*inputs, mask=KEPT, dropout=dropout)

    actual = outputs_and_gradients(attend, [clean[0], *dirty], ...)
    assert_close(actual, outputs_and_gradients(attend, clean, ...))


def test_a_bad_query_spoils_only_its_own_output_and_none_if_it_sees_no_key():
    clean, kept = torch.randn(3, 2, 1, 5, 4), KEPT & torch.tensor([[True], [False]])
    dirty = clean.clone()
    dirty[0, :, :, 4] = nan

    def attend(*inputs):
        return F.attention(*inputs, mask=kept)

    assert attend(*dirty)[0, 0, 4].isnan().all()
    assert not attend(*dirty)[1].any()
    others = (0, 0, slice(4))
    assert_close(*[outputs_and_gradients(attend, x, others) for x in (dirty, clean)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
@pytest.mark.parametrize("length", [1, 3, 15, 16, 31])
@pytest.mark.parametrize("which", [0, 1], ids=["query", "key"])
def test_nan_that_nothing_hides_is_never_lost(dtype, length, which):
    inputs = torch.randn(3, 1, 1, length, 4, dtype=dtype)
    inputs[which] = nan
    for options in ({}, {"causal": True}, {"mask": torch.ones(1, length, dtype=torch.bool)}):
        assert F.attention(*inputs, **options).isnan().all()


def attention(**options):
    return L.MultiHeadAttention(2, kv_heads=1, k_norm=L.RMSNorm(), **options)


def block(**options):
    return L.TransformerBlock(attention(rotary=True), L.FeedForward(4), **options)


PADDED = {
    "self": lambda x, kept: attention()(x, mask=kept),
    "causal": lambda x, kept: attention(causal=True)(x, mask=kept),
    "cached": lambda x, kept: attention()(x, mask=kept, cache=())[0],
    "per query": lambda x, kept: attention()(x, mask=kept[:, None] & kept[:, :, None]),
    "bias": lambda x, kept: attention()(x, bias=kept[:, None, None].float().log()),
    "cross": lambda x, kept: attention()(torch.ones_like(x), x, mask=kept),
    "block": lambda x, kept: block()(x, mask=kept),
    "post-norm": lambda x, kept: block(norm_first=False)(x, mask=kept),
    "decoder": lambda x, kept: block(cross_attention=attention())(
        x, x, mask=kept, context_mask=kept
    ),
}


def padded_model(name):
    inputs = rv.Input("b t 8", name="x"), rv.Input("b t: bool", name="kept")
    return rv.Model(inputs, PADDED[name](*inputs), seed=0)


def results(model, x):
    y = model(x.requires_grad_(), KEPT)[KEPT]
    return y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])


@pytest.mark.parametrize("name", PADDED)
def test_padding_reaches_no_gradient_of_a_weight(name):
    model, x = padded_model(name), torch.randn(2, 5, 8)
    expected = results(model, x.clone())
    for garbage in (nan, inf, 3e38):
        assert_close(results(model, x.masked_fill(~KEPT[..., None], garbage)), expected)
    x[0, 0, 0] = nan
    assert model(x, KEPT)[0, :3].isnan().all()


def test_padding_among_the_new_positions_stays_out_of_a_cache():
    layer, x = rv.build(attention(causal=True), "b t 8"), torch.randn(2, 5, 8)
    dirty = x.masked_fill(~KEPT[..., None], nan)
    first, cache = layer(dirty[:, :2], mask=KEPT[:, :2], cache=())
    rest, cache = layer(dirty[:, 2:], mask=KEPT, cache=cache)
    assert_close(torch.cat([first, rest], 1)[KEPT], layer(x, mask=KEPT)[KEPT])
    rv.assert_finite(cache[0])


def test_a_compiled_block_ignores_its_padding():
    model, x = padded_model("block"), torch.randn(2, 5, 8)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_close(results(compiled, x.masked_fill(~KEPT[..., None], nan)), results(model, x))


@pytest.mark.parametrize("name", ["self", "causal", "per query", "bias", "decoder"])
def test_an_exported_model_ignores_its_padding_at_any_size(name):
    model, sizes = padded_model(name), {0: torch.export.Dim("b"), 1: torch.export.Dim("t")}
    example = torch.randn(2, 5, 8), KEPT
    program = torch.export.export(model, example, dynamic_shapes=[sizes, sizes]).module()
    for shape in [(3, 3), (4, 2)]:
        x, kept = torch.randn(*shape, 8), torch.rand(shape) < 0.7
        dirty = x.masked_fill(~kept[..., None], nan)
        assert_close(program(dirty, kept)[kept], model(x, kept)[kept])


def test_an_export_does_not_tie_the_queries_to_the_keys():
    x, context, bias = rv.Input("b q 8"), rv.Input("b k 8"), rv.Input("q k")
    y = attention(causal=True)(x, context) + attention()(x, context, bias=bias)
    model, (b, q, k) = rv.Model([x, context, bias], y), torch.export.dims("b", "q", "k")

    def inputs(b, q, k):
        return torch.randn(b, q, 8), torch.randn(b, k, 8), torch.randn(q, k)

    sizes = [{0: b, 1: q}, {0: b, 1: k}, {0: q, 1: k}]
    program = torch.export.export(model, inputs(2, 3, 4), dynamic_shapes=sizes).module()
    given = inputs(3, 3, 3)
    assert_close(program(*given), model(*given))


@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-60])
def test_causal_attention_takes_any_scale(scale):
    inputs, earlier = torch.randn(3, 1, 2, 5, 4), torch.ones(5, 5, dtype=torch.bool).tril()
    actual = outputs_and_gradients(
        lambda *x: F.attention(*x, causal=True, scale=scale), inputs, ...
    )
    assert_close(actual, outputs_and_gradients(lambda *x: by_hand(*x, earlier, scale), inputs, ...))


def test_an_empty_context_is_refused_unless_a_cache_holds_its_keys():
    x, context = rv.Input("b t 8"), rv.Input("b s 8")
    cache = rv.Input("b 1 past 4", default=0), rv.Input("b 1 past 4", default=0)
    layer, data = attention(), torch.randn(2, 3, 8)
    plain = rv.Model([x, context], layer(x, context))
    cached = rv.Model([x, context, cache], layer(x, context, cache=cache))
    for model, message in [(plain, "s to be at least 1"), (cached, "least 1"), (layer, "no keys")]:
        with pytest.raises(rv.ShapeError, match=message):
            model(data, data[:, :0])
    with pytest.raises(rv.ShapeError, match="no keys"):
        layer(x, rv.Input("b 0 8"))
    y, held = cached(data, data)
    assert_close(cached(data, data[:, :0], held)[0], y)


def test_an_empty_sequence_may_attend_to_itself():
    assert padded_model("block")(torch.ones(2, 0, 8), KEPT[:, :0]).shape == (2, 0, 8)


def test_an_optimized_block_ignores_its_padding():
    model, x = padded_model("block"), torch.randn(2, 5, 8)
    dirty = x.masked_fill(~KEPT[..., None], nan)
    assert_close(rv.optimize(model)(dirty, KEPT)[KEPT], model(x, KEPT)[KEPT])
