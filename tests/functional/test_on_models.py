import copy

import pytest
import torch
from torch.autograd import functional as oracle
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L
from ranvier.shapes.dims import evaluate

ON_SYMBOLS = {
    "logsumexp": lambda x: F.logsumexp(x, 1),
    "mean_and_variance": lambda x: F.mean_and_variance(x, (0, 2)),
    "normalize": lambda x: F.normalize(x, *F.mean_and_variance(x, -1), bias=1.0),
    "l2_normalize": F.l2_normalize,
    "xlogy": lambda x: F.xlogy(2, x),
    "reciprocal": lambda x: F.reciprocal(x > 0),
    "to_predicate": lambda x: F.to_predicate(x.sum()),
    "zeros_like": lambda x: F.zeros_like({"x": [x]}, torch.int64),
    "ones_like": F.ones_like,
    "full_like": lambda x: F.full_like(x, 2),
    "full_like a row": lambda x: F.full_like(x, torch.tensor([1, 2, 3])),
    "zeros": lambda x: F.zeros((x.shape[0], 2)),
    "ones": lambda x: F.ones(x.shape[1]),
    "full": lambda x: F.full(x.shape, 1.5),
    "arange": lambda x: F.arange(x.shape[1]),
    "linspace": lambda x: F.linspace(0, 1, x.shape[1]),
    "eye": lambda x: F.eye(x.shape[1], k=1),
    "tri": lambda x: F.tri(x.shape[1], dtype=torch.bool),
    "tril": F.tril,
    "diag": lambda x: F.diag(x.sum((0, 2))),
    "meshgrid": lambda x: F.meshgrid(x.sum((0, 2)), x.sum((0, 1))),
    "copy": F.copy,
    "as_contiguous": lambda x: F.as_contiguous(x, torch.float64),
}


@pytest.mark.parametrize("function", ON_SYMBOLS.values(), ids=ON_SYMBOLS)
def test_on_symbols_it_infers_and_computes_what_it_does_on_data(function):
    symbol, x = rv.Input("batch seq 3"), torch.rand(2, 4, 3)
    outputs, expected = function(symbol), function(x)
    assert_close(rv.Model(symbol, outputs)(x), expected)

    def check(inferred, real):
        assert inferred.dtype == real.dtype
        assert [evaluate(size, {"batch": 2, "seq": 4}) for size in inferred.shape] == [*real.shape]

    F.deep_map(check, outputs, expected)


MODELS = {
    "cnn": lambda: rv.Sequential(
        "batch 2 4 4",
        L.Conv(3, 3, padding="same"),
        L.BatchNorm(),
        L.Activation("tanh"),
        L.MaxPool(2),
        L.Dropout(0.3),
        L.Flatten(),
        L.Dense(2),
    ),
    "lstm": lambda: rv.Sequential("batch seq 3", L.Dropout(0.3), L.LSTM(2), L.Dense(2)),
    "gru": lambda: rv.Sequential("batch seq 3", L.Bidirectional(L.GRU(2))),
    "attention": lambda: rv.Sequential(
        "batch seq 4", L.MultiHeadAttention(2, kv_heads=1, causal=True), L.LayerNorm(), L.Dense(2)
    ),
}
INPUTS = {"cnn": (2, 2, 4, 4), "lstm": (2, 3, 3), "gru": (2, 3, 3), "attention": (2, 3, 4)}


def reseeded(function, *args):
    torch.default_generator.manual_seed(1)
    return function(*args)


@pytest.mark.parametrize("name", MODELS)
def test_transforms_work_on_a_model_and_leave_it_untouched(name):
    model, x = MODELS[name](), torch.randn(INPUTS[name])
    twin, state = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    params, apply = F.as_function(model)

    def loss(params):
        return apply(params, x).square().sum()

    jacobian = reseeded(oracle.jacobian, twin, x)
    assert_close(reseeded(F.jacrev(model), x), jacobian)
    assert_close(reseeded(F.jacfwd(model, chunk_size=x.numel() - 5), x), jacobian)
    reseeded(twin, x).square().sum().backward()
    assert_close(reseeded(F.grad(loss), params), {n: p.grad for n, p in twin.named_parameters()})
    assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize("name", MODELS)
def test_second_derivatives_and_per_sample_gradients_of_a_model(name):
    model, x = MODELS[name]().double().eval(), torch.randn(INPUTS[name], dtype=torch.float64)
    params, apply = F.as_function(model)

    def loss(x, params=params):
        return apply(params, x).pow(3).sum()

    slope, step = F.grad(loss), 1e-6 * torch.randn_like(x)
    change = torch.tensordot(F.hessian(loss)(x), step, x.ndim)
    assert_close(change, (slope(x + step) - slope(x - step)) / 2, rtol=1e-4, atol=1e-12)

    each = torch.vmap(F.grad(loss, 1), (0, None))(x.unsqueeze(1), params)
    model(x[1:]).pow(3).sum().backward()
    assert_close(F.deep_new(each, lambda g: g[1]), {n: p.grad for n, p in model.named_parameters()})


def test_a_models_gradient_compiles_to_one_graph():
    model = rv.Sequential("batch 3", L.Dense(4), L.BatchNorm(), L.Activation("tanh"))
    params, apply = F.as_function(model)
    gradient, x = F.grad(lambda params, x: apply(params, x).pow(3).sum()), torch.randn(5, 3)
    compiled = torch.compile(gradient, fullgraph=True, backend="eager")
    assert_close(compiled(params, x), gradient(params, x))
