"""A step that is skipped on the device leaves what not taking it would."""

import pytest
import torch

from ranvier import functional as F, optimizers
from ranvier.optimizers.bridge.skipping import Skipper

from ..table import ROWS, each, leaves, random_tree, trainable

# These hold a function of the user's, which must not be given a gradient that is not finite.
OPAQUE = ("stateless", "stateless_with_tree_map", "inject_hyperparams")


def flat(tree):
    return {".".join(path): leaf for path, leaf in F.deep_flatten(tree)[0].items()}


def state_after(make, skips, *, final, on_device):
    torch.manual_seed(0)
    params = list(flat(trainable(random_tree())).values())
    optimizer = make(params)
    skipper = Skipper(optimizer, final=final)
    for index, skip in enumerate(skips):
        for param, gradient in zip(params, leaves(random_tree()), strict=True):
            param.grad = gradient * (torch.nan if skip else 1)
        params[0].grad = None if index == 2 else params[0].grad
        if on_device and not skipper.can_skip():
            return None
        if on_device:
            skipper.step(torch.tensor(bool(skip)))
        elif not skip:
            optimizer.step()
    skipper.settle(skips)
    return params, optimizer.state_dict()


def fits_any_parameters(row):
    return "'wide'" not in repr(row.make(optimizers))


@each(list(filter(fits_any_parameters, ROWS)))
def test_steps_that_are_skipped_for_good_leave_the_state_from_before(row):
    def make(params):
        return optimizers.as_optimizer(row.make(optimizers), params)

    state = state_after(make, [0, 0, 0, 1, 1], final=True, on_device=True)
    if row.name in OPAQUE or "spectral" in repr(row.make(optimizers)):
        assert state is None
    else:
        expected = state_after(make, [0, 0, 0, 1, 1], final=True, on_device=False)
        torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["sgd", "adamw", "nadam", "lamb", "lars", "rmsprop", "adafactor"])
def test_each_groups_schedule_counts_only_its_own_updates(name):
    def make(params):
        tx = getattr(optimizers, name)(lambda step: 0.1 / (1 + int(step)))
        groups = [{"params": params[:1], "lr_scale": 0.5}, {"params": params[1:]}]
        return optimizers.as_optimizer(tx, groups)

    skips = [1, 0, 0, 1, 1, 0, 1]
    state, expected = (state_after(make, skips, final=False, on_device=x) for x in (True, False))
    torch.testing.assert_close(state, expected)


def test_a_step_of_the_users_is_found_inside_a_wrapper():
    own = optimizers.stateless(lambda updates, params: updates)
    for inner, expected in ((optimizers.identity(), True), (own, False)):
        parts = {"all": optimizers.MultiSteps(optimizers.chain(inner, optimizers.sgd(0.1)), 2)}
        tx = optimizers.partition(parts, "all")
        optimizer = optimizers.as_optimizer(tx, trainable([torch.ones(2)]))
        assert Skipper(optimizer, final=True).can_skip() is expected
