"""Mistakes that raise nothing are found before training, and their valid look-alikes pass."""

import functools
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as nnf
from torch.utils.data import DataLoader, Subset, TensorDataset

import ranvier as rv
from ranvier import functional as F, layers as L, optimizers, training

from .common import Hook, assert_same_weights, classifier, points, train, train_by_hand

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X, Y = points()
YES = (X[:, :1] > 0).float()


def head(units=1, activation=None):
    return rv.Sequential("batch 4", L.Dense(units, activation=activation), seed=0)


@pytest.mark.parametrize("loss", [nn.BCELoss(), "mean_squared_error"])
@pytest.mark.parametrize("precision", [None, "bfloat16"])
def test_metrics_cut_probabilities_at_one_half(loss, precision):
    model = head(1, "sigmoid")
    said, truth = model(X) > 0.5, YES.bool()
    expected = {
        "accuracy": (said == truth).sum().item() / 23,
        "recall": (said & truth).sum().item() / truth.sum().item(),
    }
    options = {"metrics": ["accuracy", F.recall], "batch_size": 5, "precision": precision}
    still = optimizers.sgd(0.0)
    history = train(model, (X, YES), loss=loss, optimizer=still, validation=(X, YES), **options)
    assert {name: history[name][0] for name in expected} == expected
    assert {name: history[f"val_{name}"][0] for name in expected} == expected
    assert rv.evaluate(model, (X, YES), **options) == expected


def test_logits_between_zero_and_one_are_still_cut_at_zero():
    data = torch.tensor([0.1, 0.2]), torch.ones(2)
    assert rv.evaluate(nn.Identity(), data, metrics="accuracy") == {"accuracy": 1}
    assert rv.evaluate(nn.Identity(), data, loss=nn.BCELoss(), metrics="accuracy")["accuracy"] == 0


def test_a_metric_of_the_users_that_cuts_probabilities_at_zero_is_doubted():
    metrics = {"hits": lambda y, t: F.accuracy(y.squeeze(1), t.squeeze(1))}
    with pytest.warns(UserWarning, match="'hits' compares probabilities with 0") as caught:
        train(head(1, "sigmoid"), (X, YES), loss=nn.BCELoss(), metrics=metrics)
    assert caught[0].filename.endswith("common.py")


@pytest.mark.parametrize(
    ("model", "targets", "loss", "message"),
    [
        ((3, "softmax"), Y, "cross_entropy", "remove that softmax"),
        ((1, "sigmoid"), YES, nn.BCEWithLogitsLoss(), "remove that sigmoid"),
        ((1,), X[:, 0], lambda y, t: ((y - t) ** 2).mean(), r"23, 1\) against \(23,\)"),
        ((1,), 2 * YES - 1, "binary_cross_entropy", "from 0 to 1, but gets -1"),
        ((1,), YES + 1, nn.BCEWithLogitsLoss(), "from 0 to 1, but gets 2"),
    ],
)
def test_a_silent_mistake_is_warned_of_once(model, targets, loss, message):
    with pytest.warns(UserWarning, match=message) as caught:
        train(head(*model), (X, targets), loss=loss, validation=(X, targets), epochs=2)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, t: F.binary_cross_entropy(y, t, reduction="none")[t >= 0].mean(),
        lambda y, t: nnf.binary_cross_entropy_with_logits(y, t, (t >= 0).float()),
    ],
)
def test_masked_targets_may_hold_anything(loss):
    assert train(head(), (X, 2 * YES - 1), loss=loss)["loss"][0] > 0


def test_the_users_own_watcher_reports_alone():
    with rv.watch(quiet=True) as watcher:
        train(head(3, "softmax"))
    assert [finding.rule for finding in watcher.findings] == ["logits"]


def test_a_model_with_a_compiled_part_is_inspected_without_harm():
    part = head(3)
    part.compile(backend="eager", fullgraph=True)
    train(nn.Sequential(part), shuffle=False, metrics="accuracy")
    assert_same_weights(part, train_by_hand(head(3), points(), batch_size=32))


def test_accuracy_over_several_labels_is_doubted_and_over_one_hot_rows_is_not():
    options = {"loss": "binary_cross_entropy", "metrics": "accuracy"}
    train(head(3), (X, torch.eye(3)[Y]), **options)
    with pytest.warns(UserWarning, match="picks one class per sample"):
        train(head(4), (X, (X > 0).float()), **options)


ROWS = Subset(TensorDataset(X, Y), range(23))


@pytest.mark.parametrize("data", [(X, Y), ROWS, DataLoader(ROWS, 11)])
def test_a_last_batch_that_would_fail_is_reported_before_any_step(data):
    model = classifier(nn.BatchNorm1d(8))
    with pytest.raises(ValueError, match=r"(?s)last training batch.*\(1, 4\).*drop_last=True"):
        train(model, data, batch_size=11)
    assert_same_weights(model, classifier(nn.BatchNorm1d(8)), exactly=True)


def test_a_callback_may_stop_before_the_last_batch():
    with pytest.warns(UserWarning, match="drop_last=True"):
        stop = Hook(on_step_end=lambda run: run.stop())
        train(classifier(nn.BatchNorm1d(8)), batch_size=11, callbacks=[stop])


