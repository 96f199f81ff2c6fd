"""On an accelerator a step reads nothing, and the run ends as if each step had been read."""

import contextlib
import copy
import threading
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers

import ranvier as rv
from ranvier import functional as F, layers as L, optimizers as O, training
from ranvier.training.deferred import INTERVAL
from ranvier.training.objective import scalars

from .common import Hook, assert_same_weights, classifier, points, train
from .reads import counting_reads, reading

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)

# Its values are exact in float32, in which the fused kernels take a rate from the device.
FADING = O.linear_schedule(2**-4, 0.0, 64)


def test_only_an_accelerator_with_float64_is_read_later():
    kinds = ("cpu", "mps", "cuda", "xpu")
    assert [kind for kind in kinds if scalars.reads_later(torch.device(kind))] == ["cuda", "xpu"]


def reads_per_step(*, later=True, middle=(), target=lambda y: y, accumulate=1, **options):
    counts = []
    for steps in (2, 4):
        model, (x, y) = classifier(*copy.deepcopy(middle)), points(4 * accumulate * steps)
        data, given = (x, target(y)), dict(options)
        if callable(given.get("optimizer")):
            given["optimizer"] = given["optimizer"](model.parameters())
        if callable(given.get("callbacks")):
            given["callbacks"] = given["callbacks"](given["optimizer"])
        with reading(later=later), counting_reads(model.state_dict(), data) as reads:
            train(model, data, batch_size=4, accumulate=accumulate, **given)
        counts.append(len(reads))
    return (counts[1] - counts[0]) / 2


def one_hot(y):
    return nn.functional.one_hot(y, 3).float()


def two_terms(outputs, targets):
    return {"fit": F.cross_entropy(outputs, targets), "size": outputs.square().mean()}


def one_cycle(optimizer):
    scheduler = schedulers.OneCycleLR(optimizer, 0.1, total_steps=12)
    return [training.Scheduler(scheduler, per="step")]


class Average(nn.Module):
    """Keeps an average of its input in a buffer, in place or by assignment."""

    def __init__(self, *, assigns=False):
        super().__init__()
        self.assigns = assigns
        self.register_buffer("mean", torch.zeros(8))

    def forward(self, x):
        mean = self.mean.lerp(x.detach().mean(0).float(), 0.1)
        if self.assigns:
            self.mean = mean
        else:
            self.mean.data.copy_(mean)
        return x - mean.to(x.dtype)


CLIPPED = O.chain(O.clip_by_global_norm(0.1), O.adamw(FADING))
BINARY = ["precision", "recall", "specificity", "true_positives", "false_negatives"]
ELEMENTWISE = "binary_cross_entropy cosine_similarity_loss hinge huber kl_divergence log_cosh"
ELEMENTWISE += " mean_absolute_error mean_squared_error poisson soft_margin categorical_hinge"

UNREAD = {
    "plain": {},
    "class_metrics": {"metrics": ["accuracy", partial(F.top_k_accuracy, k=2)]},
    "binary_metrics": {"target": one_hot, "metrics": BINARY},
    "losses": {"target": one_hot, "loss": lambda *pair: {
        name: getattr(F, name)(*pair) for name in ELEMENTWISE.split()
    }},
    "weights": {"loss": partial(F.cross_entropy, weight=[1, 2, 0], label_smoothing=0.1)},
    "pos_weight": {"target": one_hot, "loss": partial(F.binary_cross_entropy, pos_weight=2.0)},
    "torch_loss": {"loss": partial(nn.functional.cross_entropy, weight=torch.ones(3))},
    "clipping_and_schedule": {"optimizer": CLIPPED},
    "own_schedule": {"optimizer": O.adam(lambda step: 0.1 if step < 2 else 0.01)},
    "unfused": {"optimizer": O.chain(O.lion(FADING), O.ema(0.9))},
    "torch_fused": {"optimizer": partial(torch.optim.AdamW, fused=True)},
    "torch": {"optimizer": torch.optim.AdamW},
    "torch_float16": {
        "optimizer": torch.optim.Adam, "precision": "float16", "loss_weights": {"loss": 0.01}
    },
    "torch_undone": {"optimizer": torch.optim.RMSprop},
    "torch_scheduler": {"optimizer": torch.optim.AdamW, "callbacks": one_cycle},
    "injected": {"optimizer": O.inject_hyperparams(O.adam)(FADING, b1=FADING)},
    "assigned_buffer": {"middle": [Average(assigns=True)]},
    "unchecked": {"optimizer": torch.optim.RMSprop, "check_finite": False},
    "accumulation": {"accumulate": 2},
    "bfloat16": {"precision": "bfloat16"},
    "float16": {"precision": "float16", "optimizer": CLIPPED},
    "float16_unfused": {"precision": "float16", "optimizer": O.lion(FADING)},
    "batch_norm": {"middle": [rv.Sequential("b 8", L.BatchNorm(), L.BatchNorm(momentum=None))]},
    "callback": {"callbacks": [Hook(on_step_end=lambda run: run.step)], "progress": True},
}  # fmt: skip


