"""A dense layer shares a product with a few rows among threads, and gives torch's values."""

import pytest
import torch
from torch.testing import assert_close

import ranvier as rv
from ranvier import layers as L
from ranvier.runtime import dense

WEIGHT = torch.randn(768, 384, generator=torch.Generator().manual_seed(0)) / 20


@pytest.fixture
def slicings(monkeypatch):
    """The number of slices in each sliced product, on a machine where it pays, with six threads."""
    seen, bmm = [], torch.bmm
    monkeypatch.setattr(dense, "_is_mkl_on_amd", lambda: True)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 6)
    monkeypatch.setattr(torch, "bmm", lambda a, b: seen.append(len(a)) or bmm(a, b))
    return seen


def model_of(weight, bias=None, leading=1):
    layer = L.Dense(len(weight), bias=bias is not None, weight_init="zeros")
    model = rv.Sequential((*[None] * leading, weight.shape[1]), layer, dtype=weight.dtype)
    layer.weight.data = weight
    if bias is not None:
        layer.bias.data = bias
    return model


@pytest.mark.parametrize("leading", [(), (1,), (3,), (1, 1), (4, 1), (2, 2)])
@pytest.mark.parametrize(("units", "slices"), [(768, 6), (764, 2)])
@pytest.mark.parametrize("biased", [False, True])
@torch.no_grad()
def test_a_sliced_product_is_the_whole_one(slicings, leading, units, slices, biased):
    x, weight = torch.randn(*leading, 768)[..., ::2], WEIGHT[:units]
    bias = torch.randn(units) if biased else None
    y = model_of(weight, bias, len(leading))(x)
    assert slicings == [slices]
    assert y.is_contiguous()
    assert_close(y, torch.nn.functional.linear(x, weight, bias))


def test_anything_else_is_left_to_torch(slicings):
    x, model = torch.randn(1, 384), model_of(WEIGHT)
    model(x)
    with torch.no_grad():
        model(x.expand(5, -1))
        model(x[:0])
        model_of(WEIGHT[:6])(x)
        model_of(WEIGHT[:761])(x)
        model_of(WEIGHT.T.contiguous().T)(x)
        model_of(WEIGHT.double())(x.double())
        torch.vmap(model)(x[None])
        torch.compile(model, fullgraph=True, backend="eager")(x)
        with torch.autocast("cpu"):
            model(x)
        with torch.overrides.BaseTorchFunctionMode():
            model(x)
    assert slicings == []


@pytest.mark.parametrize("stem", [L.Chain(), L.Conv(3, 1)])
@torch.no_grad()
def test_the_dense_layers_of_cached_transformer_blocks_are_shared_out(slicings, stem):
    x, outputs = rv.Input("1 3 384"), []
    y = stem(x)
    for _ in range(2):
        y, cache = L.TransformerBlock(L.MultiHeadAttention(2), L.FeedForward(768))(y, cache=())
        outputs.append(cache)
    rv.Model(x, (y, outputs))(torch.randn(1, 3, 384))
    assert slicings == [6] * 4
