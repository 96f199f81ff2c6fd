"""`fit` makes the updates that a hand-written loop would, and refuses mistakes before any."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as nnf

import ranvier as rv
from ranvier import functional as F, layers as L, optimizers

from .common import Hook, assert_same_weights, classifier, points, train, train_by_hand

WEIGHT = torch.tensor([0.2, 3.0, 1.0])


@pytest.mark.parametrize("own", [False, True])
def test_matches_a_hand_written_loop(own):
    model = classifier(nn.BatchNorm1d(8))
    expected = train_by_hand(copy.deepcopy(model), points(), batch_size=5, epochs=2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1) if own else optimizers.sgd(0.1)
    train(model, optimizer=optimizer, batch_size=5, epochs=2, shuffle=False, validation=points(9))
    assert_same_weights(model, expected)


@pytest.mark.parametrize(
    "options", [{}, {"ignore_index": 1}, {"weight": WEIGHT}, {"reduction": "sum"}]
)
def test_accumulation_equals_one_large_batch(options):
    model = classifier()
    oracle = functools.partial(nnf.cross_entropy, **options)
    expected = train_by_hand(classifier(), points(), oracle, batch_size=9)
    loss = functools.partial(F.cross_entropy, **options)
    train(model, loss=loss, batch_size=3, accumulate=3, shuffle=False)
    assert_same_weights(model, expected)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_named_losses_are_weighted_summed_and_logged(accumulate):
    def terms(outputs, targets):
        return {"class": F.cross_entropy(outputs, targets), "size": outputs.square().mean()}

    def by_hand(outputs, targets):
        return nnf.cross_entropy(outputs, targets) + 0.5 * outputs.square().mean()

    model = classifier()
    options = {"batch_size": 10 // accumulate, "accumulate": accumulate, "shuffle": False}
    history = train(model, loss=terms, loss_weights={"size": 0.5}, **options)
    assert_same_weights(model, train_by_hand(classifier(), points(), by_hand, batch_size=10))
    assert list(history) == ["loss", "class", "size"]
    assert history["loss"][0] == pytest.approx(history["class"][0] + 0.5 * history["size"][0])


def test_training_values_are_exact_over_uneven_batches():
    model, (x, y) = classifier(), points()
    loss = nn.CrossEntropyLoss(WEIGHT, ignore_index=2)
    history = train(
        model, loss=loss, optimizer=optimizers.sgd(0.0), batch_size=5, metrics="accuracy"
    )
    assert history["loss"] == [pytest.approx(loss(model(x), y).item())]
    assert history["accuracy"] == [(model(x).argmax(1) == y).sum().item() / 23]


def test_validation_is_evaluate_after_each_epoch():
    model, options = classifier(nn.Dropout(0.5)), {"metrics": ["accuracy"], "batch_size": 4}
    history = train(model, validation=points(9), epochs=2, **options)
    expected = rv.evaluate(model, points(9), loss="cross_entropy", **options)
    assert {name: history[f"val_{name}"][-1] for name in expected} == expected


def test_a_seed_fixes_the_run_and_leaves_the_global_generators_alone():
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()

    def reseed(seed):
        torch.manual_seed(seed), np.random.seed(seed), random.seed(seed)

    models = [classifier(nn.Dropout(0.5)) for _ in range(3)]
    for index, (model, seed) in enumerate(zip(models, (7, 7, 8), strict=True)):
        reseed(index)
        expected = draws()
        reseed(index)
        train(model, seed=seed, batch_size=5)
        assert draws() == expected
    assert_same_weights(models[0], models[1], exactly=True)
    assert not torch.equal(models[0][0].weight, models[2][0].weight)


def test_another_kind_of_numpy_generator_changes_nothing_and_is_left_alone():
    def draws():
        seen = []
        train(classifier(), callbacks=[Hook(on_step_end=lambda _: seen.append(np.random.rand()))])
        return seen

    expected, usual = draws(), np.random.get_bit_generator()
    twin = np.random.RandomState(np.random.Philox(5))
    np.random.set_bit_generator(np.random.Philox(5))
    try:
        assert np.random.randn() == twin.randn()  # It keeps a second normal number for later.
        assert draws() == expected
        assert np.random.randn(3).tolist() == twin.randn(3).tolist()
    finally:
        np.random.set_bit_generator(usual)


def test_without_a_seed_the_run_follows_manual_seed():
    def run(seed):
        model = classifier()
        torch.manual_seed(seed)
        return train(model, seed=None, batch_size=5)["loss"]

    assert run(3) == run(3) != run(4)


def test_trains_in_training_mode_and_puts_the_mode_back():
    model, modes = classifier().eval(), []
    hook = Hook(on_step_end=lambda run: modes.append(model[0].training))
    with torch.no_grad():
        train(model, epochs=2, validation=points(9), callbacks=[hook])
    assert modes == [True, True]
    assert not any(module.training for module in model.modules())


def test_compile_trains_through_the_compiler():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    model = classifier()
    train(model, compile={"backend": backend}, shuffle=False)
    assert graphs
    assert_same_weights(model, train_by_hand(classifier(), points(), batch_size=32))


def test_a_non_finite_loss_stops_before_the_weights_or_statistics_are_damaged():
    model, (x, y) = classifier(nn.BatchNorm1d(8)), points()
    expected = train_by_hand(copy.deepcopy(model), (x[:10], y[:10]), batch_size=5)
    x[12, 0] = torch.nan
    with pytest.raises(FloatingPointError, match="the loss is nan at step 3"):
        train(model, (x, y), batch_size=5, shuffle=False)
    assert_same_weights(model, expected)


def test_a_non_finite_term_is_named():
    with pytest.raises(FloatingPointError, match="the loss 'b' is inf at step 1"):
        train(classifier(), loss=lambda y, _: {"a": y.mean(), "b": y.mean() + torch.inf})


def test_a_non_finite_gradient_is_found_in_any_dtype():
    x, y = points()
    with pytest.raises(FloatingPointError, match="gradient is not at step 1"):
        train(classifier().double(), (x.double(), y), loss=lambda y, _: (0 * y).sqrt().mean())


def test_a_non_finite_gradient_stops_too_unless_the_optimizer_is_to_handle_it():
    model, options = classifier(), {"loss": lambda y, _: (y - y.detach()).abs().sqrt().mean()}
    with pytest.raises(FloatingPointError, match="gradient is not at step 1"):
        train(model, **options)
    skipping = optimizers.apply_if_finite(optimizers.sgd(0.1), 5)
    train(model, optimizer=skipping, check_finite=False, **options)
    assert_same_weights(model, classifier(), exactly=True)


def test_sparse_gradients_train():
    model = nn.Embedding(5, 3, sparse=True)
    data = torch.arange(10) % 5, torch.arange(10) % 5 % 3
    expected = train_by_hand(copy.deepcopy(model), data, batch_size=6)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    train(model, data, optimizer=optimizer, batch_size=3, accumulate=2, shuffle=False)
    assert_same_weights(model, expected)


X, Y = points()


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": (X[:, :3], Y)}, RuntimeError, r"first training batch: inputs float32 \(23, 3\)"),
        ({"validation": (X[:, :3], Y)}, RuntimeError, "first validation batch"),
        ({"data": (X, Y[:, None])}, rv.ShapeError, r"target.squeeze\(1\)"),
        ({"data": (X, X[:, :1]), "loss": nn.MSELoss()}, rv.ShapeError, "would broadcast"),
        ({"data": (X, None)}, TypeError, "target to be a tensor"),
        ({"metrics": ["precision"]}, rv.ShapeError, "precision: "),
        ({"metrics": ["acuracy"]}, ValueError, "did you mean 'accuracy'"),
        ({"metrics": [lambda y, t: 0]}, ValueError, "pass a dict"),
        ({"metrics": {"loss": "accuracy"}}, ValueError, "both a metric and a loss"),
        ({"metrics": {"epoch": "accuracy"}}, ValueError, "logged as 'epoch'"),
        ({"loss": lambda y, t: {"epoch": y.sum()}}, ValueError, "logged as 'epoch'"),
        ({"metrics": {"step/loss": "accuracy"}}, ValueError, "logged as 'step/loss'"),
        ({"metrics": {"val_loss": "accuracy"}, "validation": (X, Y)}, ValueError, "'val_loss'"),
        ({"loss": "mse"}, ValueError, "did you mean 'mean_squared_error'"),
        ({"loss": nn.MSELoss}, TypeError, r"pass MSELoss\(...\)"),
        ({"loss": {"a": "huber"}}, TypeError, "needs a dict of outputs"),
        ({"loss": lambda y, t: y}, rv.ShapeError, r"scalar, got \(23, 3\)"),
        ({"loss": lambda y, t: y.sum().item()}, TypeError, "a tensor, got float"),
        ({"loss": lambda y, t: y.sum().detach()}, ValueError, "does not depend on any trainable"),
        ({"loss": lambda y, t: {"loss": y.sum(), "a": y.sum()}}, ValueError, "name of their sum"),
        ({"loss_weights": {"los": 2}}, ValueError, "did you mean 'loss'"),
        ({"optimizer": optimizers.adam}, TypeError, r"optimizers.adamw\(1e-3\)"),
        ({"optimizer": torch.optim.SGD([X], 0.1)}, ValueError, "not the model's"),
        ({"optimizer": torch.optim.LBFGS([X])}, TypeError, "write that loop by hand"),
        ({"epochs": 1.5}, ValueError, "epochs must be an integer"),
        ({"batch_size": 0}, ValueError, "batch_size must be an integer of at least 1"),
        ({"accumulate": 0}, ValueError, "accumulate must be"),
        ({"precision": "bfloat"}, ValueError, "did you mean 'bfloat16'"),
        ({"strategy": "fsdp2"}, ValueError, "did you mean 'fsdp'"),
        ({"compile": "max-autotune"}, TypeError, "compile is True, False or a dict"),
        ({"callbacks": [print]}, TypeError, "training.Callback"),
        ({"resume": True}, ValueError, "Checkpoint"),
    ],
)
def test_a_mistake_is_reported_before_anything_happens(options, error, message):
    model = classifier(nn.BatchNorm1d(8))
    started = Hook(on_fit_start=lambda run: pytest.fail("training started"))
    with pytest.raises(error, match=message):
        train(model, **{"callbacks": [started]} | options)
    assert_same_weights(model, classifier(nn.BatchNorm1d(8)), exactly=True)


def test_an_error_in_a_later_step_says_which_and_on_what():
    y = Y.clone()
    y[-1] = 7
    with pytest.raises(IndexError, match=r"in step 3: inputs float32 \(3, 4\), targets int64"):
        train(classifier(), (X, y), batch_size=10, shuffle=False)


def test_a_ranvier_model_checks_the_first_batch_at_its_entry():
    model = rv.Sequential("batch 5", L.Dense(3))
    with pytest.raises(rv.ShapeError, match=r"(?s)\(batch, 5\).*first training batch"):
        train(model)


def test_a_meta_model_gets_the_weights_of_its_seed():
    meta, real = (rv.Sequential("batch 4", L.Dense(3), seed=4, device=d) for d in ("meta", "cpu"))
    train(meta, optimizer=torch.optim.SGD(meta.parameters(), 0.1))
    assert_same_weights(meta, train_by_hand(real, points(), batch_size=32))


def test_weights_that_exist_are_never_drawn_again():
    with pytest.raises(ValueError, match="0.weight has values"):
        train(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3, device="meta")))


@pytest.mark.filterwarnings("ignore:`torch.jit.script`")
def test_a_scripted_module_trains():
    model = torch.jit.script(classifier(nn.BatchNorm1d(8)))
    train(model, batch_size=8, shuffle=False, validation=points(9))
    assert_same_weights(model, train_by_hand(classifier(nn.BatchNorm1d(8)), points(), batch_size=8))


def test_lazy_modules_train():
    model = nn.Sequential(nn.LazyLinear(3), nn.LazyBatchNorm1d())
    losses = train(model, epochs=2)["loss"]
    assert losses[1] < losses[0]


def test_a_frozen_model_is_refused():
    with pytest.raises(ValueError, match="no parameters to train"):
        train(classifier().requires_grad_(False))


def test_none_stands_for_no_metrics_and_no_callbacks():
    assert list(train(classifier(), metrics=None, callbacks=None)) == ["loss"]