@pytest.mark.parametrize("name", UNREAD)
def test_a_step_reads_nothing(name):
    assert reads_per_step(**UNREAD[name]) == 0


def test_the_cpu_reads_at_once():
    assert reads_per_step(later=False) > 0


@pytest.mark.parametrize("name", ["logs", "skipped", "model", "optimizer"])
def test_a_callback_that_looks_costs_one_transfer(name):
    look = Hook(on_step_end=lambda run: [getattr(run, name) for _ in range(2)])
    assert reads_per_step(callbacks=[look], loss=two_terms) == 1


def planted(outputs, targets):
    """Classes 3 and up mark a batch: with a bad loss, a bad gradient, or one that overflows."""
    loss = F.cross_entropy(outputs, targets % 3)
    worst = targets.max() // 3
    zero = (outputs - outputs.detach()).float().sum()
    return {
        "fit": loss * torch.where(worst == 3, 1e6, 1.0),
        "extra": torch.where(worst == 1, torch.inf, 0.0) + (zero + (worst != 2)).abs().sqrt(),
    }


def spoiled(**steps):
    x, y = points(48)
    for kind, numbers in steps.items():
        rows = 4 * (torch.tensor(numbers, dtype=int) - 1)
        if kind == "data":
            x[rows] = torch.nan
        else:
            y[rows] += 3 * ["loss", "gradient", "overflow"].index(kind) + 3
    return x, y


def ending(make, data, *, later, middle=(), dtype=torch.float32, **options):
    """All that a run leaves: its history or its error, and its model's and optimizer's state."""
    model = classifier(nn.BatchNorm1d(8), *copy.deepcopy(middle)).to(dtype)
    optimizer = make(model.parameters()) if callable(make) else O.as_optimizer(make, model)
    options = {"batch_size": 4, "shuffle": False, "loss": planted, "metrics": "accuracy"} | options
    with reading(later=later):
        try:
            report = dict(
                train(model, (data[0].to(dtype), data[1]), optimizer=optimizer, **options)
            )
        except FloatingPointError as error:
            report = str(error)
    state = optimizer.state_dict()
    for group in state["param_groups"]:
        group.pop("param_names", None)
    return report, (model.state_dict(), state)


def same_ending(*args, **options):
    (report, state), (expected, wanted) = (ending(*args, later=x, **options) for x in (True, False))
    assert report == expected
    assert_equal(state, wanted)
    return report


