"""`as_optimizer` behaves as torch's optimizers do."""

import copy
import pickle
from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, optimizers as O
from tests.optimizers.table import ROWS, drive, each, plainest, random_tree, train, trainable

SHAPES = {"weight": (3, 4), "bias": (3,), "gain": (3,)}
WRAPPERS = ("chain", "partition", "apply_if_finite", "inject_hyperparams", "MultiSteps")

# One for each kernel, and one that runs purely.
TWINS = pytest.mark.parametrize(
    ("tx", "twin"),
    [
        (O.sgd(0.1), partial(optim.SGD, lr=0.1)),
        (O.adamw(0.1, weight_decay=0.2), partial(optim.AdamW, lr=0.1, weight_decay=0.2)),
        (O.adamax(0.1), partial(optim.Adamax, lr=0.1)),
    ],
)


def trees(count):
    return [random_tree(torch.float64, SHAPES) for _ in range(count)]


@TWINS
def test_parameters_without_a_gradient_are_skipped_as_in_torch(tx, twin):
    start, *gradients = trees(9)
    for step, gradient in enumerate(gradients):
        gradient.update({"bias": None} if step % 2 else {}, **{"gain": None} if step < 5 else {})
    ours, theirs = trainable(start), trainable(start)
    ours["gain"].requires_grad_(False)
    optimizer = O.as_optimizer(tx, ours)

    drive(optimizer, ours, gradients[:5])
    assert ours["gain"] not in optimizer.state
    ours["gain"].requires_grad_(True)
    drive(optimizer, ours, gradients[5:])

    assert_close(ours, drive(twin(theirs.values()), theirs, gradients))


@TWINS
@pytest.mark.parametrize(
    "make_scheduler",
    [
        partial(lr_scheduler.StepLR, step_size=2),
        partial(lr_scheduler.LambdaLR, lr_lambda=lambda step: step / 4),
        partial(lr_scheduler.OneCycleLR, max_lr=0.3, total_steps=10),
    ],
)
def test_torch_schedulers_work(tx, twin, make_scheduler):
    start, *gradients = trees(8)
    ours, theirs = trainable(start), trainable(start)
    for optimizer, params in [(O.as_optimizer(tx, ours), ours), (twin(theirs.values()), theirs)]:
        drive(optimizer, params, gradients, make_scheduler(optimizer))
    assert_close(ours, theirs)


@TWINS
def test_groups_have_their_own_rates_but_one_global_norm(tx, twin):
    def groups(params):
        return [
            {"params": [params["weight"]], "lr": 0.01},
            {"params": [params["bias"], params["gain"]]},
        ]

    start, *gradients = trees(4)
    ours, theirs = trainable(start), trainable(start)
    peer = twin(groups(theirs))
    peer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(theirs.values(), 1.0) and None)
    drive(O.as_optimizer(O.chain(O.clip_by_global_norm(1.0), tx), groups(ours)), ours, gradients)
    assert_close(ours, drive(peer, theirs, gradients), atol=1e-6, rtol=0)


@each([row for row in plainest(ROWS) if row.descends and row.name not in WRAPPERS])
def test_a_named_optimizer_shows_its_rate_and_follows_a_change(row):
    factory, (start, *gradients) = getattr(O, row.name), trees(3)
    params = trainable(start)
    optimizer = O.as_optimizer(factory(0.25), params)
    assert optimizer.param_groups[0]["lr"] == 0.25
    optimizer.param_groups[0]["lr"] = 0.125
    assert_close(drive(optimizer, params, gradients), train(factory(0.125), start, gradients))


def test_hyperparameters_have_torchs_names():
    group = O.as_optimizer(O.adamw(0.1, 0.8, 0.9, weight_decay=0.2), nn.Linear(1, 1)).param_groups[
        0
    ]
    assert group.items() >= {"betas": (0.8, 0.9), "eps": 1e-8, "weight_decay": 0.2}.items()


@pytest.mark.parametrize("tx", [O.scale(-2.0), O.stateless_with_tree_map(lambda g, p: -2 * g)])
def test_otherwise_lr_is_a_multiplier(tx):
    param = nn.Parameter(torch.zeros(()))
    optimizer = O.as_optimizer(tx, [param])
    assert optimizer.param_groups[0]["lr"] == 1
    drive(optimizer, param, [torch.ones(())] * 2, lr_scheduler.ExponentialLR(optimizer, 0.25))
    assert param == -2.5


