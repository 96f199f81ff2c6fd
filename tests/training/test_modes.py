"""A model is switched between modes as its own `train` would, and safely from several threads."""

import copy
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import ranvier as rv
from ranvier import training

from .common import Hook, assert_same_weights, classifier, points, train, train_by_hand

X, Y = points()


class Cached(nn.Linear):
    """Doubles its weight, once and for all while it is in evaluation mode."""

    def __init__(self):
        super().__init__(8, 8)
        self.doubled = False

    def train(self, mode=True):
        if self.doubled == mode:
            self.weight.data *= 0.5 if mode else 2
            self.doubled = not mode
        return super().train(mode)

    def forward(self, x):
        return nn.functional.linear(x, self.weight * (1 if self.doubled else 2), self.bias)


@pytest.mark.parametrize("start", [True, False])
def test_a_module_that_overrides_train_is_switched_back_through_it(start, tmp_path):
    original = classifier(Cached())
    expected = train_by_hand(copy.deepcopy(original), (X, Y), batch_size=8, epochs=3)
    options = {"batch_size": 8, "shuffle": False, "validation": (X, Y), "resume": True}
    for epochs in (2, 3):
        model = copy.deepcopy(original).train(start)
        train(model, epochs=epochs, callbacks=[training.Checkpoint(tmp_path)], **options)
    rv.predict(model, X)
    assert_same_weights(model, expected.train(start))


def test_a_part_in_evaluation_mode_stays_so_also_if_it_is_shared():
    part = Cached()
    model = classifier(nn.Sequential(part), nn.Sequential(part))
    part.eval()
    rv.predict(model, X)
    assert [m for m in model.modules() if not m.training] == [part] and part.doubled


def exported(model):
    batch = ({0: torch.export.Dim.DYNAMIC},)
    return torch.export.export(model, (X,), dynamic_shapes=batch).module()


def test_an_exported_module_is_evaluated_and_trained():
    original = classifier(nn.BatchNorm1d(8), nn.Dropout(0.5)).eval()
    model = nn.Sequential(exported(copy.deepcopy(original)), nn.Dropout(0.5))
    torch.testing.assert_close(rv.predict(model, X), original(X))
    assert model[1].training
    train(model[0], shuffle=False, validation=(X, Y))
    assert_same_weights(model[0], train_by_hand(original, (X, Y), batch_size=32))


@pytest.mark.parametrize("layer", [nn.BatchNorm1d(8), nn.Dropout(0.5)])
def test_a_module_that_was_exported_in_training_mode_is_not_evaluated(layer):
    with pytest.raises(ValueError, match="exported in training mode"):
        rv.predict(exported(classifier(layer)), X)


class Pausing:
    """One batch, which comes only when it is allowed to."""

    def __init__(self):
        self.asked, self.allowed = threading.Event(), threading.Event()

    def __iter__(self):
        self.asked.set()
        assert self.allowed.wait(30)
        yield X, Y


def measure(model, data):
    return rv.evaluate(model, data, loss="cross_entropy")


@pytest.mark.parametrize("call", [rv.predict, measure])
@pytest.mark.parametrize("pair", [(0, 0), (0, 1), (1, 0), (0, 2)])
def test_the_first_thread_to_finish_leaves_the_other_in_evaluation_mode(call, pair):
    shared = classifier(nn.BatchNorm1d(8), nn.Dropout(0.5))
    choices = nn.Sequential(shared, nn.Dropout(0.5).eval()), shared, nn.Sequential(shared)
    models, feeds = [choices[index] for index in pair], [Pausing(), Pausing()]
    modes = {module: module.training for model in choices for module in model.modules()}
    expected = call(shared, iter([(X, Y)]))
    random, filters = torch.get_rng_state(), list(warnings.filters)
    with ThreadPoolExecutor(2) as pool:
        results = []
        for model, feed in zip(models, feeds, strict=True):
            results.append(pool.submit(call, model, feed))
            assert feed.asked.wait(30)
        for result, feed in zip(results, feeds, strict=True):
            feed.allowed.set()
            torch.testing.assert_close(result.result(), expected)
    assert {module: module.training for module in modes} == modes
    assert torch.equal(torch.get_rng_state(), random) and warnings.filters == filters
    assert shared[1].num_batches_tracked == 0


def test_training_waits_for_a_thread_that_predicts():
    model, feed, results = classifier(nn.BatchNorm1d(8)), Pausing(), []
    expected = train_by_hand(copy.deepcopy(model), (X, Y), batch_size=8)

    def start(run):
        if run.step == 1:
            results.extend([copy.deepcopy(model).eval()(X), pool.submit(rv.predict, model, feed)])
            assert feed.asked.wait(30)
            threading.Timer(0.1, feed.allowed.set).start()

    with ThreadPoolExecutor(1) as pool:
        train(model, batch_size=8, shuffle=False, callbacks=[Hook(on_step_end=start)])
    torch.testing.assert_close(results[1].result(), results[0])
    assert_same_weights(model, expected)


def test_an_error_leaves_the_mode_as_it_was():
    model = classifier()
    with pytest.raises(RuntimeError):
        rv.predict(model, DataLoader(X[:, :2], 5))
    assert all(module.training for module in model.modules())
