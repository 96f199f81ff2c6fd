"""The preallocated cache, and the cache of a decoder block's context."""

from contextlib import nullcontext
from math import inf, nan

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode

import ranvier as rv
from ranvier import functional as F, layers as L
from tests.layers.cases.attention import attend, torch_block
from tests.models.common import reloaded, roughened

CAPACITY, CHUNKS = 11, [3, 1, 1, 2, 1]
SLOTS = torch.arange(CAPACITY)


class AsOnAnAccelerator(TorchDispatchMode):
    """Under a dispatch mode, attention masks its cache. This one fails if a scalar is read."""

    largest = 0  # the number of elements in the largest new tensor

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert "_local_scalar_dense" not in str(operator)
        result = operator(*args, **(kwargs or {}))
        if torch.is_tensor(result) and operator._schema.returns[0].alias_info is None:
            self.largest = max(self.largest, result.numel())
        return result


@pytest.fixture(params=["sliced", "masked", pytest.param("compiled", marks=pytest.mark.interop)])
def run(request):
    """Calls a function in each of the three ways that a preallocated cache can be read."""

    def call(function, *args, **kwargs):
        if request.param == "compiled":
            function = torch.compile(function, fullgraph=True, dynamic=False, backend="eager")
        with torch.no_grad(), AsOnAnAccelerator() if request.param == "masked" else nullcontext():
            return function(*args, **kwargs)

    torch.compiler.reset()
    return call


def attention(**options):
    layer = L.MultiHeadAttention(4, **{"kv_heads": 2, "causal": True, "rotary": 100} | options)
    return roughened(rv.build(layer, "batch seq 16"))


def decoded(run, layer, x, garbage=nan, chunks=CHUNKS, options=lambda rows: {}):
    cache = first = getattr(layer, "attention", layer).new_cache(len(x), CAPACITY)
    for part in cache[:2]:
        part.fill_(garbage)
    parts = []
    for rows in torch.arange(x.shape[1]).split(chunks):
        y, cache = run(layer, x[:, rows], cache=cache, **options(rows))
        parts.append(y)
    assert cache[0] is first[0] and cache[1] is first[1]
    assert (first[2].item(), cache[2].item()) == (0, x.shape[1])
    return torch.cat(parts, 1)


def test_decoding_gives_attentions_definition_whatever_the_unused_slots_hold(run):
    layer, x = attention(), torch.randn(2, 8, 16)
    expected = attend(layer.double(), x.double(), base=100).float()
    for garbage in (nan, inf, 3e38, 7):
        assert_close(decoded(run, layer.float(), x, garbage), expected, atol=1e-4, rtol=1e-4)


