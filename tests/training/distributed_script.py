"""Scenarios that run unchanged in one process and under `torchrun`.

torchrun --nproc-per-node 2 -m tests.training.distributed_script FOLDER
"""

import contextlib
import functools
import os
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Subset, TensorDataset

import ranvier as rv
from ranvier import functional as F, layers as L, optimizers, training

from .checkpoint.test_checkpoints import Noisy, attempt, interrupt
from .common import Hook, classifier, points, train
from .reads import counting_reads, reading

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
TERMS = {
    "loss": lambda y, t: {"kept": WEIGHTED(y, t), "sum": F.huber(y, 0 * y, reduction="sum")},
    "loss_weights": {"sum": 0.05},
    "accumulate": 3,
}


# 25 samples in batches of 6: the last batch leaves the second process with nothing.
@scenario(
    ddp={},
    fsdp=FSDP,
    weighted={"loss": WEIGHTED, "accumulate": 2},
    weighted_fsdp={"loss": WEIGHTED, "accumulate": 2, **FSDP},
    summed={"loss": functools.partial(F.cross_entropy, reduction="sum"), "accumulate": 2},
    terms={"loss": lambda y, t: {"kept": WEIGHTED(y, t), "size": y.square().mean()}},
    accumulated_terms=TERMS,
    accumulated_terms_fsdp=TERMS | FSDP,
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


DDP = nn.parallel.DistributedDataParallel
STATIC = functools.partial(DDP, static_graph=True)


@scenario(
    ddp={"wrap": DDP},
    static={"wrap": STATIC, "accumulate": 1},
    static_terms={"wrap": STATIC, **TERMS},
    finding_unused={"wrap": functools.partial(DDP, find_unused_parameters=True), **TERMS},
    fsdp={"wrap": fully_shard},
    fsdp_terms={"wrap": fully_shard, **TERMS},
    partly_fsdp={"wrap": lambda model: fully_shard(model[0]) and model},
)
def wrapped_by_the_user(folder, wrap, **options):
    model = classifier()
    given = wrap(model) if torch.distributed.is_initialized() else model
    options = {"batch_size": 6, "accumulate": 2, "validation": points(7)} | options
    return outcome(model, train(given, **options))


@scenario(ddp={}, accumulated={"accumulate": 2}, fsdp=FSDP)
def branches(folder, **options):
    """Some steps skip a branch, and in others the processes take different ones."""
    x = rv.Input("batch 4")
    hidden = L.Cond(L.Dense(4), L.Dense(4))(x[0, 0] > 0, L.Dense(4)(x))
    model, (x, y) = rv.Model(x, L.Dense(3)(hidden), seed=0), points(16)
    x[:, 0] = torch.tensor([1, 1, 1, 1, -1, -1, -1, -1, 1, -1, -1, 1, 1, 1, -1, -1])
    if not torch.distributed.is_initialized():
        options = {"batch_size": 1, "accumulate": 2 * options.get("accumulate", 1)}
    options = {"batch_size": 2, "optimizer": torch.optim.AdamW(model.parameters(), 0.01)} | options
    return outcome(model, train(model, (x, y), shuffle=False, **options))


@scenario()
def reentrant(folder):
    model = nn.Sequential(classifier()[0], classifier()[1:])
    model.forward = lambda x: checkpoint(model[1], model[0](x), use_reentrant=True)
    return outcome(model, train(model, batch_size=6))


@scenario(ddp={}, fsdp=FSDP)
def frozen_in_turn(folder, **options):
    def swap(run):
        model[0].requires_grad_(run.epoch % 2 == 1)
        model[2].requires_grad_(run.epoch % 2 == 0)

    model = classifier()
    options |= {"optimizer": torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)}
    model[0].requires_grad_(False)
    return outcome(model, train(model, epochs=3, callbacks=[Hook(on_epoch_end=swap)], **options))


class Borrowing(nn.Module):
    """Reads a layer's weight without calling it, and has a scalar parameter."""

    def __init__(self, reads_values):
        super().__init__()
        self.stack, self.gain = classifier(), nn.Parameter(torch.tensor(1.5))
        self.reads_values = reads_values

    def forward(self, x):
        assert not self.reads_values or x.isfinite().all()
        hidden = self.stack(x.to(self.stack[0].weight.dtype)) @ self.stack[2].weight
        return self.gain * hidden[:, :3]


@scenario(fsdp={}, reading_values={"reads_values": True})
def borrowing(folder, reads_values=False):
    optimizer = optimizers.chain(optimizers.clip_by_global_norm(0.5), optimizers.adamw(0.01))
    for epochs in (1, 2):
        model = Borrowing(reads_values)
        options = {"callbacks": [training.Checkpoint(folder)], "resume": True, "epochs": epochs}
        history = train(model, optimizer=optimizer, batch_size=6, accumulate=2, **options, **FSDP)
    units = [name for name, module in model.named_modules() if hasattr(module, "reshard")]
    return outcome(model, history) | {"units": units}


