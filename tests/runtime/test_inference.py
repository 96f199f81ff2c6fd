"""With no gradient to compute, a model and its optimized copy give the plain results."""

import copy

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import ranvier as rv
from ranvier import functional as F, layers as L
from tests.models.common import roughened

SHAPE = 4, 6, 6


def plainly(model, *inputs):
    with nn.modules.module.register_module_forward_hook(lambda *_: None):
        return model(*inputs)


def agrees(model, x):
    before = x.clone()
    for fast in (model.eval(), rv.optimize(model)):
        with torch.no_grad():
            torch.testing.assert_close(fast(x), plainly(model, x), atol=1e-4, rtol=1e-4)
        assert torch.equal(x, before)


def funnel():
    same = {"kernel_size": 3, "padding": "same"}
    wide, narrow = (L.Conv(8, **same), L.MaxPool(2)), (L.Conv(4, **same), L.Conv(4, **same))
    return rv.Sequential(("batch", *SHAPE), *wide, *narrow)


@pytest.mark.parametrize(
    "change",
    [
        lambda conv: setattr(conv, "activation", nn.BatchNorm2d(8)),
        lambda conv: setattr(conv, "activation", lambda x: x - x.mean(0)),
        nn.utils.parametrizations.spectral_norm,
    ],
)
@pytest.mark.parametrize("has_run", [False, True])
def test_a_layer_that_mixes_samples_or_keeps_state_runs_once_on_all(change, has_run):
    model, x = funnel(), torch.randn(6, *SHAPE)
    if has_run:
        with torch.no_grad():
            model(x)
    change(model.conv_0)
    roughened(model)
    twin = copy.deepcopy(model)
    with torch.no_grad():
        torch.testing.assert_close(model(x), plainly(twin, x), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=1e-5, rtol=1e-5)


@settings(max_examples=120)
@given(
    st.lists(st.tuples(*[st.integers(0, 11)] * 3), min_size=3, max_size=10),
    st.integers(0, 11),
    st.sampled_from([1, 2, 5]),
    st.sampled_from([torch.contiguous_format, torch.channels_last]),
)
def test_any_wiring_agrees(calls, extra_output, batch, layout):
    shared = L.Conv(4, 1)
    choices = [
        lambda a, b: L.Conv(4, 1)(a),
        lambda a, b: L.Conv(4, 3, padding="same", activation="relu")(a),
        lambda a, b: L.Conv(4, 1)(L.Conv(8, 1, activation="tanh")(a)),
        lambda a, b: L.Conv(4, 1)(a) + b,
        lambda a, b: (L.Conv(4, 1, bias=False)(L.Conv(2, 1)(a)) + a).relu(),
        lambda a, b: L.Conv(4, 1)(a) + a,
        lambda a, b: shared(b) + a,
        lambda a, b: L.MaxPool(3, stride=1, padding=1)(a),
        lambda a, b: L.ConvTranspose(4, 2, stride=2)(L.AvgPool(2)(a)),
        lambda a, b: a[:, :],
        lambda a, b: L.Activation("linear")(a),
        lambda a, b: a - b.mean(0),
    ]
    values = [rv.Input(("batch", *SHAPE))]
    for choice, a, b in calls:
        values.append(choices[choice](values[-1 - a // 4 % len(values)], values[b % len(values)]))
    model = rv.Model(values[0], (values[-1], values[-1 - extra_output % len(values)]))
    agrees(roughened(model), torch.randn(batch, *SHAPE).to(memory_format=layout))


def bottleneck(x):
    return F.relu(L.Conv(4, 1)(L.Conv(2, 1, activation="relu")(x)) + x)


@pytest.mark.parametrize("also", [lambda y: (), lambda y: y, torch.detach])
def test_a_residual_that_something_else_reads_is_left_as_it_was(also):
    x = rv.Input(("batch", *SHAPE))
    y = L.Conv(4, 3, padding="same")(x)
    agrees(roughened(rv.Model(x, (also(y), bottleneck(y)))), torch.randn(1, *SHAPE))


class Clearing(rv.Layer):
    def forward(self, x):
        x[:, 0] = 0
        return x


@pytest.mark.parametrize("view", [L.Activation(None), L.Dropout(0.0), torch.detach, lambda y: y[:]])
@pytest.mark.parametrize("nested", [False, True])
def test_a_write_in_place_reaches_every_view(view, nested):
    x = rv.Input(("batch", *SHAPE))
    y = L.Conv(4, 1)(x)
    alias = view(y)
    model = rv.Model(x, [L.Conv(4, 1)(y), Clearing()(alias) + y])
    agrees(rv.Model(x, model(x)) if nested else model, torch.randn(2, *SHAPE))


def test_the_input_of_a_frozen_model_still_gets_its_gradient():
    x = rv.Input(("batch", *SHAPE))
    model = roughened(rv.Model(x, bottleneck(bottleneck(L.Conv(4, 1, activation="tanh")(x)))))
    data = torch.randn(5, *SHAPE, requires_grad=True)
    outputs = checkpoint(rv.optimize(model), data, use_reentrant=False), plainly(model, data)
    gradients = [torch.autograd.grad(y.square().sum(), data) for y in outputs]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_nan_is_not_rectified_away():
    x = rv.Input(("batch", *SHAPE))
    fast = rv.optimize(rv.Model(x, bottleneck(L.Conv(4, 1, activation="relu")(x))))
    assert fast(torch.full((3, *SHAPE), torch.nan)).isnan().all()


@pytest.mark.parametrize("channels", ["first", "last"])
@pytest.mark.parametrize("shape", [(5, 4, 40), (5, 4, 6, 6), (5, 4, 4, 4, 4), (0, 4, 6, 6)])
def test_every_rank_and_channel_order_agrees(shape, channels):
    layers = [
        L.Conv(8, 1, activation="relu", channels=channels),
        L.MaxPool(2, stride=1, channels=channels),
        L.Conv(6, 2, padding="causal", channels=channels),
        L.AvgPool(2, padding="same", channels=channels),
    ]
    agrees(roughened(rv.Sequential(("batch", *shape[1:]), *layers)), torch.randn(shape))