OPTIMIZERS = {
    "adamw": O.adamw(FADING),
    "momentum": O.sgd(FADING, 0.9),
    "chain": O.chain(O.scale_by_adam(), O.scale_by_schedule(FADING), O.scale(-1.0)),
    "unfused": O.lion(FADING),
    "shared_count": O.noisy_sgd(FADING),
    "own_step": O.chain(O.stateless_with_tree_map(lambda g, _: g.sign()), O.sgd(0.01)),
    "injected": O.inject_hyperparams(O.adam)(FADING, b1=FADING),
    "torch": partial(torch.optim.Adam, foreach=True),
    "torch_fused": partial(torch.optim.Adam, fused=True),
    "torch_fused_momentum": partial(torch.optim.SGD, momentum=0.9, fused=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    ("steps", "options", "message"),
    [
        ({"data": [5, 9]}, {}, "the loss 'extra' is nan at step 5;"),
        ({"gradient": [1], "loss": [3]}, {}, "gradient is not at step 1;"),
        ({"overflow": [1, 4], "loss": [7]}, {"precision": "float16"}, "'extra' is inf at step 7;"),
    ],
    ids=["data", "gradient", "float16"],
)
def test_a_non_finite_step_is_reported_and_leaves_the_same_state(name, steps, options, message):
    assert message in same_ending(OPTIMIZERS[name], spoiled(**steps), **options)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_float16_skips_the_same_steps_and_schedules_count_the_others(name):
    data = spoiled(overflow=[1, 4, 5, 12])
    options = {"precision": "float16", "epochs": 2, "validation": points(4)}
    assert len(same_ending(OPTIMIZERS[name], data, **options)["val_accuracy"]) == 2


@pytest.mark.parametrize(
    "options",
    [
        {"accumulate": 2},
        {"precision": "bfloat16"},
        {"dtype": torch.bfloat16},
        {"dtype": torch.double},
    ],
    ids=str,
)
def test_other_options_end_the_same(options):
    assert "loss" in same_ending(O.adamw(FADING), spoiled(), **options)
    assert "gradient is not" in same_ending(O.adamw(FADING), spoiled(gradient=[6]), **options)


@pytest.mark.parametrize("check_finite", [True, False])
def test_a_gradient_that_no_scale_makes_finite_ends_the_same(check_finite):
    options = {"precision": "float16", "epochs": 3, "check_finite": check_finite}
    report = same_ending(O.adamw(FADING), spoiled(gradient=range(2, 12)), **options)
    assert isinstance(report, str) is check_finite


@pytest.mark.parametrize("later", [True, False])
@pytest.mark.parametrize("assigns", [True, False])
def test_the_buffers_are_those_of_the_step_before(later, assigns):
    (x, y), options = spoiled(data=[5]), {"middle": [Average(assigns=assigns)]}
    report, state = ending(O.adam(0.1), (x, y), later=later, **options)
    assert "at step 5" in report
    assert_equal(state, ending(O.adam(0.1), (x[:16], y[:16]), later=False, **options)[1])


class Growing(nn.Module):
    """Has a buffer that changes its values in the first step, and its shape in each later one."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(1))

    def forward(self, x):
        latest = x.detach().mean().view(1)
        self.seen = latest.expand(len(self.seen) + 1) if self.seen.any() else latest
        return x


def test_a_buffer_that_is_expanded_to_new_shapes_is_put_back():
    assert "at step 5;" in same_ending(O.sgd(0.1), spoiled(data=[5]), middle=[Growing()])


def test_statistics_are_sound_between_a_bad_step_and_its_report():
    model, seen = classifier(nn.BatchNorm1d(8)), []
    look = Hook(on_step_end=lambda run: seen.append(copy.deepcopy(model.state_dict())))
    with reading(later=True), pytest.raises(FloatingPointError, match="at step 3;"):
        train(model, spoiled(data=[3]), batch_size=4, shuffle=False, callbacks=[look])
    assert_equal(seen[2:], [seen[1]] * 10)


def test_callbacks_that_look_see_the_same_and_never_the_bad_step():
    def seen(later):
        rows = []
        look = Hook(on_step_end=lambda run: rows.append((run.step, run.logs, run.skipped)))
        data = spoiled(overflow=[2], loss=[6])
        ending(O.sgd(0.01), data, later=later, callbacks=[look], precision="float16")
        return rows

    rows = seen(later=True)
    assert rows == seen(later=False) and len(rows) == 5
    assert [type(x) for x in (*rows[1], rows[1][1]["loss"])] == [int, dict, bool, float]


@pytest.mark.parametrize("precision", [None, "float16"])
def test_a_callback_with_its_own_optimizer_sees_and_changes_the_same_rates(precision):
    def rates(later):
        model, seen = classifier(), []
        optimizer = O.as_optimizer(O.sgd(FADING), model)

        def halve(run):
            seen.append(optimizer.param_groups[0]["lr"])
            optimizer.param_groups[0]["lr"] /= 2

        options = {"callbacks": [Hook(on_step_end=halve)], "precision": precision, "batch_size": 4}
        with reading(later=later):
            train(model, spoiled(overflow=[3]), optimizer=optimizer, loss=planted, **options)
        return seen, model.state_dict()

    assert_equal(rates(later=True), rates(later=False))


@pytest.mark.parametrize("precision", [None, "float16"])
@pytest.mark.parametrize(
    "make", [torch.optim.AdamW, torch.optim.RMSprop, partial(torch.optim.SGD, lr=torch.tensor(1.0))]
)
def test_a_torch_optimizer_and_its_scheduler_end_the_same(make, precision):
    def state(later):
        model, data = classifier(), spoiled(overflow=[3] if precision else [], loss=[7])
        optimizer = copy.deepcopy(make)(model.parameters())
        options = {"optimizer": optimizer, "callbacks": one_cycle(optimizer), "loss": planted}
        with reading(later=later), pytest.raises(FloatingPointError, match="at step 7;"):
            train(model, data, batch_size=4, shuffle=False, precision=precision, **options)
        counted = options["callbacks"][0].scheduler.last_epoch
        return model.state_dict(), optimizer.state_dict(), counted

    torch.testing.assert_close(state(later=True), state(later=False), rtol=1e-3, atol=1e-4)


class Warming:
    """A user's scheduler around one of torch's, with no `state_dict`."""

    def __init__(self, optimizer):
        self.optimizer, self._inner = optimizer, schedulers.ExponentialLR(optimizer, 0.5)

    def step(self):
        self._inner.step()


@pytest.mark.parametrize(
    "make",
    [
        Warming,
        lambda optimizer: schedulers.LambdaLR(optimizer, [*range(20)].__getitem__),
        lambda optimizer: schedulers.SequentialLR(
            optimizer, [schedulers.LinearLR(optimizer), schedulers.StepLR(optimizer, 2)], [2]
        ),
    ],
    ids=["own", "table", "nested"],
)
def test_any_scheduler_goes_on_from_the_step_before(make):
    def rates(later):
        model, seen = classifier(), []
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        scheduler = make(optimizer)
        options = {"optimizer": optimizer, "callbacks": [training.Scheduler(scheduler, per="step")]}
        with reading(later=later), pytest.raises(FloatingPointError):
            train(model, spoiled(data=[4]), batch_size=4, shuffle=False, **options)
        for _ in range(4):
            scheduler.step()
            seen.append(optimizer.param_groups[0]["lr"])
        return seen

    assert rates(later=True) == rates(later=False)


def test_an_interrupt_during_a_read_loses_no_bad_step(monkeypatch):
    def interrupt(values):
        monkeypatch.undo()
        raise KeyboardInterrupt

    arm = Hook(on_step_end=lambda run: monkeypatch.setattr(scalars, "read", interrupt))
    report, state = ending(O.adam(FADING), spoiled(data=[4]), later=True, callbacks=[arm])
    assert "at step 4;" in report
    assert_equal(state, ending(O.adam(FADING), spoiled(data=[4]), later=False)[1])


def test_a_torch_scheduler_and_a_step_hook_stop_before_the_bad_step():
    model, calls = classifier(), []
    optimizer = O.as_optimizer(O.sgd(0.1), model)
    scheduler = schedulers.ExponentialLR(optimizer, 0.9)
    fit = partial(train, model, spoiled(data=[4]), optimizer=optimizer, batch_size=4, shuffle=False)
    with reading(later=True), pytest.raises(FloatingPointError):
        fit(callbacks=[training.Scheduler(scheduler, per="step")])
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    with reading(later=True), pytest.raises(FloatingPointError):
        fit()
    assert scheduler.last_epoch == len(calls) == 3


def test_a_bad_step_is_reported_within_the_interval():
    (x, y), steps = points(3 * INTERVAL), []
    x[1] = torch.nan
    count = Hook(on_step_end=lambda run: steps.append(run.step))
    with reading(later=True), pytest.raises(FloatingPointError, match="at step 2;"):
        train(classifier(), (x, y), batch_size=1, shuffle=False, callbacks=[count])
    assert steps[-1] == INTERVAL


def swallow(run):
    with contextlib.suppress(FloatingPointError):
        return run.logs


def look_from_a_thread(run):
    thread = threading.Thread(target=lambda: run.logs)
    thread.start()
    thread.join()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "hook",
    [
        swallow,
        look_from_a_thread,
        lambda run: run.step == 5 and run.stop(),
        lambda run: 1 / (5 - run.step),
    ],
    ids=["swallowed", "thread", "stopped", "another_error"],
)
def test_nothing_hides_an_unread_bad_step(hook):
    report = same_ending(O.adam(FADING), spoiled(data=[3]), callbacks=[Hook(on_step_end=hook)])
    assert "at step 3;" in report


def test_no_checkpoint_is_saved_after_a_bad_step(tmp_path):
    saving = training.Checkpoint(tmp_path, every=2, keep=None)
    ending(O.adam(0.1), spoiled(data=[5]), later=True, callbacks=[saving])
    assert [path.name[:13] for path in sorted(tmp_path.glob("step*"))] == [
        "step-00000002",
        "step-00000004",
    ]


@pytest.mark.parametrize("precision", [None, "float16"])
def test_resuming_is_exact(tmp_path, precision):
    def run(*callbacks, **options):
        model, data = classifier(nn.BatchNorm1d(8), nn.Dropout()), spoiled(overflow=[2, 6, 9])
        options |= {"optimizer": O.adamw(O.cosine_decay_schedule(0.01, 30)), "loss": planted}
        options |= {"precision": precision, "batch_size": 4, "epochs": 2, "metrics": "accuracy"}
        with reading(later=True):
            return model, dict(train(model, data, callbacks=callbacks, **options))

    expected, history = run()
    run(training.Checkpoint(tmp_path), Hook(on_step_end=lambda run: run.step == 7 and run.stop()))
    model, resumed = run(training.Checkpoint(tmp_path), resume=True)
    assert resumed == history
    assert_same_weights(model, expected, exactly=True)


def test_a_run_that_skipped_every_step_says_so():
    with pytest.warns(UserWarning, match="no step updated the weights"):
        ending(O.sgd(0.1), spoiled(gradient=range(1, 13)), later=True, precision="float16")
