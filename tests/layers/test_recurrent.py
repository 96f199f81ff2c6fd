"""Recurrent layers' masks, states, compilation and errors. The contract suite holds the values."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L

KINDS = {
    "tanh": lambda: L.RNN(3, return_state=True),
    "relu": lambda: L.RNN(3, activation="relu", return_state=True),
    "gru": lambda: L.GRU(3, return_state=True),
    "lstm": lambda: L.LSTM(3, return_state=True, bias_init="normal"),
    "both": lambda: L.Bidirectional(L.LSTM(3, return_state=True, bias=False)),
}
MASK = torch.tensor([[0, 0, 1, 1, 1], [1, 1, 1, 0, 0], [1, 0, 1, 0, 1]]).bool()


@pytest.fixture(params=KINDS)
def layer(request):
    return rv.build(KINDS[request.param](), "batch seq 4")


def total(outputs):
    return F.deep_reduce(outputs, 0, lambda leaf, so_far: so_far + leaf.square().sum())


def gradients(layer, outputs):
    return torch.autograd.grad(total(outputs), list(layer.parameters()))


def test_padding_anywhere_changes_no_state_or_gradient_even_if_it_is_nan(layer):
    x, padded = torch.randn(3, 3, 4), torch.full((3, 5, 4), torch.nan)
    padded[MASK] = x.flatten(0, 1)
    (y, state), expected = layer(padded, mask=MASK), layer(x)
    assert_close((y[MASK].unflatten(0, (3, 3)), state), expected)
    assert not y[~MASK].any()
    assert_close(gradients(layer, (y, state)), gradients(layer, expected), atol=1e-4, rtol=1e-4)


def test_a_sample_that_is_all_padding_keeps_its_state_exactly(layer):
    x = torch.randn(3, 5, 4)
    state = layer(x)[1]
    assert_close(layer(x, state, torch.zeros_like(MASK))[1], state, atol=0, rtol=0)


def test_a_relu_does_not_overflow_on_long_padding():
    layer = rv.build(L.RNN(1, activation="relu", weight_init="ones"), "batch seq 1")
    nn.init.constant_(layer.weight_hh_l0, 3.0)
    y = layer(torch.ones(1, 200, 1), mask=torch.arange(200)[None] < 2)
    assert all(gradient.isfinite().all() for gradient in gradients(layer, y))


@pytest.mark.parametrize("kind", ["tanh", "gru", "lstm"])
def test_the_state_continues_a_sequence(kind):
    x = torch.randn(2, 5, 4)
    layer = rv.build(KINDS[kind](), x)
    y, state = layer(x)
    assert_close(layer(x[:, 2:], layer(x[:, :2])[1]), (y[:, 2:], state))


def test_a_bidirectional_checkpoint_of_torchs_loads_and_its_last_output_joins_final_states():
    twin, x = nn.LSTM(4, 3, batch_first=True, bidirectional=True), torch.randn(2, 5, 4)
    layer = rv.build(L.Bidirectional(L.LSTM(3, return_sequences=False)), x)
    assert not torch.equal(layer.weight_ih_l0, layer.weight_ih_l0_reverse)
    layer.load_state_dict(twin.state_dict())
    y, _ = twin(x)
    assert_close(layer(x), torch.cat([y[:, -1, :3], y[:, 0, 3:]], 1))


def test_per_sample_gradients_equal_a_backward_pass(layer):
    def loss(parameters, x, mask):
        return total(torch.func.functional_call(layer, parameters, (x[None], None, mask[None])))

    x, each = torch.randn(3, 5, 4), torch.vmap(torch.func.grad(loss), (None, 0, 0))
    found = [g[2] for g in each(dict(layer.named_parameters()), x, MASK).values()]
    assert_close(found, gradients(layer, layer(x[2:], mask=MASK[2:])), atol=1e-4, rtol=1e-4)


def test_autocast_takes_either_dtype(layer):
    x = torch.randn(3, 5, 4)
    expected = layer(x, mask=MASK)[0]
    with torch.autocast("cpu", torch.bfloat16):
        for given in (x, x.bfloat16()):
            assert_close(layer(given, mask=MASK)[0], expected.bfloat16(), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_one_compiled_graph_trains_at_any_length(kind):
    model = rv.Sequential("batch seq 4", KINDS[kind]())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in ((5, "default"), (9, "fail_on_recompile")):
        x = torch.randn(2, length, 4)
        with torch.compiler.set_stance(stance):
            outputs = compiled(x)
        assert_close(outputs, model(x))
        assert_close(gradients(model, outputs), gradients(model, model(x)))


def test_the_compiled_operator_keeps_nothing_and_survives_a_second_backward_pass():
    from ranvier.functional.recurrent.compiled_kernels import _passes, recur

    twin, x, zero = nn.LSTM(4, 3), torch.randn(5, 2, 4), torch.zeros(2, 3)
    y = recur("lstm", [x, zero, zero, *twin.parameters()], True)[0]
    assert len(_passes) == 1
    for _ in range(2):
        found = torch.autograd.grad(total(y), list(twin.parameters()), retain_graph=True)
        assert_close(found, gradients(twin, twin(x)[0]))
    recur("lstm", [x, zero, zero, *twin.parameters()], True)
    assert not _passes


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (L.LSTM, {"x": "t 4"}, "never assumed"),
        (L.LSTM, {"x": "b 0 4"}, "at least one step"),
        (L.LSTM, {"state": "b 3"}, r"a pair \(h, c\), each \(b, 3\)"),
        (L.GRU, {"state": "1 b 3"}, r"take state\[0\]"),
        (L.GRU, {"state": "b t: bool"}, "pass a mask as mask="),
        (L.GRU, {"mask": "b: int64"}, "lengths become a mask"),
        (L.GRU, {"mask": "b t: int64"}, r"\.bool\(\)"),
        (L.GRU, {"mask": "t b: bool"}, r"\(batch, seq\) = \(b, t\), got \(t, b\)"),
        (L.GRUCell, {}, "take a whole sequence"),
        (lambda n: L.Bidirectional(L.GRU(n)), {"state": "b 3"}, "forward state, backward state"),
    ],
)
def test_a_wrong_argument_is_refused_with_the_fix(make, arguments, message):
    with pytest.raises(rv.ShapeError, match=message):
        make(3)(**F.deep_new({"x": "b t 4", **arguments}, rv.Input))


def test_bidirectional_refuses_what_it_cannot_run_both_ways():
    with pytest.raises(TypeError, match="not torch.nn"):
        L.Bidirectional(nn.LSTM(4, 3))
    with pytest.raises(ValueError, match="pass a new one"):
        L.Bidirectional(rv.build(L.GRU(3), "b t 4"))
