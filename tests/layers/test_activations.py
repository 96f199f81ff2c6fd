import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L
from ranvier.functional.activations import ACTIVATIONS


def elu(x, alpha=1.0):
    return np.where(x > 0, x, alpha * np.expm1(x))


FORMULAS = [
    ("celu", {}, elu),
    ("celu", {"alpha": 2.0}, lambda x: 2 * elu(x / 2)),
    ("elu", {}, elu),
    ("elu", {"alpha": 2.0}, lambda x: elu(x, 2)),
    ("exp", {}, np.exp),
    ("gelu", {}, lambda x: x * stats.norm.cdf(x)),
    ("gelu_tanh", {}, lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))),
    ("hard_sigmoid", {}, lambda x: np.clip(x / 6 + 0.5, 0, 1)),
    ("hard_silu", {}, lambda x: x * np.clip(x / 6 + 0.5, 0, 1)),
    ("hard_tanh", {}, lambda x: np.clip(x, -1, 1)),
    ("leaky_relu", {}, lambda x: np.maximum(x, x / 100)),
    ("linear", {}, lambda x: x),
    ("log_sigmoid", {}, special.log_expit),
    ("log_softmax", {}, lambda x: special.log_softmax(x, -1)),
    ("mish", {}, lambda x: x * np.tanh(np.logaddexp(0, x))),
    ("relu", {}, lambda x: np.maximum(x, 0)),
    ("relu6", {}, lambda x: np.clip(x, 0, 6)),
    ("selu", {}, lambda x: 1.0507009873554805 * elu(x, 1.6732632423543772)),
    ("sigmoid", {}, special.expit),
    ("silu", {}, lambda x: x * special.expit(x)),
    ("softmax", {}, lambda x: special.softmax(x, -1)),
    ("softmax", {"dim": 0}, lambda x: special.softmax(x, 0)),
    ("softplus", {}, lambda x: np.logaddexp(0, x)),
    ("softsign", {}, lambda x: x / (1 + abs(x))),
    ("tanh", {}, np.tanh),
]


def test_every_activation_has_a_formula():
    assert {name for name, _, _ in FORMULAS} == set(ACTIVATIONS)


@pytest.mark.parametrize(("name", "options", "formula"), FORMULAS, ids=[r[0] for r in FORMULAS])
def test_values_and_slopes_follow_the_formula(name, options, formula):
    points = np.array(
        [[-30, -6.5, -3.1, -2.9, -1.1, -0.9, -0.01], [0.01, 0.9, 1.1, 2.9, 3.1, 6.5, 30]]
    )
    x = torch.tensor(points, requires_grad=True)
    y = L.Activation(name, **options)(x)
    assert_close(y, torch.tensor(formula(points)))

    mix, nudges = torch.randn_like(x), 1e-6 * np.eye(x.numel()).reshape(-1, *x.shape)
    changes = np.array([formula(points + nudge) - formula(points - nudge) for nudge in nudges])
    expected = (torch.tensor(changes) / 2e-6 * mix).sum((1, 2)).view_as(x)
    assert_close(torch.autograd.grad(y, x, mix)[0], expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("name", sorted(set(ACTIVATIONS) - {"exp"}))
def test_large_inputs_do_not_overflow(name):
    x = torch.tensor([-1e4, 1e4], requires_grad=True)
    y = L.Activation(name)(x)
    assert y.isfinite().all()
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


@pytest.mark.parametrize(
    "run",
    [
        lambda: L.Dense(1, activation="softmax")(rv.Input("batch 4")),
        lambda: L.Conv(1, 1, activation="log_softmax")(rv.Input("batch 4 8 8")),
        lambda: F.softmax(torch.ones(3, 1)),
    ],
)
def test_softmax_over_one_unit_suggests_sigmoid(run):
    with pytest.raises(rv.ShapeError, match="use sigmoid"):
        run()


def test_a_misspelt_name_or_option_gets_the_right_one():
    with pytest.raises(ValueError, match="did you mean 'hard_silu'"):
        L.Activation("hardsilu")
    with pytest.raises(TypeError, match="negative_slope"):
        L.Activation("leaky_relu", alpha=0.1)


def test_prelu_as_an_activation_is_trained_with_its_layer():
    model = rv.Sequential("batch 4", L.Dense(3, activation=L.PReLU(channels="last"), name="fc"))
    assert_close(model.state_dict()["fc.activation.weight"], torch.full((3,), 0.25))