def test_a_padded_prompt_gives_what_it_gives_alone(run):
    block = roughened(rv.build(L.TransformerBlock(attention(), L.FeedForward(4)), "b t 16"))
    x, mask = torch.randn(2, 8, 16), torch.tensor([[0], [2]]) <= SLOTS
    x[1, :2], positions = nan, (mask.cumsum(1) - 1).clamp(min=0)
    y = decoded(run, block, x, options=lambda rows: {"mask": mask, "positions": positions[:, rows]})
    assert y.isfinite().all()
    assert_close(y[:1], block(x[:1]), atol=1e-4, rtol=1e-4)
    assert_close(y[1:, 2:], block(x[1:, 2:]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_a_nan_reaches_only_the_queries_whose_window_holds_it(run, kv_heads):
    layer, x = attention(kv_heads=kv_heads), torch.randn(2, 8, 16)
    window = (SLOTS[:, None] - SLOTS < 3)[None]
    bias = torch.randn(4, CAPACITY, CAPACITY)
    expected = attend(layer, x, bias=(bias + window.log())[:, :8, :8], base=100)
    x[0, 1, 0], expected[0, 1:4] = nan, nan
    y = decoded(
        run, layer, x, options=lambda rows: {"mask": window[:, rows], "bias": bias[:, rows]}
    )
    assert_close(y, expected, equal_nan=True, atol=1e-4, rtol=1e-4)


def test_without_causal_every_query_sees_all_that_is_in_use(run):
    layer, x = attention(causal=False, rotary=None), torch.randn(2, 5, 16)
    assert_close(decoded(run, layer, x, chunks=[2, 3])[:, 2:], attend(layer, x)[:, 2:])


def test_a_step_that_sees_nothing_gives_zeros(run):
    x, hidden = torch.full((1, 1, 4, 2), nan), torch.zeros(1, 4, dtype=torch.bool)
    y = run(F.attention, torch.ones(1, 2, 1, 2), x, x.clone(), mask=hidden, length=torch.tensor(2))
    assert y.tolist() == [[[[0, 0]]] * 2]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_step_in_half_precision_is_as_exact_as_torchs(run, dtype):
    query, key, value = (torch.randn(2, 2, n, 8).to(dtype) for n in (1, 40, 40))
    query, key = query + 200, key / 8 + 200  # scores past float16's range, with small differences
    used = query, key[:, :, :30], value[:, :, :30]
    exact = torch.nn.functional.scaled_dot_product_attention(*(x.double() for x in used))
    allowed = (torch.nn.functional.scaled_dot_product_attention(*used) - exact).abs().max()
    y = run(F.attention, query, key, value, length=torch.tensor(30))
    assert (y - exact).abs().max() <= 2 * allowed + 0.01


@pytest.mark.parametrize("length", [-1, 3])
def test_overflow_is_an_error_and_writes_nothing(run, length):
    layer = attention()
    keys, values, _ = layer.new_cache(1, 4)
    with pytest.raises((rv.ShapeError, RuntimeError), match="the cache is full|negative"):
        run(layer, torch.ones(1, 2, 16), cache=(keys, values, torch.tensor(length)))
    assert not keys.any()


def test_gradients_pass_through_one_call():
    layer, x = attention(), torch.randn(2, 3, 16, requires_grad=True)
    expected = torch.autograd.grad(attend(layer, x, base=100).sum(), x)
    for mode in (nullcontext(), AsOnAnAccelerator()):
        with mode:
            y, _ = layer(x, cache=layer.new_cache(2, 5))
        assert_close(torch.autograd.grad(y.sum(), x), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_cache_keeps_its_dtype_under_autocast(dtype):
    layer, x = attention(), torch.randn(2, 3, 16)
    with torch.autocast("cpu", torch.bfloat16):
        y, (keys, *_) = layer(x, cache=layer.new_cache(2, 5, dtype=dtype))
        assert_close(y, layer(x))
    assert keys.dtype == dtype


def windowed_model(positions):
    """A decoder with a window of 3, and the same layers as a model that has no cache."""
    x, length = rv.Input("batch seq 16"), rv.Input((), "int64")
    cache = rv.Input("batch 2 capacity 4"), rv.Input("batch 2 capacity 4"), length
    block = L.TransformerBlock(attention(), L.FeedForward(4), name="block")
    seq, capacity = x.shape[1], cache[0].shape[2]
    mask = (length + torch.arange(seq))[None, :, None] - torch.arange(capacity) < 3
    model = rv.Model([x, cache], block(positions(x, start=length), mask=mask, cache=cache))
    mask = torch.arange(seq)[None, :, None] - torch.arange(seq) < 3
    return model, rv.Model(x, block(positions(x), mask=mask))


@torch.no_grad()
def test_a_models_step_compiles_once():
    (model, whole), x, graphs = windowed_model(L.SinusoidalPositions()), torch.randn(2, 9, 16), []
    step = torch.compile(model, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)
    y, cache = model(x[:, :2], model.block.attention.new_cache(2, 9))
    for token in x[:, 2:].split(1, 1):
        new, cache = step(token, cache)
        y = torch.cat([y, new], 1)
    assert_close(y, whole(x), atol=1e-4, rtol=1e-4)
    assert len(graphs) == 1


@pytest.mark.parametrize("form", ["optimized", pytest.param("exported", marks=pytest.mark.interop)])
@torch.no_grad()
def test_a_saved_model_decodes_in_every_form(form, tmp_path):
    (model, whole), x = windowed_model(L.LearnedPositions(9)), torch.randn(2, 6, 16)
    cache, parts = model.block.attention.new_cache(2, 9), []
    if form == "optimized":
        step = reloaded(rv.optimize(reloaded(model, tmp_path)), tmp_path)
    else:
        step = torch.export.export(model, (x[:, :1].clone(), cache)).module()
    for token in x.split(1, 1):
        y, cache = step(token, cache)
        parts.append(y)
    assert_close(torch.cat(parts, 1), whole(x), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@torch.no_grad()
def test_a_step_reads_no_scalar_and_makes_nothing_as_large_as_its_cache(device):
    model = windowed_model(L.LearnedPositions(9))[0].to(device)
    cache = model.block.attention.new_cache(2, 500)
    with AsOnAnAccelerator() as mode:
        y, _ = model(torch.ones(2, 1, 16, device=device), cache)
    assert y.shape == (2, 1, 16)
    assert device == "meta" or 0 < mode.largest <= cache[0].numel() // 4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda k, v, n: {"cache": (k, v, 0)}, r"length is a tensor, such as torch.tensor\(0\)"),
        (lambda k, v, n: {"cache": (k, v, n.expand(2))}, r"no axes; got int64 \(2,\)"),
        (lambda k, v, n: {"cache": (k, v, n.float())}, "one integer.*got float32"),
        (lambda k, v, n: {"cache": (k, k, n)}, "needs two tensors"),
        (lambda k, v, n: {"cache": (k[:1], v[:1], n)}, r"\(batch, kv_heads, capacity, head_dim\)"),
        (lambda k, v, n: {"cache": (k, v, n + 3)}, "room for 5 positions, and needs 6"),
        (lambda k, v, n: {"cache": (k, v, n), "mask": torch.ones(2, 3) > 0}, "covers every slot"),
    ],
)
def test_a_wrong_cache_is_refused_with_the_fix(change, message):
    layer = attention()
    with pytest.raises((TypeError, ValueError), match=message):
        layer(torch.ones(2, 3, 16), **change(*layer.new_cache(2, 5)))


def decoder_block():
    parts = L.MultiHeadAttention(2, causal=True), L.FeedForward(6)
    block = L.TransformerBlock(*parts, cross_attention=L.MultiHeadAttention(2))
    return roughened(rv.build(block, "b t 4", "b s 4"))


@pytest.mark.parametrize("form", [None, "model", "optimized"])
@torch.no_grad()
def test_a_block_that_caches_its_context_gives_torchs_decoder_layer(form, tmp_path):
    block, x, context = decoder_block(), torch.randn(2, 5, 4), torch.randn(2, 6, 4)
    kept = torch.arange(6) < torch.tensor([[6], [4]])
    expected = torch_block(block, x, context, context_mask=kept)
    context[1, 4:] = nan

    def step(x, context, kept, cache, held):
        return block(x, context, context_mask=kept, cache=cache, context_cache=held)

    caches, parts = ((), ()), []
    if form is not None:
        inputs = [rv.Input("b t 4"), rv.Input("b s 4"), rv.Input("b s: bool")]
        inputs += [tuple(rv.Input(f"b 2 {n} 2", default=0) for _ in "kv") for n in ("past", "held")]
        step, caches = rv.Model(inputs, step(*inputs)), ()
        step = reloaded(rv.optimize(step) if form == "optimized" else step, tmp_path)
    for chunk in x.split([2, 1, 2], 1):
        y, *caches = step(chunk, context, kept, *caches)
        parts.append(y)
    assert_close(torch.cat(parts, 1), expected)


def test_a_cached_context_is_neither_projected_nor_copied_again():
    block, x, context = decoder_block(), torch.randn(2, 1, 4), torch.randn(2, 50, 4)
    with FlopCounterMode(display=False) as first:
        y, cache = block(x, context, context_cache=())
    with FlopCounterMode(display=False) as second:
        again, same = block(x, context, context_cache=cache)
    assert_close(again, y)
    assert same[0] is cache[0]
    assert first.get_total_flops() - second.get_total_flops() == 2 * (2 * 2 * 50 * 4 * 4)


def test_a_context_cache_that_does_not_fit_is_refused():
    block, x = decoder_block(), torch.randn(2, 3, 4)
    with pytest.raises(rv.ShapeError, match="the context has 2 positions, but its cache holds 3"):
        block(x, x[:, :2], context_cache=block(x, x, context_cache=())[1])
    with pytest.raises(TypeError, match=r"pass \(keys, values\)"):
        block(x, x, context_cache=block.cross_attention.new_cache(2, 3))
    with pytest.raises(TypeError, match="no cross_attention for a context_cache"):
        L.TransformerBlock(attention(), L.FeedForward(4))(rv.Input("b t 16"), context_cache=())
