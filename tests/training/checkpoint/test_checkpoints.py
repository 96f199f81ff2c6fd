"""A run interrupted anywhere resumes to the same weights, from files that are safe to open."""

import json
import math
import os
import pickle
import random
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ranvier import optimizers, training
from ranvier.training.checkpoint import storage
from ranvier.training.checkpoint.state_json import decode, encode
from tests.training.common import Hook, assert_same_weights, classifier, points, train

X, Y = points(22)


class Noisy(Dataset):
    """Augments with all three global generators."""

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index] + 0.1 * (torch.rand(4) + np.random.rand() + random.random()), Y[index]


class Shuffled(IterableDataset):
    def __iter__(self):
        rows = list(range(len(X)))
        while rows:
            yield Noisy()[rows.pop(int(torch.randint(len(rows), ())))]


def interrupt(step):
    def on_step_end(run):
        if run.step == step:
            raise KeyboardInterrupt

    return Hook(on_step_end=on_step_end)


def attempt(folder, *callbacks, data=(X, Y), every=1, torch_optimizer=False, **options):
    """What a script does each time it is started: it makes everything anew."""
    model = classifier(nn.BatchNorm1d(8), nn.Dropout(0.3))
    optimizer = optimizers.adamw(optimizers.cosine_decay_schedule(0.05, 20))
    callbacks = [training.Checkpoint(folder, every=every), *callbacks]
    if torch_optimizer:
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 9], 0.5)
        callbacks.append(training.Scheduler(scheduler, per="step"))
    defaults = {"optimizer": optimizer, "epochs": 3, "batch_size": 6, "metrics": ["accuracy"]}
    return model, train(model, data, callbacks=callbacks, resume=True, **defaults | options)


def assert_resumes(tmp_path, steps, callbacks=tuple, **options):
    expected, history = attempt(tmp_path / "whole", *callbacks(), **options)
    for step in steps:
        with pytest.raises(KeyboardInterrupt):
            attempt(tmp_path / "cut", *callbacks(), interrupt(step), **options)
    taken = []
    count = Hook(on_step_end=lambda run: taken.append(run.step))
    model, resumed = attempt(tmp_path / "cut", *callbacks(), count, **options | {"seed": None})
    assert taken[0] > 1
    assert_same_weights(model, expected, exactly=True)
    assert resumed == history


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"every": None},
        {"every": 4, "validation": points(9)},
        {"torch_optimizer": True},
        {"accumulate": 3, "epochs": 4},
        {"precision": "float16"},
        {"data": Noisy()},
        {"data": Shuffled()},
        {"data": DataLoader(Noisy(), 6, True, generator=torch.Generator().manual_seed(1))},
        pytest.param(
            {"data": DataLoader(Noisy(), 6, True, num_workers=2)}, marks=pytest.mark.interop
        ),
    ],
    ids=lambda options: "-".join(options),
)
def test_resuming_gives_identical_weights_and_history(tmp_path, options):
    assert_resumes(tmp_path, (3, 5, 7), **options)


@pytest.mark.interop
def test_a_torchmetrics_object_resumes_within_an_epoch(tmp_path):
    from torchmetrics import classification

    metrics = [classification.MulticlassAUROC(3), classification.MulticlassF1Score(3)]
    assert_resumes(tmp_path, (3, 5, 7), metrics=metrics)


def test_callbacks_resume_too(tmp_path):
    def callbacks():
        return (
            training.ReduceOnPlateau("loss", mode="max", patience=2),
            training.EarlyStopping("loss", mode="max", patience=4),
            training.CSVLogger(tmp_path / "log.csv"),
        )

    assert_resumes(tmp_path, (10, 15), callbacks, epochs=9)
    rows = (tmp_path / "log.csv").read_text().splitlines()[1:]
    assert [row.split(",")[0] for row in rows] == ["1", "2", "3", "4", "5"]

    expected, _ = attempt(tmp_path / "again", *callbacks(), epochs=9)
    model, _ = attempt(tmp_path / "again", *callbacks(), interrupt(21), epochs=9)
    assert_same_weights(model, expected, exactly=True)


def test_a_stopped_or_finished_run_can_go_on(tmp_path):
    expected, history = attempt(tmp_path / "whole")
    attempt(tmp_path / "cut", Hook(on_step_end=lambda run: run.step == 3 and run.stop()), every=99)
    assert os.listdir(tmp_path / "cut") == ["step-00000003-epoch-0000"]
    attempt(tmp_path / "cut", epochs=2, every=99)
    model, resumed = attempt(tmp_path / "cut", every=99)
    assert_same_weights(model, expected, exactly=True)
    assert resumed == history


