"""`evaluate` and `predict` give what one call on all the data would."""

import functools

import pytest
import torch
from sklearn import metrics as sk
from torch import nn
from torch.nn import functional as nnf
from torch.utils.data import DataLoader, TensorDataset

import ranvier as rv
from ranvier import functional as F, training

from .common import Hook, classifier, points, train


@pytest.mark.parametrize("batch_size", [1, 7, 64])
def test_metrics_do_not_depend_on_the_batch_size(batch_size):
    x, y = torch.randn(45), torch.randint(2, (45,))
    values = rv.evaluate(
        nn.Identity(),
        (x, y),
        loss="binary_cross_entropy",
        metrics={
            "precision": "precision",
            "recall": lambda outputs, targets: F.recall(outputs, targets, threshold=0.3),
            "wrong": F.false_positives,
            "foreign": lambda outputs, targets: sk.accuracy_score(targets, outputs > 0),
        },
        batch_size=batch_size,
    )
    assert values == {
        "loss": pytest.approx(sk.log_loss(y, x.double().sigmoid())),
        "precision": sk.precision_score(y, x > 0),
        "recall": sk.recall_score(y, x > 0.3),
        "wrong": sk.confusion_matrix(y, x > 0)[0, 1],
        "foreign": pytest.approx(sk.accuracy_score(y, x > 0)),
    }


def test_a_loss_over_tokens_weighs_each_kept_token_alike():
    x, y = torch.randn(7, 6, 4), torch.randint(4, (7, 6))
    y[:2], y[3, 1:] = -100, -100
    weight = torch.tensor([1.0, 0.1, 2.0, 5.0])
    loss = functools.partial(F.cross_entropy, dim=-1, weight=weight)
    expected = nnf.cross_entropy(x.mT, y, weight).item()
    with torch.inference_mode():
        values = rv.evaluate(nn.Identity(), (x, y), loss=loss, batch_size=2)
    assert values == {"loss": pytest.approx(expected)}


def test_batches_of_different_lengths_weigh_by_their_elements():
    parts = [torch.randn(2, length) for length in (1, 9)]
    values = rv.evaluate(nn.Identity(), ((x, 0 * x) for x in parts), loss="mean_squared_error")
    assert values["loss"] == pytest.approx(torch.cat(parts, 1).square().mean().item())


def test_they_change_neither_the_model_nor_the_random_state():
    model, (x, y) = classifier(nn.BatchNorm1d(8), nn.Dropout(0.5)), points()
    model[0].eval()
    state = torch.get_rng_state()
    loader = DataLoader(TensorDataset(x, y), 4)
    values, outputs = rv.evaluate(model, loader, loss="cross_entropy"), rv.predict(model, loader)
    assert torch.equal(torch.get_rng_state(), state)
    assert [module.training for module in model[:3]] == [False, True, True]
    assert not outputs.requires_grad
    torch.testing.assert_close(outputs, model.eval()(x))
    assert values["loss"] == pytest.approx(nnf.cross_entropy(outputs, y).item())


class Both(nn.Module):
    def forward(self, a, b):
        return {"sum": a + b, "more": (a - b, None)}


def test_predict_takes_and_returns_containers():
    a, b = torch.randn(2, 9, 3)
    for inputs in ((a, b), {"b": b.numpy(), "a": a}):
        torch.testing.assert_close(rv.predict(Both(), inputs, batch_size=4), Both()(a, b))


def test_predict_refuses_outputs_that_it_cannot_join():
    with pytest.raises(rv.ShapeError, match=r"output\[1\] .* 4 samples .* got \(1, 4, 2\)"):
        rv.predict(nn.GRU(3, 2, batch_first=True), torch.zeros(8, 5, 3), batch_size=4)
    with pytest.raises(rv.ShapeError, match=r"cannot join outputs \(2, 1\) and \(2, 3\)"):
        rv.predict(nn.Identity(), (torch.zeros(2, length) for length in (1, 3)))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="nothing to measure"):
        rv.evaluate(classifier(), points())
    with pytest.raises(ValueError, match="rv.initialize"):
        rv.predict(classifier().to("meta"), points()[0])
    with pytest.raises(TypeError, match="nn.Module, got function"):
        rv.predict(lambda x: x, points()[0])


@pytest.mark.interop
def test_torchmetrics_objects_keep_training_and_validation_apart():
    from torchmetrics import MetricCollection, classification

    model, (x, y), held_out = classifier(), points(), points(11)
    metrics = [
        classification.MulticlassAUROC(3),
        MetricCollection({"f1": classification.MulticlassF1Score(3, average=None)}),
    ]
    still = rv.optimizers.sgd(0.0)
    history = train(model, metrics=metrics, optimizer=still, validation=held_out, batch_size=5)
    for prefix, (inputs, labels) in (("", (x, y)), ("val_", held_out)):
        scores = model(inputs).detach().softmax(1)
        expected = sk.roc_auc_score(labels, scores, multi_class="ovr")
        assert history[f"{prefix}multiclass_auroc"] == [pytest.approx(expected)]
        per_class = [history[f"{prefix}f1_{index}"][0] for index in range(3)]
        assert per_class == pytest.approx(sk.f1_score(labels, scores.argmax(1), average=None))


@pytest.mark.interop
def test_a_value_of_one_metric_may_not_take_the_name_of_another():
    from torchmetrics.classification import MulticlassF1Score

    metrics = {"f1": MulticlassF1Score(3, average=None), "f1_2": "accuracy"}
    with pytest.raises(ValueError, match="logged as 'f1_2'"):
        rv.evaluate(classifier(), points(), metrics=metrics)


@pytest.mark.interop
@pytest.mark.parametrize("step", [2, 8])
def test_wrapped_and_collected_torchmetrics_resume_within_an_epoch(step, tmp_path):
    from torchmetrics import MetricCollection, classification, wrappers

    def run(folder, *callbacks):
        hits, area = classification.MulticlassAccuracy(3), classification.MulticlassAUROC(3)
        grouped = MetricCollection([hits, area, classification.MulticlassRecall(3)])
        metrics = {
            "all": grouped,
            "last": wrappers.Running(hits, 4),
            "r": wrappers.MinMaxMetric(hits),
        }
        callbacks = [training.Checkpoint(tmp_path / folder), *callbacks]
        options = {"metrics": metrics, "callbacks": callbacks, "resume": True}
        return dict(train(classifier(), batch_size=5, epochs=2, **options))

    run("cut", Hook(on_step_end=lambda run: run.step == step and run.stop()))
    assert run("cut") == run("whole")
