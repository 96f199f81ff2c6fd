"""Values, against torch.optim, NumPy and SciPy where they compute the same thing."""

from functools import partial

import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
from torch import optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

from ranvier import optimizers as O

from .table import drive, leaves, random_tree, train, trainable

TWINS = [
    (O.sgd(0.1), partial(optim.SGD, lr=0.1)),
    (O.sgd(0.1, 0.9), partial(optim.SGD, lr=0.1, momentum=0.9)),
    (O.sgd(0.1, 0.9, True), partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True)),
    (O.adam(0.1), partial(optim.Adam, lr=0.1)),
    (
        O.chain(O.add_decayed_weights(0.2), O.adam(0.1)),
        partial(optim.Adam, lr=0.1, weight_decay=0.2),
    ),
    (O.adamw(0.1, weight_decay=0.2), partial(optim.AdamW, lr=0.1, weight_decay=0.2)),
    (O.adamax(0.1), partial(optim.Adamax, lr=0.1)),
    (O.radam(0.1, eps=0.0), partial(optim.RAdam, lr=0.1, eps=0.0)),
    (O.adadelta(weight_decay=0.2), partial(optim.Adadelta, weight_decay=0.2)),
    (O.adagrad(0.1, eps=0.0), partial(optim.Adagrad, lr=0.1, eps=0, initial_accumulator_value=0.1)),
    (
        O.rmsprop(0.1, 0.99, eps_in_sqrt=False, centered=True, momentum=0.5),
        partial(optim.RMSprop, lr=0.1, centered=True, momentum=0.5),
    ),
]


@pytest.mark.parametrize(("tx", "twin"), TWINS, ids=[repr(tx) for tx, _ in TWINS])
def test_optimizer_matches_torch(tx, twin):
    start, *gradients = (random_tree(torch.float64) for _ in range(13))
    params = trainable(start)
    assert_close(train(tx, start, gradients), drive(twin(leaves(params)), params, gradients))


@pytest.mark.parametrize(
    ("schedule", "twin"),
    [
        (O.linear_schedule(1.0, 0.2, 10), lambda o: lr_scheduler.LinearLR(o, 1.0, 0.2, 10)),
        (O.polynomial_schedule(1.0, 0.0, 3, 10), lambda o: lr_scheduler.PolynomialLR(o, 10, 3)),
        (O.exponential_decay(1.0, 1, 0.9), lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        (
            O.exponential_decay(1.0, 4, 0.5, staircase=True),
            lambda o: lr_scheduler.StepLR(o, 4, 0.5),
        ),
        (
            O.cosine_decay_schedule(1.0, 20, 0.1),
            lambda o: lr_scheduler.CosineAnnealingLR(o, 20, 0.1),
        ),
        (
            O.piecewise_constant_schedule(1.0, {3: 0.5, 8: 0.5}),
            lambda o: lr_scheduler.MultiStepLR(o, [3, 8], 0.5),
        ),
        (
            O.cosine_onecycle_schedule(20, 1.0, 0.25),
            lambda o: lr_scheduler.OneCycleLR(o, 1.0, 21, pct_start=6 / 21),
        ),
    ],
)
def test_schedule_matches_torch(schedule, twin):
    optimizer = optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler = twin(optimizer)
    for step in range(20):
        assert schedule(step) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


def test_float16_adam_stays_finite():
    gradient, tx = torch.tensor([0, 0.001], dtype=torch.float16), O.adam(0.5)
    updates, _ = tx.update(gradient, tx.init(gradient))
    assert_close(updates, torch.tensor([0, -0.5], dtype=torch.float16))


def test_float16_clipping_does_not_overflow():
    updates, _ = O.clip_by_global_norm(1.0).update(torch.tensor([300, 400]).half(), O.EmptyState())
    assert_close(updates, torch.tensor([0.6, 0.8]).half())


def test_lamb_and_lars_step_by_a_fraction_of_the_norm():
    param, gradient = torch.randn(5, 3), torch.randn(5, 3)
    for tx, fraction in [(O.lamb(0.1), 0.1), (O.lars(2.0), 0.002)]:
        updates, _ = tx.update(gradient, tx.init(param), param)
        assert_close(updates.norm(), fraction * param.norm())


def test_adafactor_is_exact_for_rank_one_and_keeps_two_vectors():
    gradient, tx = (
        torch.outer(torch.randn(6), torch.randn(4)),
        O.scale_by_factored_rms(True, 0.8, 0, 4),
    )
    updates, state = tx.update(gradient, tx.init(gradient))
    assert_close(updates, gradient.sign())
    assert sum(x.numel() for x in leaves(state[1:])) == 6 + 4


@pytest.mark.parametrize("shape", [(3, 7), (7, 3)])
def test_muon_converges_to_the_polar_factor(shape):
    gradient = torch.randn(shape, dtype=torch.float64)
    tx = O.muon(1.0, ns_coeffs=(1.875, -1.25, 0.375), ns_steps=12)
    updates, _ = tx.update(gradient, tx.init(gradient), gradient)
    widening = np.sqrt(max(1, shape[0] / shape[1]))
    np.testing.assert_allclose(updates, -widening * scipy.linalg.polar(gradient)[0], atol=1e-8)


def test_noise_is_normal_independent_and_fading():
    zeros, draws = {"a": torch.zeros(20_000), "b": torch.zeros(20_000)}, []
    for key in (1, 2, 2**32 + 1):
        tx = O.add_noise(4.0, 2.0, key)
        state = tx.init(zeros)
        for t in (1, 2):
            noise, state = tx.update(zeros, state)
            draws += [leaf.numpy() * t / 2 for leaf in noise.values()]
    assert min(scipy.stats.kstest(draw, "norm").pvalue for draw in draws) > 1e-3
    correlations = np.corrcoef([*draws, np.roll(draws[0], 1)])
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.03
