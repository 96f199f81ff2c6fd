"""Mixed precision learns, and skips a step only where a smaller loss scale can help."""

import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import functional as F, optimizers, training

from .common import Hook, assert_same_weights, classifier, points, train, train_by_hand


@pytest.mark.parametrize("precision", ["bfloat16", torch.float16])
def test_mixed_precision_runs_in_half_and_keeps_float32_weights(precision):
    model, seen = classifier(), set()
    model.register_forward_hook(lambda module, inputs, output: seen.add(str(output.dtype)))
    train(model, precision=precision, batch_size=8, shuffle=False, validation=points(9))
    assert seen == {f"torch.{str(precision).removeprefix('torch.')}"}
    expected = train_by_hand(classifier(), points(), batch_size=8)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=2e-3)


@pytest.mark.parametrize("factor", [1e-8, 1e3])
def test_float16_scales_the_loss_so_gradients_neither_vanish_nor_overflow(factor):
    model = classifier()
    history = train(
        model,
        loss=lambda outputs, targets: factor * F.cross_entropy(outputs, targets),
        optimizer=optimizers.sgd(0.1 / factor),
        precision="float16",
        epochs=20,
    )
    assert history["loss"][-1] < 0.95 * history["loss"][0]


def test_a_gradient_beyond_float16_is_scaled_down():
    options = {"loss_weights": {"loss": 1e8}, "optimizer": optimizers.sgd(1e-9)}
    losses = train(classifier(), precision="float16", epochs=50, **options)["loss"]
    assert losses[-1] < 0.95 * losses[0]


def spoiled_by_class_one(outputs, targets):
    """A finite loss, whose gradient is NaN if a target is 1."""
    zeros = (outputs - outputs.detach())[targets == 1]
    return F.cross_entropy(outputs, targets) + zeros.abs().sqrt().sum()


@pytest.mark.parametrize("batch_size", [1, 32], ids=["some_batches", "every_batch"])
def test_float16_reports_a_gradient_that_no_scale_makes_finite(batch_size):
    model = classifier()
    options = {"precision": "float16", "batch_size": batch_size, "epochs": 17}
    with pytest.raises(FloatingPointError, match="gradient is not at step"):
        train(model, loss=spoiled_by_class_one, **options)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_without_the_check_float16_skips_such_batches_and_learns_from_the_others():
    model, expected, (x, y) = classifier(), classifier(), points()
    options = {"batch_size": 1, "shuffle": False, "epochs": 8, "optimizer": optimizers.sgd(0.1)}
    bad = x[y == 1][:1].expand(30, 4), torch.ones(30, dtype=torch.int64)
    good = x[y != 1][:2], y[y != 1][:2]
    data = tuple(map(torch.cat, zip(bad, good, strict=True)))
    train(
        model, data, loss=spoiled_by_class_one, precision="float16", check_finite=False, **options
    )
    train_by_hand(expected, good, batch_size=1, epochs=8)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=5e-3)


def test_a_run_that_skipped_every_step_says_so():
    with pytest.warns(UserWarning, match="no step updated the weights"):
        train(classifier(), loss=spoiled_by_class_one, precision="float16")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fused", [False, True])
def test_a_scheduler_counts_only_the_steps_that_update(fused):
    model, weights = classifier(), [classifier()[0].weight]
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, fused=fused)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    keep = Hook(on_step_end=lambda run: weights.append(model[0].weight.clone()))
    options = {"callbacks": [training.Scheduler(scheduler, per="step"), keep], "epochs": 12}
    train(model, optimizer=optimizer, loss_weights={"loss": 100}, precision="float16", **options)
    updates = sum(not torch.equal(*weights[i : i + 2]) for i in range(12))
    assert 0 < scheduler.last_epoch == updates < 12


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_finite_gradients_whose_norm_overflows_are_accepted(dtype):
    model, large = nn.Linear(9, 1, bias=False, dtype=dtype), torch.finfo(dtype).max / 2
    optimizer = torch.optim.SGD([nn.init.zeros_(model.weight)], 0.5)
    x = torch.full((1, 9), large, dtype=dtype)
    train(model, (x, None), loss=lambda y, _: y.sum(), optimizer=optimizer)
    assert torch.equal(model.weight, -x / 2)


@pytest.mark.parametrize(
    ("outer", "given", "expected"),
    [
        ({"dtype": torch.bfloat16}, None, "bfloat16"),
        ({"dtype": torch.float16}, None, "float16"),
        ({"dtype": torch.float16}, "bfloat16", "bfloat16"),
        ({"dtype": torch.bfloat16}, "float32", None),
        ({"enabled": False}, "bfloat16", "bfloat16"),
    ],
)
def test_the_callers_autocast_is_the_default_precision(outer, given, expected):
    model, twin, (x, _) = classifier(), classifier(), points()
    options = {"epochs": 3, "batch_size": 8, "validation": points(9), "metrics": "accuracy"}
    reference = train(twin, precision=expected, **options)
    with torch.autocast("cpu", **outer):
        model(x)  # It leaves cast weights in autocast's cache.
        history = train(model, precision=given, **options)
        assert torch.equal(
            rv.predict(model, x, precision=expected), rv.predict(twin, x, precision=expected)
        )
    assert dict(history) == dict(reference)
    assert_same_weights(model, twin, exactly=True)
