"""The types, chaining, stateless steps and `apply_updates`."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import ranvier as rv
from ranvier import optimizers as O

from .table import random_tree


def test_a_transformation_is_a_pair_and_empty_states_are_equal():
    init, update = O.GradientTransformation(lambda p: O.EmptyState(), lambda u, s, p=None: (u, s))
    assert update(3, init(None)) == (3, O.EmptyState())
    assert issubclass(O.GradientTransformationExtraArgs, O.GradientTransformation)


@pytest.mark.parametrize(
    ("tx", "expected"),
    [
        (O.identity(), 3.0),
        (O.set_to_zero(), 0.0),
        (O.stateless(lambda updates, params: [2 * updates[0]]), 6.0),
        (O.stateless_with_tree_map(lambda update, param: -update if param is None else None), -3.0),
    ],
)
def test_stateless_steps_need_no_params(tx, expected):
    assert isinstance(tx.init(None), O.EmptyState)
    updates, state = tx.update([torch.tensor(3.0)], tx.init(None))
    assert updates == [expected]
    assert isinstance(state, O.EmptyState)


def test_lifting_ignores_extras_and_is_idempotent():
    lifted = O.with_extra_args_support(O.scale(2.0))
    assert isinstance(lifted, O.GradientTransformationExtraArgs)
    assert lifted.update(1.0, lifted.init(None), loss=5)[0] == 2
    assert O.with_extra_args_support(lifted) is lifted


def logger():
    def update(updates, state, params=None, *, log, **others):
        log(updates)
        return updates, state

    return O.GradientTransformationExtraArgs(lambda params: (), update)


@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: tx,
        lambda tx: O.chain(O.identity(), tx),
        lambda tx: O.masked(tx, True),
        lambda tx: O.partition({"all": tx}, "all"),
        lambda tx: O.apply_if_finite(tx, 1),
        lambda tx: O.MultiSteps(tx, 1),
        lambda tx: O.inject_hyperparams(lambda: tx)(),
    ],
)
def test_extras_reach_the_step_that_takes_them(wrap):
    tx, seen = wrap(O.chain(O.scale(2.0), logger(), O.scale(5.0))), []
    updates, _ = tx.update(1.0, tx.init(0.0), log=seen.append, unused=1)
    assert (seen, updates) == ([2], 10)


def test_chain_omits_params_when_there_are_none():
    plain = O.GradientTransformation(lambda params: (), lambda updates, state: (updates + 1, state))
    extra = O.GradientTransformationExtraArgs(lambda params: (), lambda u, s, *, by: (u * by, s))
    tx = O.chain(plain, extra)
    assert tx.update(1, tx.init(None), by=3) == (6, ((), ()))


def test_a_transformation_prints_as_its_call():
    tx = O.chain(O.clip(1.0), O.adam(O.constant_schedule(0.1), eps=0.5))
    assert repr(tx) == (
        "chain(clip(max_delta=1.0), adam(learning_rate=constant_schedule(value=0.1), eps=0.5))"
    )


def test_apply_updates_keeps_dtypes_and_skips_none():
    params = {"half": torch.ones(2).half(), "number": 1, "array": np.ones(2)[::-1], "still": [4.0]}
    updates = {"half": torch.ones(2), "number": -0.5, "array": np.arange(2), "still": None}
    expected = {
        "half": torch.full((2,), 2.0).half(),
        "number": torch.tensor(0.5),
        "array": torch.tensor([1.0, 2.0]).double(),
        "still": [4.0],
    }
    assert_close(O.apply_updates(params, updates), expected)


@pytest.mark.parametrize("selected", [True, False])
def test_a_bare_tensor_can_be_masked(selected):
    tx, param = O.add_decayed_weights(1.0, selected), torch.tensor(2.0)
    assert tx.update(1.0, tx.init(param), param)[0] == (3 if selected else 1)


def test_nothing_is_broadcast():
    params, wrong = {"w": torch.ones(3)}, {"w": torch.ones(3, 1)}
    message = r"the update at \['w'\] has shape \(3, 1\), but its \w+ has shape \(3,\)"
    with pytest.raises(rv.ShapeError, match=f"apply_updates: {message}"):
        O.apply_updates(params, wrong)
    for tx in (O.adam(1.0), O.scale_by_lion(), O.add_decayed_weights(), O.MultiSteps(O.sgd(1), 2)):
        with pytest.raises(rv.ShapeError, match=message):
            tx.update(wrong, tx.init(params), params)


def test_states_can_be_batched_with_vmap():
    tx = O.apply_if_finite(O.MultiSteps(O.adamw(0.1), 1), 1)
    params, gradients = torch.randn(3, 4), torch.randn(3, 4)
    gradients[1, 0] = torch.nan

    def step(gradient, param):
        return tx.update(gradient, tx.init(param), param)[0]

    assert_close(
        torch.vmap(step)(gradients, params), torch.stack(list(map(step, gradients, params)))
    )


def swapped_arguments():
    tx, params = O.adam(0.1), random_tree()
    tx.update(params, params, tx.init(params))


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (
            lambda: O.adam(0.1, b2=1.0),
            ValueError,
            "adam: b2 must be at least 0 and below 1, got 1.0",
        ),
        (lambda: O.sgd(float("nan")), ValueError, "sgd: learning_rate must be finite"),
        (lambda: O.sgd("1e-3"), TypeError, "learning_rate must be a number, got str"),
        (lambda: O.adam(0.1, (0.9, 0.99)), TypeError, "b1 must be a number, got tuple"),
        (lambda: O.adam(torch.nn.Linear(1, 1).parameters()), TypeError, "go to as_optimizer"),
        (lambda: O.adam(torch.nn.Linear(1, 1)), TypeError, "go to as_optimizer"),
        (lambda: O.clip_by_global_norm(0), ValueError, "max_norm must be above 0"),
        (lambda: O.chain(O.centralize), TypeError, r"call it first, as in centralize\(...\)"),
        (lambda: O.chain([O.identity()]), TypeError, r"chain\(\*steps\)"),
        (lambda: O.adam(0.1).init(torch.nn.Linear(1, 1)), TypeError, "not on Linear"),
        (lambda: O.adam(0.1).init(torch.ones(1) * 1j), TypeError, "real leaves, not complex64"),
        (
            lambda: O.trace(0.1).update([1, 2], O.trace(0.1).init([1])),
            ValueError,
            r"at \[1\] was not",
        ),
        (lambda: O.apply_updates({"a": 1}, {"b": 1}), ValueError, "only the first has 'a'"),
        (swapped_arguments, ValueError, r"update\(updates, state, params\)"),
        (lambda: O.MultiSteps(O.sgd(1), 0), ValueError, "1 or more"),
        (lambda: O.scale_by_lion(mode="smoth"), ValueError, "did you mean 'smooth'"),
        (lambda: O.muon(1, (1, 2)), ValueError, "three numbers"),
        (
            lambda: O.scale_by_shape().update(torch.ones(3), None),
            rv.ShapeError,
            "expected a matrix",
        ),
        (lambda: O.inject_hyperparams(O.adam, "esp"), ValueError, "did you mean 'eps'"),
        (lambda: O.join_schedules([O.constant_schedule(1)], [3]), ValueError, "need 0 boundaries"),
        (lambda: O.warmup_cosine_decay_schedule(0, 1, 9, 9), ValueError, "includes the warm-up"),
        (lambda: O.linear_onecycle_schedule(10, 1, 0.9, 0.5), ValueError, "follow each other"),
        (lambda: O.linear_schedule(1, 0, -5), ValueError, "transition_steps must be at least 0"),
    ],
)
def test_mistakes_are_named(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_apply_updates_loses_no_digits():
    params = [torch.tensor(2**24 + 1), torch.zeros((), dtype=torch.float64)]
    moved = O.apply_updates(params, [torch.tensor(2), 0.1])
    assert [x.item() for x in moved] == [2**24 + 3, 0.1]


def test_numpys_numbers_and_dtypes_serve_as_arguments():
    assert (
        O.MultiSteps(O.sgd(1.0), np.int64(2), True, None, "float64").init(0.0).acc_grads.dtype
        == torch.float64
    )
    assert O.add_noise(1.0, 0.5, np.int64(3)).init(0.0).rng_key == 3
    assert O.inject_hyperparams(O.sgd)(np.float32(0.5)).init(0.0).hyperparams == {
        "learning_rate": 0.5
    }
    assert O.scale_by_adam(mu_dtype="bfloat16").init(0.0).mu.dtype == torch.bfloat16


def test_joining_numbers_names_constant_schedule():
    with pytest.raises(TypeError, match="got 0.1; use constant_schedule"):
        O.join_schedules([0.1, O.constant_schedule(1.0)], [2])


def test_a_masked_step_may_not_invent_updates():
    tx = O.masked(O.stateless(lambda updates, params: {"other": 1.0}), True)
    with pytest.raises(ValueError, match=r"returned an update at \['other'\]"):
        tx.update({"w": 1.0}, tx.init({"w": 1.0}))