def test_a_scheduled_lr_is_shown_and_keeps_a_factor_from_outside():
    param = nn.Parameter(torch.zeros(()))
    optimizer = O.as_optimizer(O.sgd(O.linear_schedule(0.0, 8.0, 8)), [param])
    scheduler, rates = lr_scheduler.MultiStepLR(optimizer, [2], 0.5), []
    for _ in range(5):
        rates.append(optimizer.param_groups[0]["lr"])
        drive(optimizer, param, [torch.ones(())], scheduler)
    assert rates == [0, 1, 1, 1.5, 2]
    assert param == -sum(rates)


def test_a_scheduler_that_would_hold_a_warmup_at_zero_is_refused():
    param = nn.Parameter(torch.zeros(()))
    optimizer = O.as_optimizer(O.sgd(O.linear_schedule(0.0, 8.0, 8)), [param])
    scheduler = lr_scheduler.LambdaLR(optimizer, lambda step: 1.0)
    with pytest.raises(ValueError, match="only one of the two"):
        drive(optimizer, param, [torch.ones(())] * 2, scheduler)


@pytest.mark.parametrize("give", [lambda m: m, lambda m: [*m[0].parameters(), *m[1].parameters()]])
def test_a_tied_parameter_is_updated_once_in_place(give):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    weight = model[1].weight = model[0].weight
    before, address = weight.detach().clone(), weight.data_ptr()
    model(torch.ones(2)).sum().backward()
    O.as_optimizer(O.sgd(0.5), give(model)).step()
    assert_close(weight.data, before - 0.5 * weight.grad)
    assert weight.data_ptr() == address


def test_a_closure_runs_with_gradients_and_extras_reach_the_chain():
    def update(updates, state, params, *, factor):
        return F.deep_new(updates, lambda g: factor * g), state

    param = nn.Parameter(torch.tensor(3.0))
    optimizer = O.as_optimizer(O.GradientTransformationExtraArgs(lambda p: (), update), [param])

    def closure():
        loss = param**2
        loss.backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure, factor=-0.25) == 9
    assert param == 1.5
    optimizer.zero_grad()
    assert param.grad is None


def test_grad_scaler_unscales_and_skips():
    param, scaler = nn.Parameter(torch.zeros(())), torch.amp.GradScaler("cpu")
    optimizer = O.as_optimizer(O.sgd(1.0, 0.5), [param])
    for slope in (2.0, float("inf"), 4.0):
        optimizer.zero_grad()
        scaler.scale(slope * param).backward()
        scaler.step(optimizer)
        scaler.update()
    assert param == -2 - (4 + 0.5 * 2)


def test_sparse_gradients_work():
    table = nn.Embedding(4, 2, sparse=True)
    before = table.weight.detach().clone()
    table(torch.tensor([1, 1])).sum().backward()
    O.as_optimizer(O.sgd(1.0), table).step()
    assert_close(before - table.weight, torch.tensor([0.0, 2, 0, 0])[:, None].expand(4, 2))


def test_a_users_state_is_safe_from_changes_in_place():
    def update(updates, state, params=None):
        return state["previous"], {"calls": state["calls"] + 1, "previous": updates}

    delayed = O.GradientTransformation(lambda p: {"calls": 0, "previous": F.zeros_like(p)}, update)
    param, idle = nn.Parameter(torch.zeros(())), nn.Parameter(torch.zeros(()))
    optimizer = O.as_optimizer(delayed, {"calls": param, "previous": idle})
    for slope in (2, 5):
        optimizer.zero_grad(set_to_none=False)
        (slope * param).backward()
        optimizer.step()
    assert (param.item(), optimizer.param_groups[0]["state"]) == (2, {"calls": 2})


def test_a_compiled_training_step_gives_the_same_result():
    start, *gradients = trees(3)
    params = trainable(start)
    optimizer = O.as_optimizer(O.adamw(0.1), params)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert_close(drive(optimizer, params, gradients), train(O.adamw(0.1), start, gradients))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_carries_on_by_itself(duplicate):
    start, *gradients = trees(4)
    params = trainable(start)
    optimizer = O.as_optimizer(O.adamw(O.linear_schedule(0.1, 0, 5)), params)
    drive(optimizer, params, gradients[:1])
    other, copies = duplicate((optimizer, params))
    drive(optimizer, params, gradients[1:])
    assert_close(drive(other, copies, gradients[1:]), params, rtol=0, atol=0)


