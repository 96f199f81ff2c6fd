"""Scenarios that run unchanged in one process and under `torchrun`.

torchrun --nproc-per-node 2 -m tests.training.distributed_script FOLDER
"""

import contextlib
import functools
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, Subset, TensorDataset

import ranvier as rv
from ranvier import functional as F, layers as L, optimizers, training

from .common import Hook, classifier, points, train
from .test_checkpoints import Noisy, attempt, interrupt

RANK = int(os.environ.get("RANK", 0))
SCENARIOS = {}


def scenario(**variants):
    def register(function):
        for name, options in (variants or {"": {}}).items():
            SCENARIOS[f"{function.__name__} {name}".strip()] = functools.partial(
                function, **options
            )
        return function

    return register


def outcome(model, history):
    weights = {
        k: v.full_tensor() if hasattr(v, "to_local") else v for k, v in model.state_dict().items()
    }
    return {"weights": weights, "history": dict(history)}


WEIGHTED = functools.partial(F.cross_entropy, ignore_index=1, weight=torch.tensor([0.3, 1, 2]))
FSDP = {"strategy": "fsdp"}


# 25 samples in batches of 6: the last batch leaves the second process with nothing.
@scenario(
    ddp={},
    fsdp=FSDP,
    weighted={"loss": WEIGHTED, "accumulate": 2},
    weighted_fsdp={"loss": WEIGHTED, "accumulate": 2, **FSDP},
    summed={"loss": functools.partial(F.cross_entropy, reduction="sum"), "accumulate": 2},
    terms={"loss": lambda y, t: {"kept": WEIGHTED(y, t), "size": y.square().mean()}},
    loader={"data": DataLoader(Subset(TensorDataset(*points(25)), range(25)), 6, shuffle=True)},
    compiled={"compile": {"backend": "eager"}, "batch_size": 25},
)
def plain(folder, **options):
    model = classifier()
    with torch.no_grad():
        model[0].weight += RANK  # An unseeded script starts each process differently.
    metrics = {
        "accuracy": "accuracy",
        "precision": lambda y, t: F.precision(y[:, 0], t == 0),
        "seen": lambda y, t: F.true_positives(t + 1, t + 1),
    }
    defaults = {"data": points(25), "batch_size": 6, "epochs": 2, "seed": 3 + RANK}
    return outcome(model, train(model, metrics=metrics, validation=points(7), **defaults | options))


@scenario()
def unused_parameter(folder):
    model = classifier()
    model.spare = nn.Parameter(torch.ones(2))
    return outcome(model, train(model, batch_size=6))


@scenario(ddp={}, fsdp=FSDP)
def tied(folder, **options):
    model = classifier(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[2].weight
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    return outcome(model, train(model, optimizer=optimizer, batch_size=6, **options))


@scenario(ddp={}, fsdp=FSDP)
def meta(folder, **options):
    layers = [L.Dense(16, activation="tanh") for _ in range(3)]
    model = rv.Sequential("batch 4", *layers, L.Dense(3), seed=2, device="meta")
    held = []

    def watch(*_):
        local = (getattr(p, "_local_tensor", p) for p in model.parameters())
        held.append(sum(p.numel() for p in local if not p.is_meta))

    for layer in model.children():
        layer.register_forward_pre_hook(watch)
    optimizer = optimizers.chain(optimizers.clip_by_global_norm(0.1), optimizers.adamw(0.01))
    history = train(model, optimizer=optimizer, batch_size=6, validation=points(7), **options)
    share = max(held) / sum(p.numel() for p in model.parameters())
    outputs = {"predicted": rv.predict(model, points(5)[0]).flatten().tolist()}
    return outcome(model, {**history, **outputs}) | {"share": share}


@scenario()
def meta_torch_layers(folder):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return outcome(model, train(model, optimizer=optimizer, batch_size=6, **FSDP))


@scenario(ddp={"wrap": nn.parallel.DistributedDataParallel}, fsdp={"wrap": fully_shard})
def wrapped_by_the_user(folder, wrap):
    model = classifier()
    given = wrap(model) if torch.distributed.is_initialized() else model
    return outcome(model, train(given, batch_size=6, accumulate=2, validation=points(7)))


@scenario()
def evaluated(folder):
    from torchmetrics.classification import MulticlassAUROC

    metrics = ["accuracy", MulticlassAUROC(3)]
    model = classifier()
    return outcome(
        model, rv.evaluate(model, points(25), loss=WEIGHTED, metrics=metrics, batch_size=6)
    )


@scenario()
def stopped_by_one(folder):
    model = classifier()
    stop = Hook(on_step_end=lambda run: run.rank == 0 and run.step == 5 and run.stop())
    logger = training.CSVLogger(folder / f"rank-{RANK}.csv")
    history = train(model, batch_size=6, epochs=3, callbacks=[stop, logger], progress=True)
    return outcome(model, history)


@scenario(ddp={}, fsdp=FSDP)
def non_finite(folder, **options):
    model, (x, y) = classifier(), points()
    x[7] = torch.nan  # Only the second process sees it.
    try:
        train(model, (x, y), batch_size=6, shuffle=False, **options)
    except FloatingPointError as error:
        return outcome(model, {}) | {"error": str(error)}


def unfrozen(folder):
    model = classifier()
    model[0].requires_grad_(False)
    try:
        train(model, epochs=2, callbacks=[Hook(on_epoch_end=lambda run: model.requires_grad_())])
    except RuntimeError as error:
        return str(error)


def resumed(folder, **options):
    def run(name, *callbacks):
        best = training.EarlyStopping("loss", mode="max", patience=9)
        return attempt(folder / name, best, *callbacks, data=Noisy(), every=2, **options)

    for step in (3, 7):
        with contextlib.suppress(KeyboardInterrupt):
            run("cut", interrupt(step))
    steps = []
    count = Hook(on_step_end=lambda run: steps.append(run.step))
    return outcome(*run("whole")), outcome(*run("cut", count)), steps


RESUMED = {
    "resumed ddp": resumed,
    "resumed fsdp": functools.partial(resumed, **FSDP),
    "resumed fsdp float16": functools.partial(
        resumed, torch_optimizer=True, precision="float16", **FSDP
    ),
}


if __name__ == "__main__":
    root, everything = Path(sys.argv[1]), SCENARIOS | RESUMED | {"unfrozen": unfrozen}
    results = {name: everything[name](root / name) for name in sys.argv[2:] or everything}
    torch.save(results, root / f"results-{RANK}.pt")
