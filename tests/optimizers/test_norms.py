"""Norms are right at any magnitude. The oracles are `math.hypot` and float64."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ranvier import functional as F, optimizers as O

from .table import drive, leaves, random_tree, trainable

SHAPES = {"weight": (6, 4), "bias": (37,), "gain": (), "empty": (0, 2)}
SIZES = [1e-35, 1e-25, 1e-5, 1.0, 1e15, 1e20, 1e30, 3e38]


def gradients_of(size, dtype=torch.float32):
    def draw(x):
        return (x.sign() * (0.5 + torch.rand_like(x) / 2) * size).to(dtype)

    return F.deep_new(random_tree(torch.float64, SHAPES), draw)


def length(*tensors):
    return math.hypot(*[value for x in tensors for value in x.flatten().tolist()])


def pure(tx, gradients, params=None):
    return tx.update(gradients, tx.init(gradients), params)[0]


def in_place(tx, gradients):
    params = trainable(F.zeros_like(gradients))
    return drive(O.as_optimizer(tx, params), params, [gradients])


def assert_scaled(actual, gradients, factor_of):
    expected = F.deep_new(gradients, lambda g: (g.double() * factor_of(g)).to(g.dtype))
    assert_close(actual, expected, rtol=2e-6, atol=0)


@pytest.mark.parametrize("run", [pure, in_place])
@pytest.mark.parametrize("limit", [1e-30, 2.0, 1e25])
@pytest.mark.parametrize("size", SIZES)
def test_clipping_keeps_the_direction(size, limit, run):
    gradients = gradients_of(size)
    joint = min(1, limit / length(*leaves(gradients)))
    assert_scaled(run(O.clip_by_global_norm(limit), gradients), gradients, lambda g: joint)
    assert_scaled(
        run(O.clip_by_block_rms(limit), gradients),
        gradients,
        lambda g: min(1, limit * g.numel() ** 0.5 / (length(g) or 1)),
    )


@pytest.mark.parametrize("run", [pure, in_place])
@pytest.mark.parametrize(("size", "limit"), [(1e200, 1.0), (1e-200, 1e-210)])
def test_clipping_covers_the_range_of_float64(size, limit, run):
    gradients = gradients_of(size, torch.float64)
    factor = limit / length(*leaves(gradients))
    assert_scaled(run(O.clip_by_global_norm(limit), gradients), gradients, lambda g: factor)


@pytest.mark.parametrize("run", [pure, in_place])
def test_clipping_joins_leaves_of_different_dtypes_and_sizes(run):
    gradients = {"a": torch.tensor([3e30, 0]), "b": torch.tensor([4e30, 1e25], dtype=torch.float64)}
    assert_scaled(run(O.clip_by_global_norm(5.0), gradients), gradients, lambda g: 1e-30)


@pytest.mark.parametrize("run", [pure, in_place])
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_clipping_hides_no_bad_gradient(bad, run):
    gradients = {"a": torch.tensor([bad, 1.0]), "b": torch.ones(2)}
    twin = trainable(gradients)
    for name, param in twin.items():
        param.grad = gradients[name].clone()
    nn.utils.clip_grad_norm_(twin.values(), 1.0)
    expected = {name: param.grad for name, param in twin.items()}
    assert_close(run(O.clip_by_global_norm(1.0), gradients), expected, equal_nan=True)


@pytest.mark.parametrize("run", [pure, in_place])
@pytest.mark.parametrize("shape", [(2**22,), (1, 2**11, 2**11)])
def test_the_norm_of_many_equal_values_does_not_drift(shape, run):
    clipped = run(O.clip_by_global_norm(1.0), {"w": torch.full(shape, 0.1)})["w"]
    assert clipped.flatten()[0].item() == pytest.approx(2**-11, rel=5e-5)


def test_clipping_reads_no_value_from_an_accelerator():
    gradients = {"w": torch.ones(3, device="meta")}
    assert in_place(O.clip_by_global_norm(1.0), gradients)["w"].is_meta


@pytest.mark.parametrize("of_param", [1e-25, 1.0, 1e25])
@pytest.mark.parametrize("size", SIZES)
def test_the_trust_ratio_gives_an_update_its_parameters_norm(size, of_param):
    gradient, param = gradients_of(size)["bias"], gradients_of(of_param)["bias"]
    updates = pure(O.scale_by_trust_ratio(), gradient, param)
    assert_scaled(updates, gradient, lambda g: length(param) / length(g))


@pytest.mark.parametrize("size", SIZES)
def test_a_parameters_root_mean_square(size):
    param = gradients_of(size)["bias"]
    updates = pure(O.scale_by_param_block_rms(0.0), torch.ones(37), param)
    assert_scaled(updates, torch.ones(37), lambda g: length(param) / 37**0.5)


def assert_as_in_float64(tx, gradient):
    param = torch.randn_like(gradient)
    expected = pure(tx, gradient.double(), param.double())
    error = (pure(tx, gradient, param) - expected).abs().max()
    assert error < 1e-4 * expected.abs().max()


@pytest.mark.parametrize("preconditioning", ["frobenius", "spectral", "aol", "schatten"])
@pytest.mark.parametrize(("size", "eps"), [(1e-25, 0.0), (1e-25, 1e-8), (1e12, 1e-8), (1e35, 1e-8)])
def test_muon_is_as_in_float64(size, eps, preconditioning):
    tx = O.scale_by_muon(eps=eps, preconditioning=preconditioning)
    assert_as_in_float64(tx, gradients_of(size)["weight"])


@pytest.mark.parametrize("name", ["adam", "nadam", "adabelief", "yogi", "lamb", "lars", "adamax"])
def test_a_gradient_whose_square_overflows_still_moves_its_parameter(name):
    assert_as_in_float64(getattr(O, name)(0.1), gradients_of(4e20)["weight"])


@pytest.mark.parametrize("size", [1e-20, 1e19])
def test_adafactor_is_as_in_float64(size):
    assert_as_in_float64(O.adafactor(0.1, 4), gradients_of(size)["weight"])


def test_lion_does_not_hide_a_nan():
    updates = pure(O.scale_by_lion(), torch.tensor([math.nan, -2.0, 0.0]))
    np.testing.assert_array_equal(updates, [math.nan, -1, 0])