def overflowing(folder):
    """In float16, a whole scalar and sharded weights must skip the same steps."""
    model, skipped = Borrowing(False), []
    hook = Hook(on_step_end=lambda run: skipped.append(run.skipped))
    options = {"loss_weights": {"loss": 50}, "optimizer": optimizers.sgd(1e-3), "callbacks": [hook]}
    history = train(model, precision="float16", epochs=12, **options, **FSDP)
    return outcome(model, history) | {"skipped": skipped}


@scenario(six={"batch_size": 6}, one={"batch_size": 1})
def evaluated(folder, batch_size):
    from torchmetrics import MetricCollection, classification, regression

    metrics = ["accuracy", classification.MulticlassAUROC(3)]
    model, (x, y) = classifier(), points(25)
    values = rv.evaluate(model, (x, y), loss=WEIGHTED, metrics=metrics, batch_size=batch_size)
    both = {"r": regression.SpearmanCorrCoef(2), "e": regression.ExplainedVariance("raw_values")}
    metrics = {"both": MetricCollection(both), "mse": regression.MeanSquaredError()}
    data = x[:, :2], x[:, 1:3]
    values |= rv.evaluate(nn.Identity(), data, metrics=metrics, batch_size=batch_size)
    return outcome(model, values)


@scenario()
def stopped_by_one(folder):
    model = classifier()
    stop = Hook(on_step_end=lambda run: run.rank == 0 and run.step == 5 and run.stop())
    logger = training.CSVLogger(folder / f"rank-{RANK}.csv")
    history = train(model, batch_size=6, epochs=3, callbacks=[stop, logger], progress=True)
    return outcome(model, history)


@scenario(ours={"shared": [training.EarlyStopping("loss")]}, none={"shared": []})
def callback_in_one(folder, shared):
    model = classifier()
    return outcome(model, train(model, batch_size=6, callbacks=shared + [Hook()] * (RANK == 0)))


@scenario(ddp={}, fsdp=FSDP)
def non_finite(folder, **options):
    model, (x, y) = classifier(), points()
    x[7] = torch.nan  # Only the second process sees it.
    try:
        train(model, (x, y), batch_size=6, shuffle=False, **options)
    except FloatingPointError as error:
        return outcome(model, {}) | {"error": str(error)}


def as_on_an_accelerator(function, folder):
    with reading(later=torch.distributed.is_initialized()):
        return function(folder)


DEFERRED = "plain ddp, plain weighted_fsdp, plain accumulated_terms, tied ddp, tied fsdp, meta fsdp"
DEFERRED += ", branches ddp, branches fsdp, non_finite ddp, non_finite fsdp"
DEFERRED += ", callback_in_one ours"
for name in DEFERRED.split(", "):
    SCENARIOS[f"deferred {name}"] = functools.partial(as_on_an_accelerator, SCENARIOS[name])


@scenario(
    fused={},
    undone={"make": torch.optim.RMSprop},
    fsdp_adam=FSDP,
    fsdp_sgd={"make": functools.partial(torch.optim.SGD, lr=0.1, momentum=0.9), **FSDP},
    own={"make": type("Own", (torch.optim.Adam,), {})},
    float16={"precision": "float16", "loss_weights": {"loss": 0.01}},
)
def read_by_one(folder, make=torch.optim.Adam, **options):
    """The first process's display reads each step, and so learns of the bad one long before."""
    model, (x, y) = classifier(), points(120)
    x[7] = torch.nan
    optimizer = make(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options |= {"optimizer": optimizer, "callbacks": [training.Scheduler(scheduler, per="step")]}
    with reading(later=torch.distributed.is_initialized()), pytest.MonkeyPatch.context() as patch:
        patch.setattr(training.progress.Lines, "interval", 0)
        with pytest.raises(FloatingPointError, match="at step 4;"):
            train(model, (x, y), batch_size=2, shuffle=False, progress=True, **options)
    return outcome(model, {"counted": scheduler.last_epoch, "lr": optimizer.param_groups[0]["lr"]})


def counted_reads(folder):
    counts = []
    for steps in (2, 4):
        model, data = classifier(), points(4 * steps)
        options = {"optimizer": torch.optim.AdamW(model.parameters()), "metrics": "accuracy"}
        options["callbacks"] = [training.CSVLogger(folder / "log.csv")]
        with reading(later=True), counting_reads(model.state_dict(), data) as reads:
            train(model, data, batch_size=4, **options)
        counts.append(len(reads))
    return counts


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
    root, everything = Path(sys.argv[1]), SCENARIOS | RESUMED
    everything |= {"overflowing": overflowing, "counted_reads": counted_reads}
    results = {name: everything[name](root / name) for name in sys.argv[2:] or everything}
    torch.save(results, root / f"results-{RANK}.pt")
