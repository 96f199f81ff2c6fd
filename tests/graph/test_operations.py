"""Operators, methods and torch functions on symbols, against the same calls on tensors."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.nn import functional as T

import ranvier as rv
from ranvier import functional as F, layers as L
from ranvier.graph import inference
from ranvier.shapes.dims import evaluate

TABLE = torch.arange(24.0).view(6, 4)

# x is (b, t, 4) and i is (b, t) of integers below 4.
DIRECT = [
    lambda x, i: (x + i[..., None], 2 - x, x / 2, 2**x, x // 2, -x % 3, abs(x), i / 2, i * 1.5),
    lambda x, i: (x > 0, x == x, (x < 0) & (x != 1), ~(i >= 1) | (i <= 0), x > 1),
    lambda x, i: (TABLE[0] * x, TABLE[0] - x, x @ TABLE.T, TABLE @ x.mT, x @ TABLE[0], TABLE[i]),
    lambda x, i: (torch.sin(x), x.clamp(min=0), T.gelu(x), T.relu(x), x.double(), x.to(i.dtype)),
    lambda x, i: (i.to(x), i.type_as(x), i.to(x.device, x.dtype), x.contiguous(), x.detach()),
    lambda x, i: (torch.where(x > 0, x, 0.0), x.masked_fill(i[..., None] == 0, -1), x.tril(1)),
    lambda x, i: (x.sum(), x.mean(1), x.amax((0, -1), keepdim=True), x.argmax(-1), (i > 0).sum(1)),
    lambda x, i: (x.max(1).values, x.min(dim=2)[1], x.max(), torch.max(x, -x), x.sum(axis=1)),
    lambda x, i: (x.var(-1), x.std(2, keepdim=True), x.softmax(1), T.log_softmax(x, dim=-1)),
    lambda x, i: (
        x.reshape(-1, 2),
        x.view(x.size(0), -1),
        x.view(*x.shape[:2], 2, 2),
        x.flatten(1),
    ),
    lambda x, i: (x.unflatten(-1, (2, -1)), x.permute(2, 0, 1), x.transpose(0, 1), i.T, i.t()),
    lambda x, i: (x.movedim(0, -1), x.unsqueeze(-1).squeeze(3), x.flip(1), x.reshape_as(x.mT)),
    lambda x, i: (
        x[:, :1].expand(-1, x.shape[1], -1),
        i[..., None].expand_as(x),
        i.repeat(2, 1, 3),
    ),
    lambda x, i: (x.repeat_interleave(2, dim=1), torch.cat([x, i[..., None]], -1)),
    lambda x, i: (torch.stack([x, x], 2), x.split(3, -1), x.chunk(3, 2), x.unbind(-1)),
    lambda x, i: x.split([1, x.shape[1] - 1], 1),
    lambda x, i: (x[0], x[:, -1], x[..., None, 1:], x[:, ::2], x[:, 1::2], x[:, :-1], x[:, -1:]),
    lambda x, i: (
        x[:, : x.shape[1] // 2],
        x[:, :, 9:],
        x[:, torch.tensor([0, 0])],
        x[None, ..., 2],
    ),
    lambda x, i: (torch.einsum("btd,bsd->bts", x, x), torch.bmm(x, x.mT), T.linear(x, TABLE)),
    lambda x, i: (torch.einsum(x, [0, 1, 2], x, [0, 3, 2], [1, 3]), torch.einsum(x, [..., 1, 0])),
    lambda x, i: (torch.zeros((x.shape[0], 4)), torch.arange(x.shape[1]), torch.eye(x.shape[1])),
    lambda x, i: (torch.full((x.shape[0],), 2), x.new_ones(x.shape[:1]), torch.ones_like(i)),
    lambda x, i: (x * x.shape[1], x.sum() / x.numel(), x.shape[0] + i),
    lambda x, i: (
        F.logsumexp(x, 1),
        F.l2_normalize(x),
        F.mean_and_variance(x, -1),
        F.zeros_like(x),
    ),
]
TRACED = [
    lambda x, i: (T.pad(x, (1, 1, 2, 0)), T.one_hot(i, 4), x.gather(-1, i[..., None])),
    lambda x, i: (x.topk(2).indices, x.sort(1), torch.linalg.norm(x, dim=1), x.roll(1, 1)),
    lambda x, i: (T.interpolate(x.mT, scale_factor=2), x[:, :, [0, 2]], T.glu(x)),
    lambda x, i: T.scaled_dot_product_attention(x, x, x, is_causal=True),
]


def check_against_tensors(call):
    inputs = rv.Input("b t 4"), rv.Input("b t: int64")
    outputs = call(*inputs)
    model = rv.Model(inputs, outputs)

    @settings(max_examples=6)
    @given(st.integers(1, 5), st.integers(1, 7))
    def at(b, t):
        x, i = torch.randn(b, t, 4), torch.randint(4, (b, t))
        expected = call(x, i)
        torch.testing.assert_close(model(x, i), expected)
        inferred = F.deep_new(outputs, lambda y: [evaluate(n, {"b": b, "t": t}) for n in y.shape])
        assert inferred == F.deep_new(expected, lambda y: list(y.shape))
        assert F.deep_new(outputs, lambda y: y.dtype) == F.deep_new(expected, lambda y: y.dtype)

    at()


@pytest.mark.parametrize("call", DIRECT)
def test_common_operations_have_rules_that_agree_with_torch(call, monkeypatch):
    monkeypatch.setattr(inference, "_fake", lambda *a: pytest.fail(f"no rule for {a[0]}"))
    check_against_tensors(call)


@pytest.mark.parametrize("call", TRACED)
def test_other_operations_are_traced(call):
    check_against_tensors(call)


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda x: x + x.transpose(0, 1), "add: .* axis 0 is b and t"),
        (lambda x: x * x[..., 0], r"paired from the right; index \(b, t\) with \[:, :, None\]"),
        (lambda x: x @ x, r"inner sizes are 4 and t[\s\S]*\.mT"),
        (lambda x: x.view(x.shape[0], 8), "they hold 4\\*b\\*t and 8\\*b elements"),
        (lambda x: x.view(-1, -1), "one -1"),
        (lambda x: list(rv.Input((2**32,))), "over 10,000 parts"),
        (lambda x: x.repeat(-1, 1, 1), "negative size"),
        (lambda x: x.sum(3), "dim 3 is out of range"),
        (lambda x: x.permute(0, 1), "3 axes, but 2"),
        (lambda x: x.permute(0, 1, 1), "an axis twice"),
        (lambda x: x[:, :, 4], "index 4 is out of range"),
        (lambda x: x[0, 0, 0, 0], "too many indices"),
        (lambda x: x.squeeze(), "whether b is 1"),
        (lambda x: x.expand(2, -1, -1), "cannot expand"),
        (lambda x: x.split([1, 2], -1), "add up to 3"),
        (lambda x: torch.cat([x, x[..., :2]], 1), "axis 2 is 4 and 2"),
        (lambda x: torch.stack([x, x[..., :2]]), "cannot stack"),
        (lambda x: torch.einsum("btd,bds->bts", x, x), "'d' is 4 .* but t"),
        (lambda x: x.long().mean(), "floating point"),
        (lambda x: T.softmax(x), "pass dim="),
        (lambda x: x[x.mT > 0], r"a mask of shape \(b, 4, t\) has 4 where axis 1"),
        (lambda x: T.pixel_shuffle(x[None, :, :, :3].permute(1, 3, 2, 0), 2), "pixel_shuffle"),
    ],
)
def test_a_mistake_is_raised_by_the_operation_itself(call, says):
    with pytest.raises(rv.ShapeError, match=says):
        call(rv.Input("b t 4"))


@pytest.mark.parametrize(
    ("call", "says"),
    [
        (lambda x: 1 if x.sum() > 0 else 0, "cannot branch.*torch.where"),
        (lambda x: float(x.sum()), "holds no values"),
        (lambda x: x.sum().item(), "holds no values"),
        (lambda x: x.add_(1), "in place"),
        (lambda x: x.shape[1] % 2 == 0, "not known until the model runs"),
        (lambda x: T.dropout(x, 0.5), "L.Dropout"),
        (lambda x: L.Concatenate(1)(x, x), "pass them as one list"),
        (lambda x: L.Dense(2)([x]), "got a list for one tensor"),
        (lambda x: T.relu(x, inplace=True), "in place"),
        (lambda x: x.__setitem__(0, 1), "in place"),
        (lambda x: list(x), "is one tensor"),
        (lambda x: [*L.GRU(2)(x)], "return_state=True"),
        (lambda x: x.unbind(), "b parts"),
        (lambda x: torch.distributions.Normal(x, 1.0), "randn_like"),
        (lambda x: range(x.shape[1]), "t is not known"),
        (lambda x: x * torch.nn.Parameter(torch.ones(4)), r"L.Parameter\(shape, init\)\(like\)"),
        (lambda x: 2 * torch.nn.Parameter(torch.ones(4)) * x, "L.Parameter"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused(call, says):
    with pytest.raises((TypeError, AttributeError), match=says):
        call(rv.Input("b t 4"))


def test_a_captured_tensor_becomes_a_buffer_of_its_own():
    x, scale = rv.Input("b 2"), torch.tensor([1.0, 2.0])
    model = rv.Model(x, x * scale + scale).double()
    scale.zero_()
    assert list(model.state_dict()) == ["constant_0"]
    assert model(torch.ones(1, 2, dtype=torch.float64)).tolist() == [[2, 4]]


def test_factories_run_each_time_in_the_models_dtype_on_the_inputs_device():
    x, keep = rv.Input("b 4"), rv.Input("b 4: bool")
    noise = torch.randn((x.shape[0], 4))
    model = rv.Model([x, keep], [noise, keep.to(x.dtype), keep.float()]).bfloat16()
    args = torch.ones(3, 4).bfloat16(), torch.ones(3, 4).bool()
    assert [y.dtype for y in model(*args)] == [torch.bfloat16, torch.bfloat16, torch.float32]
    assert not torch.equal(model(*args)[0], model(*args)[0])
    assert model(*(arg.to("meta") for arg in args))[0].is_meta


def test_view_works_whatever_the_strides():
    x = rv.Input("b 2 3")
    data = torch.arange(6.0).view(1, 2, 3)
    assert rv.Model(x, x.mT.view(-1, 6))(data).tolist() == [[0, 3, 1, 4, 2, 5]]


def test_the_error_for_a_residual_says_where_each_size_came_from():
    x = L.MaxPool(2)(L.Conv(32, 3, padding=1)(rv.Input("batch 1 28 28")))
    with pytest.raises(rv.ShapeError) as raised:
        x + L.Conv(16, 3, padding=1)(x)
    line = raised.tb.tb_lineno
    assert str(raised.value).splitlines() == [
        "add: cannot combine (batch, 32, 14, 14) with (batch, 16, 14, 14): axis 1 is 32 and 16",
        f"  32 comes from conv_0, Conv(32, 3, padding=1) at test_operations.py:{line - 2}",
        f"  16 comes from conv_1, Conv(16, 3, padding=1) at test_operations.py:{line}",
        "  hint: give conv_1 32 filters, or project one side with Conv(32, 1)",
    ]
    assert len(raised.traceback) <= 3


def test_a_literal_float32_stays_float32_in_any_model():
    x = rv.Input("b 2")
    exact = x.to(torch.float32).square().sum(-1)
    outputs = exact, x.softmax(-1, dtype=torch.float32), (x.to(torch.float32) / 2).to(x.dtype)
    results = rv.Model(x, outputs).half()(torch.full((1, 2), 300.0).half())
    assert results[0].item() == 180000
    assert [y.dtype for y in results] == [torch.float32, torch.float32, torch.float16]


def test_arguments_are_kept_as_they_were_at_the_call():
    x, scale = rv.Input("b 1"), torch.ones(1)
    features = [x]
    for _ in range(2):
        features.append(torch.cat(features, 1).sum(1, keepdim=True) * scale)
        scale += 1
    y = torch.cat(features, 1)
    features.reverse()
    assert rv.Model(x, y)(torch.ones(1, 1)).tolist() == [[1, 1, 4]]


def test_an_array_is_a_constant_too():
    x = rv.Input("b 2")
    assert rv.Model(x, np.float64(2) * x * np.array([1.0, 2]))(torch.ones(1, 2)).tolist() == [
        [2, 4]
    ]
    with pytest.raises(rv.ShapeError, match="cannot combine"):
        x * np.ones(5)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def test_an_autograd_function_keeps_its_backward_or_is_refused():
    with pytest.raises(TypeError, match=r"L.Lambda\(Reversal.apply\)"):
        Reversal.apply(rv.Input("b"))
    x = torch.ones(1, requires_grad=True)
    rv.Sequential("b", L.Lambda(Reversal.apply))(x).backward()
    assert x.grad == -1
