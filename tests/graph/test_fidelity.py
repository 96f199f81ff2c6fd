"""A model does what the code that composed it would do on tensors, or composing is refused."""

import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as nnf
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ranvier as rv
from ranvier import layers as L


class WithContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()


class WithSetup(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class Untouched(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


reverse_gradient = Untouched.apply


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (Untouched.apply, "Untouched would lose its backward"),
        (lambda x: Untouched.apply(x + 1).sum(), "Untouched would lose its backward"),
        (lambda x: 2 * reverse_gradient(x), "Untouched would lose its backward"),
        (lambda x: rv.Sequential(x, Untouched.apply), "Untouched would lose its backward"),
        (WithContext.apply, "WithContext would lose its backward"),
        (WithSetup.apply, "WithSetup would lose its backward"),
        (lambda x: checkpoint(L.Dense(4), x, use_reentrant=False), "would recompute nothing"),
        (lambda x: checkpoint(torch.sin, x, use_reentrant=False), "would recompute nothing"),
        (lambda x: nnf.scaled_dot_product_attention(x, x, x, dropout_p=0.1), "go on dropping"),
        (lambda x: nnf.scaled_dot_product_attention(x, x, x, None, 0.1), "go on dropping"),
    ],
)
def test_a_call_that_is_more_than_its_operations_is_refused(call, message):
    with pytest.raises(TypeError, match=message):
        call(rv.Input("b t 4"))


def test_a_function_that_only_changes_the_gradient_works_in_a_lambda_or_on_a_constant():
    x, data = rv.Input("b"), torch.ones(1, requires_grad=True)
    y = Untouched.apply(torch.ones(1)).add(L.Lambda(Untouched.apply)(x))
    rv.Model(x, Untouched.apply(torch.ones(1)) * y)(data).backward()
    assert data.grad == -1


def test_no_grad_around_part_of_a_model_is_refused():
    x = rv.Input("b 4")
    with torch.no_grad():
        y = L.Dense(4)(x)
        rv.Model(x, y)
    with pytest.raises(ValueError, match=r"under torch\.no_grad"):
        rv.Model(x, L.Dense(1)(y))


def test_a_number_that_a_module_returns_may_not_change():
    class Scaling(nn.Module):
        def forward(self, x):
            return x, 2 if self.training else 3

    x = rv.Input("b")
    model = rv.Model(x, torch.mul(*L.Wrap(Scaling())(x)))
    assert model(torch.ones(1)) == 2
    with pytest.raises(RuntimeError, match="returned 3, but 2 when composed"):
        model.eval()(torch.ones(1))


@pytest.mark.parametrize("late", [True, False])
def test_a_constant_keeps_its_precision_beside_a_value_that_was_cast(late):
    def place(x):
        return (x.float() * 2 + torch.arange(600.0)).cos().to(x.dtype) * torch.full((600,), 2.0)

    x, data = rv.Input("b 600"), torch.randn(2, 600).bfloat16()
    model = rv.Model(x, place(x)).bfloat16() if late else rv.Model(x, place(x), dtype=data.dtype)
    assert_close(model(data), place(data).bfloat16())


@pytest.mark.parametrize("names", [("a", "z"), ("z", "a")])
@pytest.mark.parametrize("flipped", [False, True])
def test_code_may_need_either_named_axis_to_be_the_longer(names, flipped):
    inputs = [rv.Input(f"1 1 {name}") for name in names]
    data = [torch.randn(1, 1, size) for size in ((3, 9) if flipped else (9, 3))]
    convolve = L.Lambda(lambda a, b: torch.conv1d(b, a) if flipped else torch.conv1d(a, b))
    assert_close(rv.Model(inputs, convolve(*inputs))(*data), convolve(*data))
    with pytest.raises(rv.ShapeError):
        torch.conv1d(rv.Input("1 1 3"), rv.Input("1 1 9"))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("keyword", ["mask", "src_key_padding_mask"])
def test_torchs_transformer_takes_its_masks(keyword, training):
    block = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    encoder = nn.TransformerEncoder(block, 1).train(training)
    x, mask = rv.Input("b t 8"), rv.Input("t t: bool" if keyword == "mask" else "b t: bool")
    model = rv.Model([x, mask], L.Wrap(encoder)(x, **{keyword: mask}))
    x, mask = torch.randn(4, 4, 8), torch.ones(4, 4).triu(1).bool()
    assert_close(model(x, mask), encoder(x, **{keyword: mask}))


def test_a_distribution_composes_inside_a_lambda():
    def score(x):
        return torch.distributions.Normal(x, x.exp()).log_prob(x + 1)

    x = torch.randn(3, 2)
    assert_close(rv.Sequential("b 2", L.Lambda(score))(x), score(x))


def test_a_layer_with_a_shape_rule_builds_its_sublayers():
    class Routed(rv.Layer):
        def __init__(self):
            super().__init__()
            self.gate, self.expert = L.Dense(1), L.Dense(3)

        def output_shape(self, x):
            return x.shape

        def forward(self, x):
            update, gate = self.expert(x), self.gate(x)
            return update if gate.sum() > 0 else x

    model = rv.Sequential("b 3", Routed())
    assert [p.shape for p in model.parameters()] == [(1, 3), (1,), (3, 3), (3,)]


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("trace", [rv.summary, lambda model: model.scale(rv.Input("n 2"))])
def test_tracing_does_not_disturb_a_thread_that_runs_the_layer(wrapped, trace):
    pending, results = [], []

    class Scale(nn.Module if wrapped else rv.Layer):
        def __init__(self):
            super().__init__()
            self.gain = nn.Parameter(torch.full((2,), 3.0))

        def forward(self, x):
            if pending:
                thread = pending.pop()
                thread.start()
                thread.join()
            return x * self.gain

    layer = L.Wrap(Scale()) if wrapped else Scale()
    layer.name = "scale"
    model = rv.Sequential("b 2", layer)
    pending.append(threading.Thread(target=lambda: results.append(model(torch.ones(1, 2)))))
    trace(model)
    assert [y.tolist() for y in results] == [[[3.0, 3.0]]]
