"""Masks, accumulation, skipping and injected hyperparameters."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ranvier import functional as F, optimizers as O

from .table import MASK, leaves, random_tree, train


def test_masked_keeps_state_only_where_it_applies():
    params = random_tree()
    state = O.masked(O.trace(0.9), MASK).init(params)
    assert [x.shape for x in leaves(state)] == [(3, 5), (2, 4, 3), ()]


def test_masks_nest_and_may_be_functions():
    inner = O.masked(O.scale(0.0), lambda tree: F.deep_new(tree, lambda x: x.ndim > 2))
    tx, ones = O.masked(inner, {**MASK, "conv": True}), F.ones_like(random_tree())
    updates, _ = tx.update(ones, tx.init(ones))
    assert [x.mean().item() for x in leaves(updates)] == [1, 1, 0, 1, 1]


def test_extra_arguments_can_be_masked_too():
    def update(updates, state, params=None, *, other, factor):
        return F.deep_merge(updates, other, lambda a, b: a + factor * b), state

    adding = O.GradientTransformationExtraArgs(lambda params: (), update)
    tx = O.masked(adding, [True, False], mask_compatible_extra_args=True)
    assert tx.update([1, 2], tx.init([0, 0]), other=[10, 20], factor=2)[0] == [21, 2]


@pytest.mark.parametrize(
    ("tx", "error", "message"),
    [
        (O.masked(O.identity(), {"wide": True}), ValueError, r"no entry covers .* \['tall'\]"),
        (O.masked(O.identity(), "wide"), TypeError, "one bool for each parameter, but has str"),
        (O.partition({"fast": O.identity()}, "fats"), ValueError, "did you mean 'fast'"),
    ],
)
def test_a_wrong_mask_is_refused(tx, error, message):
    with pytest.raises(error, match=message):
        tx.init(random_tree())


@pytest.mark.parametrize(
    "place",
    [
        lambda frozen, tx: O.chain(tx, frozen),
        lambda frozen, tx: O.chain(frozen, tx),
        lambda frozen, tx: O.chain(O.chain(frozen, O.clip(1.0)), O.add_noise(1.0, 1.0), tx),
    ],
)
def test_freeze_is_exact_wherever_it_stands(place):
    tx = place(O.freeze(MASK), O.adamw(0.1, weight_decay=0.5))
    params, gradients = random_tree(), [random_tree(), random_tree()]
    gradients[0]["wide"][0, 0] = torch.nan
    after = train(tx, params, gradients)
    assert list(map(torch.equal, leaves(after), leaves(params))) == leaves(MASK)


def test_accumulation_equals_one_large_batch():
    x, y, start = (
        torch.randn(2, 12, 3).double(),
        torch.randn(2, 12).double(),
        torch.randn(3).double(),
    )

    def run(tx, batches):
        weight, state = start, tx.init(start)
        for inputs, targets in batches:
            gradient = 2 * inputs.T @ (inputs @ weight - targets) / len(inputs)
            updates, state = tx.update(gradient, state, weight)
            weight = O.apply_updates(weight, updates)
        return weight

    inner = O.chain(
        O.clip_by_global_norm(1.0), O.adamw(O.linear_schedule(0.1, 0, 3), weight_decay=1)
    )
    small = zip(x.view(6, 4, 3), y.view(6, 4), strict=True)
    assert_close(
        run(O.MultiSteps(inner, 3), small), run(inner, zip(x, y, strict=True)), atol=1e-14, rtol=0
    )


def test_accumulation_keeps_a_gradient_that_the_last_call_lacks():
    early, late = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    optimizer = O.as_optimizer(O.MultiSteps(O.sgd(1.0), 2), [early, late])
    for loss in (4 * early, 6 * late):
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert (early.item(), late.item()) == (-2, -3)


def test_a_skipped_call_is_not_accumulated():
    tx = O.MultiSteps(O.sgd(1.0), 2, should_skip_update_fn=lambda g, step, p: (g > 100, ()))
    state, results = tx.init(0.0), []
    for gradient in (1.0, float("inf"), 3.0):
        update, state = tx.update(gradient, state)
        results.append((update.item(), tx.has_updated(state).item()))
    assert results == [(0, False), (0, False), (-2, True)]


def test_a_step_that_is_not_finite_leaves_no_trace():
    params, good = random_tree(), [random_tree(), random_tree()]
    bad = {**good[0], "gain": torch.tensor(torch.inf)}
    guarded = train(O.apply_if_finite(O.adamw(0.1), 2), params, [good[0], bad, bad, good[1]])
    assert_close(guarded, train(O.adamw(0.1), params, good), rtol=0, atol=0)
    assert train(O.apply_if_finite(O.adamw(0.1), 2), params, [bad] * 3)["gain"].isnan()


def test_injected_hyperparameters_are_scheduled_shown_and_changed():
    tx = O.inject_hyperparams(O.sgd)(1.0, momentum=O.linear_schedule(0.0, 1.0, 2))
    _, state = tx.update(1.0, tx.init(0.0))
    state.hyperparams["learning_rate"] = 10
    update, state = tx.update(1.0, state)
    assert (update, state.hyperparams) == (-15, {"learning_rate": 10, "momentum": 0.5})


@pytest.mark.parametrize("name", ["adafactor", "muon", "noisy_sgd", "lars", "radam", "rmsprop"])
def test_injection_changes_no_result(name):
    factory, params, gradients = getattr(O, name), random_tree(), [random_tree(), random_tree()]
    injected = O.inject_hyperparams(factory)(0.1)
    assert_close(train(injected, params, gradients), train(factory(0.1), params, gradients))


def test_a_hyperparameter_can_be_differentiated():
    rate, gradient = torch.tensor(0.1, requires_grad=True), torch.tensor([3.0, -1.0, 2.0])
    train(O.adam(rate), torch.zeros(3), [gradient]).sum().backward()
    assert_close(rate.grad, -gradient.sign().sum())
