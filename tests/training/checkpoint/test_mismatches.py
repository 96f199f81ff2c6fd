"""What may change between a checkpoint and the run that resumes it, and what may not."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from ranvier import optimizers as O, training
from tests.training.checkpoint.test_checkpoints import X, Y, attempt, interrupt
from tests.training.common import Hook, assert_same_weights, classifier, train


def resume(folder, model=None, **options):
    model = model or classifier()
    return train(model, callbacks=[training.Checkpoint(folder)], resume=True, **options)


def matrices(params):
    return {name: param.ndim > 1 for name, param in params.items()}


def halve(updates, state, params=None):
    return {name: -update / 2 for name, update in updates.items()}, state


def by_sign(updates, state, params=None):
    return {name: -update.sign() for name, update in updates.items()}, state


WRAPPERS = {
    "plain": lambda make: make(1e-3),
    "chain": lambda make: O.chain(O.clip(1.0), make(1e-3)),
    "masked": lambda make: O.masked(make(1e-3), True),
    "partition": lambda make: O.partition({True: make(1e-3), False: O.sgd(0.1)}, matrices),
    "finite": lambda make: O.apply_if_finite(make(1e-3), 3),
    "steps": lambda make: O.MultiSteps(make(1e-3), 2),
    "injected": lambda make: O.inject_hyperparams(make)(1e-3),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_another_optimizer_is_refused_wherever_it_stands(wrap, tmp_path):
    resume(tmp_path, optimizer=wrap(O.adam))
    with pytest.raises(ValueError, match=r"the optimizer was .*adam\(\).* and is now .*yogi\(\)"):
        resume(tmp_path, optimizer=wrap(O.yogi), epochs=2)
    assert len(resume(tmp_path, optimizer=wrap(O.adam), epochs=2)["loss"]) == 2


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (O.adam(1e-3), O.adam(1e-3, nesterov=True)),
        (O.sgd(0.1), O.sgd(0.1, momentum=0.9)),
        (O.adamw(1e-3), O.adamw(1e-3, mask=matrices)),
        (O.chain(O.clip(1.0), O.sgd(0.1)), O.chain(O.sgd(0.1), O.clip(1.0))),
        [O.GradientTransformation(lambda _: O.EmptyState(), f) for f in (halve, by_sign)],
    ],
)
def test_another_algorithm_with_the_same_state_is_refused(old, new, tmp_path):
    resume(tmp_path, optimizer=old)
    with pytest.raises(ValueError, match="the optimizer was"):
        resume(tmp_path, optimizer=new, epochs=2)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (O.adam(1e-3), O.adam(learning_rate=0.1, b1=0.5, nesterov=False)),
        (O.sgd(0.1, 0.9), O.chain(O.identity(), O.sgd(0.01, 0.5))),
        (O.adam(O.linear_schedule(0.1, 0, 9)), O.adam(O.cosine_decay_schedule(0.1, 20))),
        (O.chain(O.clip(1.0), O.sgd(0.1)), O.chain(O.clip(2.0), O.sgd(0.1))),
    ],
)
def test_numbers_schedules_and_spelling_may_change(old, new, tmp_path):
    first = resume(tmp_path, optimizer=old)
    assert resume(tmp_path, optimizer=new, epochs=3)["loss"][:-2] == first["loss"]


def test_the_learning_rate_is_the_checkpoints_unless_a_callback_sets_it(tmp_path):
    def start(run):
        rates.append(run.optimizer.param_groups[0]["lr"])
        run.optimizer.param_groups[0]["lr"] /= 2

    rates, callbacks = [], [training.Checkpoint(tmp_path), Hook(on_fit_start=start)]
    for epochs, rate in ((1, 0.5), (2, 0.1), (3, 0.1)):
        train(classifier(), optimizer=O.sgd(rate), epochs=epochs, callbacks=callbacks, resume=True)
    assert rates == [0.5, 0.25, 0.125]


def test_a_torch_optimizer_over_other_parameters_is_refused(tmp_path):
    model = classifier(nn.Linear(8, 8))
    resume(tmp_path, model, optimizer=torch.optim.Adam([model[0].bias, model[1].bias]))
    with pytest.raises(ValueError, match="in another order"):
        resume(tmp_path, model, optimizer=torch.optim.Adam([model[1].bias, model[0].bias]))


@pytest.mark.parametrize(
    "form", [lambda *pair: pair, lambda *pair: DataLoader(TensorDataset(*pair), 6)]
)
@pytest.mark.parametrize("other", [(X + 1, Y), (X, Y.flip(0)), (X.flip(0), Y.flip(0))])
def test_other_data_is_refused_within_an_epoch_and_taken_between_two(form, other, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        attempt(tmp_path, interrupt(3), data=form(X, Y))
    with pytest.raises(ValueError, match="within an epoch, and the data now has other values"):
        attempt(tmp_path, data=form(*other))
    attempt(tmp_path, data=form(X.clone(), Y.clone()), epochs=1)
    assert len(attempt(tmp_path, data=form(*other))[1]["loss"]) == 3


def test_weights_that_the_model_cannot_hold_are_refused(tmp_path):
    model, tied = (classifier(nn.Linear(8, 8), nn.Linear(8, 8)) for _ in range(2))
    model.register_buffer("total", torch.tensor(1e5))
    resume(tmp_path, model)
    tied.register_buffer("total", torch.tensor(0.0).half())
    tied[1].weight = tied[2].weight
    before = classifier(nn.Linear(8, 8), nn.Linear(8, 8))
    with pytest.raises(
        ValueError, match=r"(?s)total holds 100000.0.*1.weight and 2.weight are tied"
    ):
        resume(tmp_path, tied)
    assert_same_weights(tied[0], before[0], exactly=True)