@pytest.mark.parametrize("data", [(X, Y), ROWS])
def test_drop_last_trains_on_full_batches_and_validates_on_everything(data):
    model, twin = classifier(nn.BatchNorm1d(8)), classifier(nn.BatchNorm1d(8))
    history = train(model, data, batch_size=11, drop_last=True, shuffle=False, validation=data)
    assert_same_weights(model, train_by_hand(twin, (X[:22], Y[:22]), batch_size=11))
    assert history["val_loss"] == [pytest.approx(nnf.cross_entropy(twin.eval()(X), Y).item())]


def two_heads(key):
    x = rv.Input("batch 4")
    return rv.Model({key: x}, {"price": L.Dense(1)(x), "kind": L.Dense(3)(x)}, seed=0)


@pytest.mark.parametrize("key", ["x", "self"])
def test_dict_outputs_take_a_dict_of_losses(key):
    model, data = two_heads(key), ({key: X}, {"price": YES, "kind": Y})
    outputs = model(data[0])
    price, kind = nnf.huber_loss(outputs["price"], YES), nnf.cross_entropy(outputs["kind"], Y)
    loss = {"price": "huber", "kind": nn.CrossEntropyLoss()}
    history = train(model, data, loss=loss, loss_weights={"price": 2})
    expected = {"loss": 2 * price + kind, "price": price, "kind": kind}
    assert dict(history) == {name: [pytest.approx(v.item())] for name, v in expected.items()}
    with pytest.raises(ValueError, match="unknown output 'prize'; did you mean 'price'"):
        train(model, data, loss={"prize": "huber"})


SEQUENCES = X[:, None].expand(23, 5, 4), Y[:, None].expand(23, 5)
LAST = functools.partial(F.cross_entropy, dim=-1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": SEQUENCES}, r"partial\(F.cross_entropy, dim=1\).*dim=-1"),
        ({"data": SEQUENCES, "loss": nn.CrossEntropyLoss()}, r"partial\(F.cross_entropy, dim=2\)"),
        ({"data": SEQUENCES, "loss": LAST, "metrics": "accuracy"}, r"partial\(F.accuracy, dim="),
        ({"loss": lambda y, t: F.cross_entropy(y[:, 0], t)}, "use binary_cross_entropy"),
        (
            {"validation": (X, Y), "callbacks": [training.EarlyStopping("val_los")]},
            "mean 'val_loss'",
        ),
        ({"callbacks": [training.EarlyStopping("val_los")]}, "or monitor='loss'"),
        ({"loss_weights": [1.0]}, "a dict by name"),
        ({"validation": 0.2}, "hold some out"),
        ({"validation_data": (X, Y)}, r"pass validation=\("),
        ({"epoch": 2}, "did you mean 'epochs'"),
        ({"data": DataLoader(ROWS, 11), "drop_last": True}, "set it there"),
    ],
)
def test_a_hint_names_something_that_the_caller_can_do(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train(classifier(), **options)


@pytest.mark.parametrize("function", [rv.fit, rv.evaluate])
def test_inputs_and_targets_as_two_arguments_are_told_to_pair_up(function):
    with pytest.raises(TypeError, match=r"\(model, \(x, y\)\)"):
        function(classifier(), X, Y, loss="cross_entropy")


class Calibrated(nn.Module):
    """Takes a scale from its first batch, and remembers in one of many ways that it has."""

    def __init__(self, flag, kind):
        super().__init__()
        self.body, self.flag = classifier(nn.BatchNorm1d(8)), flag
        self.calls, self.log, self.notes = 0, [], SimpleNamespace(done=False)
        self.register_buffer("done", torch.tensor(False))
        self.scale = {"buffer": nn.Buffer, "parameter": nn.Parameter, "tensor": torch.clone}[kind](
            torch.ones(4)
        )
        if flag == "hook":
            self.hook = self.register_forward_pre_hook(lambda self, args: self.calibrate(*args))

    def calibrate(self, x):
        self.scale.data /= x.std(0)
        if self.flag == "hook":
            self.hook.remove()

    def forward(self, x):
        done = {"count": self.calls, "list": self.log, "object": self.notes.done}
        if not (done | {"buffer": self.done, "hook": True})[self.flag]:
            self.calibrate(x)
        self.calls, self.notes.done = self.calls + 1, True
        self.log.append(len(x))
        self.done.fill_(True)
        return self.body(x * self.scale)


@pytest.mark.parametrize("kind", ["buffer", "parameter", "tensor"])
@pytest.mark.parametrize("flag", ["count", "list", "object", "buffer", "hook"])
def test_an_initialization_from_the_first_batch_happens_once(flag, kind):
    model = Calibrated(flag, kind)
    expected = train_by_hand(Calibrated(flag, kind), (3 * X, Y), batch_size=8)
    train(model, (3 * X, Y), batch_size=8, shuffle=False, validation=points(9))
    assert_same_weights(model, expected)
    torch.testing.assert_close(model.scale, expected.scale)


def test_a_resumed_model_is_not_initialized_again(tmp_path):
    def run(folder, *callbacks):
        model = Calibrated("count", "buffer")
        callbacks = [training.Checkpoint(tmp_path / folder), *callbacks]
        train(model, batch_size=8, callbacks=callbacks, resume=True)
        return model

    run("cut", Hook(on_step_end=lambda run: run.stop()))
    assert_same_weights(run("cut"), run("whole"), exactly=True)


def test_a_lazy_batch_norm_counts_only_the_steps():
    model = classifier(nn.LazyBatchNorm1d())
    expected = train_by_hand(classifier(nn.LazyBatchNorm1d()), (X, Y), batch_size=8)
    train(model, batch_size=8, shuffle=False)
    assert_same_weights(model, expected)