def test_saved_state_is_matched_by_name():
    start, *gradients = trees(5)
    params = trainable(start)
    optimizer = O.as_optimizer(O.adam(0.1), params)
    drive(optimizer, params, gradients[:2])
    reordered = dict(reversed(trainable(params).items()))
    resumed = O.as_optimizer(O.adam(0.1), reordered)
    resumed.load_state_dict(optimizer.state_dict())
    drive(optimizer, params, gradients[2:])
    assert_close(drive(resumed, reordered, gradients[2:]), params, rtol=0, atol=0)


def test_names_are_those_of_the_module_inside_a_compiled_one():
    optimizer = O.as_optimizer(O.sgd(0.1), torch.compile(nn.Linear(1, 1), backend="eager"))
    assert optimizer.param_groups[0]["param_names"] == ["weight", "bias"]


@pytest.mark.parametrize(
    ("tx", "shapes", "error", "message"),
    [
        (
            O.adam(9),
            {"weight": (3, 4), "bias": (3,), "scale": (3,)},
            ValueError,
            "lacks 'gain' and has the unknown 'scale'",
        ),
        (
            O.adam(9),
            {**SHAPES, "gain": (1,)},
            rv.ShapeError,
            r"mu of parameter 'gain' has shape \(1,\), not \(3,\)",
        ),
        (O.sgd(9), SHAPES, ValueError, "comes from another transformation"),
        (O.adam(O.constant_schedule(9)), SHAPES, ValueError, "follows a schedule"),
        (O.chain(O.adam(9), O.trace(0.5)), SHAPES, ValueError, "but this transformation keeps"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_changes_nothing(tx, shapes, error, message):
    saved = O.as_optimizer(tx, trainable(random_tree(torch.float64, shapes))).state_dict()
    start, *gradients = trees(3)
    params = trainable(start)
    optimizer = O.as_optimizer(O.adam(0.1), params)
    drive(optimizer, params, gradients[:1])
    with pytest.raises(error, match=message):
        optimizer.load_state_dict(saved)
    assert_close(drive(optimizer, params, gradients[1:]), train(O.adam(0.1), start, gradients))


@pytest.mark.parametrize(
    ("tx", "entries", "message"),
    [
        (O.adam(0.1), {"weight_decay": 0.1}, "sets 'weight_decay', which this .* would ignore"),
        (O.adam(O.constant_schedule(0.1)), {"lr": 0.2}, "give the group an lr_scale"),
        (O.adam(0.1), {"params": [("a", torch.ones(1)), ("a", torch.ones(1))]}, "named 'a'"),
    ],
)
def test_a_group_that_would_be_misread_is_refused(tx, entries, message):
    with pytest.raises(ValueError, match=message):
        O.as_optimizer(tx, [{"params": [torch.ones(1)], **entries}])


def test_a_masked_optimizer_may_not_leave_a_parameter_to_climb():
    params = trainable({"a": torch.zeros(()), "b": torch.zeros(())})
    first = O.masked(O.sgd(1.0), {"a": True, "b": False})
    second = O.masked(O.sgd(2.0), {"a": False, "b": True})
    with pytest.raises(ValueError, match="masked leaves out parameter 'b'.* freeze"):
        drive(O.as_optimizer(first, params), params, [F.ones_like(params)])
    drive(O.as_optimizer(O.chain(first, second), params), params, [F.ones_like(params)])
    assert params == {"a": -1, "b": -2}


def test_positions_run_on_through_the_groups():
    seen = []
    record = O.stateless(lambda updates, params: seen.append(list(params)) or updates)
    params = trainable([torch.zeros(()) for _ in range(4)])
    optimizer = O.as_optimizer(record, [{"params": params[:2]}, {"params": params[2:3]}])
    optimizer.add_param_group({"params": params[3:]})
    drive(optimizer, params, [F.ones_like(params)])
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert seen == [[0, 1], [2], [3]] * 2


def test_nested_parameters_are_named_with_dots():
    params = {"body": [{"w": nn.Parameter(torch.ones(1))}], "b": nn.Parameter(torch.ones(1))}
    assert O.as_optimizer(O.sgd(0.1), params).param_groups[0]["param_names"] == ["body.0.w", "b"]


@pytest.mark.parametrize("tx", [O.adam(0.1), O.lion(0.1)], ids=["fused", "pure"])
def test_a_graph_kept_across_a_step_is_refused(tx):
    param = nn.Parameter(torch.ones(2))
    loss = param.square().sum()
    loss.backward(retain_graph=True)
    O.as_optimizer(tx, [param]).step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
