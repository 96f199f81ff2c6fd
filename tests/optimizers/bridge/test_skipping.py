"""A step that is skipped on the device leaves what not taking it would."""

from functools import partial, wraps

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode

from ranvier import functional as F, optimizers
from ranvier.optimizers.bridge.skipping import TransformationSkipper
from ranvier.optimizers.bridge.torch_skipping import TorchSkipper

from ..table import ROWS, each, leaves, random_tree, trainable

# These hold a function of the user's, which must not be given a gradient that is not finite.
OPAQUE = ("stateless", "stateless_with_tree_map")


def flat(tree):
    return {".".join(path): leaf for path, leaf in F.deep_flatten(tree)[0].items()}


def state_after(make, skips, *, final, on_device, read=0):
    torch.manual_seed(0)
    params = list(flat(trainable(random_tree())).values())
    optimizer = make(params)
    kind = TransformationSkipper if hasattr(optimizer, "transformation") else TorchSkipper
    skipper = kind(optimizer, final=final)
    for index, skip in enumerate(skips):
        for param, gradient in zip(params, leaves(random_tree()), strict=True):
            param.grad = gradient * (torch.nan if skip else 1)
        params[0].grad = None if index == 2 else params[0].grad
        if on_device and index >= read:
            if not skipper.step(torch.tensor(bool(skip))):
                return None
        elif not skip:
            optimizer.step()
    skipper.settle(skips[read:])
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
        assert TransformationSkipper(optimizer, final=True).step(torch.tensor(False)) is expected


def test_a_step_of_the_users_is_found_behind_injected_hyperparameters():
    own = optimizers.inject_hyperparams(lambda size: optimizers.stateless(lambda x, _: x))(1.0)
    optimizer = optimizers.as_optimizer(own, trainable([torch.ones(2)]))
    assert not TransformationSkipper(optimizer, final=True).step(torch.tensor(False))


TORCH = "ASGD Adadelta Adafactor Adagrad Adamax NAdam RAdam RMSprop Rprop"
UNDONE = {name: getattr(torch.optim, name) for name in TORCH.split()} | {
    "foreach": partial(torch.optim.AdamW, foreach=True),
    "loop": partial(torch.optim.SGD, momentum=0.9, foreach=False),
}
FUSED = {
    "adam": partial(torch.optim.Adam, weight_decay=0.1),
    "amsgrad": partial(torch.optim.AdamW, amsgrad=True, maximize=True),
    "sgd": partial(torch.optim.SGD, lr=0.1),
    "nesterov": partial(torch.optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    "dampened": partial(torch.optim.SGD, lr=0.1, momentum=0.9, dampening=0.5),
}


@pytest.mark.parametrize("name", UNDONE)
def test_a_torch_optimizers_skipped_steps_are_undone_exactly(name):
    run = partial(state_after, UNDONE[name], [0, 0, 0, 1, 1], final=True, read=1)
    torch.testing.assert_close(run(on_device=True), run(on_device=False), rtol=0, atol=0)
    assert state_after(UNDONE[name], [0, 1, 0], final=False, on_device=True, read=1) is None


@pytest.mark.parametrize("name", FUSED)
def test_sgd_and_adam_skip_any_steps_and_keep_their_options(name):
    run = partial(state_after, FUSED[name], [0, 1, 0, 0, 1, 1, 0], final=False, read=1)
    torch.testing.assert_close(run(on_device=True), run(on_device=False))


def stepped(param, gradient, make=torch.optim.AdamW, *, on_device):
    param = param.clone().requires_grad_()
    optimizer, param.grad = make([param], 0.1), gradient
    optimizer.step()
    if not on_device:
        optimizer.step()
    elif not TorchSkipper(optimizer, final=True).step(torch.tensor(False)):
        return None
    return param


@pytest.mark.parametrize(
    ("param", "gradient"),
    [
        (torch.ones(3, 4), torch.arange(-6.0, 6).view(4, 3).T),
        (torch.ones(4).bfloat16(), torch.arange(4).bfloat16()),
        (torch.ones(4).half(), torch.arange(1, 5).half()),
        (torch.ones(4).cfloat(), torch.arange(4) * (1 + 1j)),
    ],
    ids=["strides", "bfloat16", "float16", "complex"],
)
def test_the_fused_kernel_is_not_chosen_where_it_is_wrong(param, gradient):
    results = (stepped(param, gradient, on_device=x) for x in (True, False))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_a_subclass_and_a_large_state_wait_for_the_flag():
    class Own(torch.optim.AdamW):
        pass

    assert stepped(torch.ones(2), torch.ones(2), Own, on_device=True) is None
    large = torch.ones(2**23 + 1)
    assert stepped(large, large, torch.optim.RMSprop, on_device=True) is None


def after_one_step(make):
    param = torch.ones(2, requires_grad=True)
    optimizer, param.grad = make([param]), torch.ones(2)
    optimizer.step()
    return param, optimizer, TorchSkipper(optimizer, final=True)


def test_no_hook_or_wrapper_of_the_users_sees_a_skipped_step():
    _, optimizer, skipper = after_one_step(torch.optim.RMSprop)
    torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    assert skipper.step(torch.tensor(False))
    with register_optimizer_step_post_hook(lambda *_: None):
        assert not skipper.step(torch.tensor(True))
    optimizer.step = wraps(optimizer.step)(lambda: None)
    assert not skipper.step(torch.tensor(True))


def test_a_skipped_step_that_is_interrupted_is_still_undone():
    class Interrupt(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            if func is torch.Tensor.addcdiv_:
                raise KeyboardInterrupt
            return result

    param, _, skipper = after_one_step(torch.optim.RMSprop)
    before = param.detach().clone()
    with pytest.raises(KeyboardInterrupt), Interrupt():
        skipper.step(torch.tensor(True))
    assert torch.equal(param, before)


def test_state_may_be_cleared_before_the_flags_are_read():
    param, optimizer, skipper = after_one_step(torch.optim.AdamW)
    version = param._version
    assert skipper.step(torch.tensor(False)) and param._version > version
    optimizer.state[param].clear()
    assert not skipper.step(torch.tensor(False))
    skipper.settle([False])
    assert optimizer.state[param] == {}


def test_a_momentum_of_none_is_no_state():
    param, optimizer, skipper = after_one_step(partial(torch.optim.SGD, momentum=0.9))
    optimizer.state[param]["momentum_buffer"] = None
    assert not skipper.step(torch.tensor(True))


def test_a_learning_rate_that_is_a_tensor_is_set_back_in_place():
    rate = torch.tensor(0.5)
    _, optimizer, skipper = after_one_step(partial(torch.optim.SGD, lr=rate))
    skipper.step(torch.tensor(True))
    rate /= 2
    skipper.settle([True])
    assert optimizer.param_groups[0]["lr"] is rate and rate == 0.5