def test_tied_and_strided_weights_are_saved(tmp_path):
    def make():
        model = classifier(nn.Linear(8, 8), nn.Linear(8, 8))
        model[1].weight = model[2].weight = nn.Parameter(model[1].weight.detach().T)
        return model

    first, second = make(), make()
    train(first, callbacks=[training.Checkpoint(tmp_path)])
    train(second, callbacks=[training.Checkpoint(tmp_path)], resume=True, epochs=0)
    assert_same_weights(first, second, exactly=True)
    assert second[1].weight is second[2].weight
    (file,) = tmp_path.glob("*/shared/tensors.safetensors")
    assert set(load_file(file)) == {f"model/{name}" for name, _ in first.named_parameters()}


class Negated(nn.Linear):
    """Version 1 stored its weight with the other sign."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version") != 2:
            state[f"{prefix}weight"] = -state[f"{prefix}weight"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("restore_best", [False, True])
def test_a_module_is_told_the_version_of_its_state(restore_best, tmp_path):
    def run(name, epochs):
        model = classifier(Negated(8, 8))
        best = training.EarlyStopping("loss", mode="max", restore_best=restore_best)
        callbacks = [training.Checkpoint(tmp_path / name), best]
        train(model, callbacks=callbacks, epochs=epochs, resume=True)
        return model

    run("cut", 1)
    assert_same_weights(run("cut", 2), run("whole", 2), exactly=True)


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse(1),
        lambda x: torch.sparse_coo_tensor([[7, 7], [1, 1]], x[0, :2], (10**9, 10**9)),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_sparse_csc(),
        lambda x: x.to_sparse_bsr(2),
        lambda x: x.to_sparse_bsc(2),
        lambda x: (x.double() * 1j).conj(),
    ],
)
def test_a_sparse_or_complex_buffer_resumes(make, tmp_path):
    first, second = classifier(), classifier()
    for model in (first, second):
        model.register_buffer("table", make(torch.rand(4, 4).tril()))
        train(model, callbacks=[training.Checkpoint(tmp_path)], resume=True)
    torch.testing.assert_close(second.table, first.table, rtol=0, atol=0)


def test_only_old_checkpoints_are_removed(tmp_path):
    (tmp_path / "notes.partial").mkdir()
    (tmp_path / "step-00000009-epoch-0000.partial").mkdir()
    attempt(tmp_path, every=None)
    kept = ["notes.partial", "step-00000008-epoch-0002", "step-00000012-epoch-0003"]
    assert sorted(os.listdir(tmp_path)) == kept
    with pytest.raises(FileExistsError, match="resume=True"):
        train(classifier(), callbacks=[training.Checkpoint(tmp_path)])
    assert sorted(os.listdir(tmp_path)) == kept


def test_a_failed_write_leaves_the_last_checkpoint_whole(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError("no space left")

    expected, _ = attempt(tmp_path / "whole")
    attempt(tmp_path / "cut", epochs=1)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="no space"):
        patch.setattr(os, "fsync", full)
        attempt(tmp_path / "cut")
    assert storage.finished(tmp_path / "cut")[-1].name == "step-00000004-epoch-0001"
    assert_same_weights(attempt(tmp_path / "cut")[0], expected, exactly=True)


def test_a_checkpoint_of_another_run_changes_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        attempt(tmp_path, interrupt(3))
    with pytest.raises(ValueError, match="stopped within an epoch"):
        attempt(tmp_path, batch_size=8)
    with pytest.raises(ValueError, match="the optimizer was .* and is now 'Adam'"):
        attempt(tmp_path, torch_optimizer=True)
    model = classifier(nn.Linear(8, 8))
    with pytest.raises(
        ValueError, match=r"(?s)1.weight is \(8,\) in the .*3.bias is only in the model"
    ):
        train(model, callbacks=[training.Checkpoint(tmp_path)], resume=True)
    assert_same_weights(model, classifier(nn.Linear(8, 8)), exactly=True)


def test_state_that_cannot_be_saved_is_refused_at_the_start(tmp_path):
    hook = Hook(state_dict=lambda: {"file": Path()}, on_step_end=lambda run: pytest.fail("started"))
    with pytest.raises(TypeError, match="cannot hold callbacks/Hook_0/file"):
        attempt(tmp_path, hook)


def test_state_survives_json():
    state = {
        "numbers": [1, 2.5, math.inf, -math.inf, None, True, "$text", 2**70],
        "keys": {0: (1, (2,)), "0": {"$tensor": "x"}, (1, 2): Counter({3: 2})},
    }
    restored = decode(json.loads(json.dumps(encode(state, {}), allow_nan=False)), {})
    assert repr(restored) == repr(state)

    tensors = {}
    state = {0: torch.ones(2), "0": torch.eye(2).to_sparse(1), "array": np.eye(2, dtype="uint32")}
    torch.testing.assert_close(
        decode(json.loads(json.dumps(encode(state, tensors))), tensors), state
    )


FIXTURES = Path(__file__).parents[1] / "fixtures"


def fixture_run(folder, *callbacks, **options):
    """The run whose first six steps are in each of the `fixtures`. Nothing in it is random."""
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[0.5, -0.5]]), "bias": torch.zeros(1)})
    x = torch.arange(16.0).double().view(8, 2).sin().float()  # the same bits on every machine
    history = train(
        model,
        (x, x.sum(1, keepdim=True)),
        loss="mean_squared_error",
        optimizer=optimizers.adamw(optimizers.linear_schedule(0.1, 0.01, 12), weight_decay=0.1),
        epochs=3,
        batch_size=2,
        shuffle=False,
        callbacks=[
            training.Checkpoint(folder, every=6),
            training.EarlyStopping("loss"),
            *callbacks,
        ],
        resume=True,
        **options,
    )
    return model, history


def fixture_run_by_hand():
    model = nn.Linear(2, 1)
    model.load_state_dict({"weight": torch.tensor([[0.5, -0.5]]), "bias": torch.zeros(1)})
    optimizer, losses = torch.optim.AdamW(model.parameters(), weight_decay=0.1), []
    for step, x in enumerate(torch.arange(16.0).view(8, 2).sin().split(2) * 3):
        optimizer.param_groups[0]["lr"] = 0.1 - 0.09 * step / 12
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)))
        losses[-1].backward()
        optimizer.step()
    return model, torch.stack(losses).view(3, 4).mean(1).tolist()


@pytest.fixture
def saved(tmp_path):
    shutil.copytree(FIXTURES / "version_1", tmp_path / "run")
    return tmp_path / "run" / "step-00000006-epoch-0001"


@pytest.mark.parametrize(
    "name", ["version_1", "version_1_sharded", "version_2", "version_2_sharded"]
)
def test_every_version_resumes_without_pickle(tmp_path, monkeypatch, name):
    shutil.copytree(FIXTURES / name, tmp_path / "run")
    for module, loader in ((pickle, "load"), (pickle, "loads"), (torch, "load")):
        monkeypatch.setattr(module, loader, lambda *args, **kwargs: pytest.fail("unpickled"))
    steps = []
    model, history = fixture_run(tmp_path / "run", Hook(on_step_end=lambda r: steps.append(r.step)))
    expected, losses = fixture_run_by_hand()
    assert steps == [7, 8, 9, 10, 11, 12]
    assert_same_weights(model, expected)
    assert history["loss"] == pytest.approx(losses, rel=1e-5)


def edit(change):
    def damage(path):
        index = json.loads((path / "run.json").read_text())
        change(index)
        (path / "run.json").write_text(json.dumps(index))

    return damage


def overwrite(path):
    file = path / "shared/tensors.safetensors"
    file.write_bytes(b"\xff" * file.stat().st_size)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit(lambda index: index.update(version=3)), "version 3, and this release reads up to 2"),
        (edit(lambda index: index.update(format="other")), "its format is 'other'"),
        (edit(lambda index: index["state"].pop("optimizer")), "it lacks 'optimizer'"),
        (edit(lambda index: index["state"].update(scaler={"$code": "1"})), "unknown kind of value"),
        (lambda path: os.truncate(path / "run.json", 99), "is damaged"),
        (lambda path: (path / "run.json").write_text("[" * 100_000), "is damaged"),
        (lambda path: (path / "run.json").unlink(), "is damaged"),
        (
            lambda path: os.truncate(path / "shared/tensors.safetensors", 99),
            "not the file that was",
        ),
        (lambda path: (path / "rank-0.safetensors").unlink(), "rank-0.safetensors is missing"),
        (overwrite, "is damaged"),
    ],
)
def test_a_bad_checkpoint_is_a_clear_error(saved, damage, message):
    damage(saved)
    with pytest.raises(ValueError, match=message):
        fixture_run(saved.parent)
