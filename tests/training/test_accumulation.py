"""Several batches give the gradient of one large batch, whatever each term of the loss counts."""

import copy
import functools
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as nnf

import ranvier as rv
from ranvier import functional as F

from .common import Hook, assert_same_weights, classifier, points, train, train_by_hand

X, Y = points()
PADDED = torch.where(torch.arange(23) < 3, -100, Y)
WEIGHT = torch.tensor([0.2, 3.0, 1.0])

# Each term as Ranvier computes it, and as torch does.
TERMS = {
    "kept": (F.cross_entropy, nnf.cross_entropy),
    "weighted": [functools.partial(f, weight=WEIGHT) for f in (F.cross_entropy, nnf.cross_entropy)],
    "sum": [lambda y, _, f=f: f(y, 0 * y, reduction="sum") for f in (F.huber, nnf.huber_loss)],
    "mean": [lambda y, _: y.abs().mean()] * 2,
}


def terms(*names):
    return lambda y, t: {name: TERMS[name][0](y, t) for name in names}


@pytest.mark.parametrize("accumulate", [2, 4])
@pytest.mark.parametrize("names", [*itertools.combinations(TERMS, 2), tuple(TERMS)], ids="+".join)
def test_each_term_is_divided_by_its_own_count(names, accumulate):
    def oracle(y, t):
        return sum(TERMS[name][1](y, t) for name in names) - 0.5 * TERMS[names[0]][1](y, t)

    model, size = classifier(), 3 * accumulate
    options = {"loss": terms(*names), "loss_weights": {names[0]: 0.5}, "shuffle": False}
    history = train(model, (X, PADDED), batch_size=3, accumulate=accumulate, **options)
    assert_same_weights(model, train_by_hand(classifier(), (X, PADDED), oracle, batch_size=size))
    whole = train(classifier(), (X, PADDED), batch_size=size, **options)
    torch.testing.assert_close(dict(history), dict(whole), rtol=1e-5, atol=0)


def test_a_step_that_starts_over_sees_each_batch_once_with_the_same_dropout():
    middle = classifier(nn.BatchNorm1d(8), nn.Dropout(0.5))
    model = nn.Sequential(nn.LeakyReLU(0.5, inplace=True), middle)
    twin, states = copy.deepcopy(model), []
    start = Hook(on_epoch_start=lambda run: states.append(torch.get_rng_state()))
    options = {"batch_size": 8, "accumulate": 3, "shuffle": False, "callbacks": [start]}
    train(model, (X, PADDED), loss=terms("kept", "sum"), **options)

    torch.set_rng_state(states[0])
    outputs = torch.cat([twin(x.clone()) for x in X.split(8)])
    sum(TERMS[name][1](outputs, PADDED) for name in ("kept", "sum")).backward()
    torch.optim.SGD(twin.parameters(), 0.1).step()
    assert_same_weights(model, twin)


def test_terms_whose_counts_keep_in_step_take_one_pass():
    model, sizes = classifier(), []
    model.register_forward_hook(lambda module, inputs, output: sizes.append(len(output)))
    start = Hook(on_fit_start=lambda run: sizes.clear())
    train(model, loss=terms("kept", "mean"), batch_size=7, accumulate=4, callbacks=[start])
    assert sizes == [7, 7, 7, 2]


@pytest.mark.filterwarnings("ignore:.logits. nll_loss")
@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        (nnf.cross_entropy, Y.where(torch.arange(23) % 4 > 0, -100)),
        (functools.partial(nnf.cross_entropy, weight=WEIGHT), Y),
        (nn.NLLLoss(WEIGHT, ignore_index=1), Y),
        (nn.MSELoss(reduction="sum"), X[:, :3]),
        (functools.partial(nnf.l1_loss, reduction="sum"), X[:, :3]),
        (nn.BCEWithLogitsLoss(WEIGHT), X[:, :3].sigmoid()),
    ],
)
def test_torchs_own_losses_are_counted_as_torch_counts_them(loss, targets):
    model, data = classifier(), (X, targets)
    values = rv.evaluate(model, data, loss=loss, metrics={"again": loss}, batch_size=5)
    assert [*values.values()] == pytest.approx([loss(model(X), targets).item()] * 2)
    train(model, data, loss=loss, batch_size=6, accumulate=2, shuffle=False)
    assert_same_weights(model, train_by_hand(classifier(), data, loss, batch_size=12))
