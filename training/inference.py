"""Runs a model over data without training it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.trees.containers import deep_flatten, deep_map, deep_new, format_path
from ..shapes.errors import ShapeError, format_shape
from .data.formats import DEFAULT_BATCH_SIZE, as_source
from .data.sources import Reader, Source
from .distributed.cluster import Cluster
from .distributed.placement import Device, array_dtype, choose_device, has_shards, is_meta, unwrap
from .dry_run import naming_batch
from .first_batch_checks import inspected
from .modes import evaluation_mode
from .objective.meters import Meters
from .objective.terms import Loss, Metrics, Objective, named_metrics
from .options import explains_misuse, require_module
from .precision import Precision, PrecisionName


@explains_misuse
def evaluate(
    model: nn.Module,
    data: Any,
    *,
    loss: Loss | None = None,
    metrics: Metrics = (),
    loss_weights: Mapping[str, float] | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    precision: PrecisionName = None,
    device: Device = None,
) -> dict[str, float]:
    """Measure `model` in evaluation mode. The arguments are those of `fit`.

    The values are those of the whole data, whatever the batch size. Under `torchrun` the processes
    share the work, so all of them must make this call, and all get the same result.

    Examples:
        >>> logits, labels = torch.eye(3), torch.tensor([0, 1, 1])
        >>> rv.evaluate(nn.Identity(), (logits, labels), metrics=["accuracy"], batch_size=2)
        {'accuracy': 0.6666666666666666}
    """
    objective = None if loss is None else Objective(loss, loss_weights)
    functions = named_metrics(metrics)
    if objective is None and not functions:
        raise ValueError("evaluate: there is nothing to measure\n  hint: pass loss= or metrics=")
    model, device = _prepare_model(model, device)
    cluster = Cluster.join(device)
    reader = Reader(device, array_dtype(model), rank=cluster.rank, size=cluster.size)
    source = as_source(data, reader, batch_size)
    meters = Meters(objective, functions, cluster)
    return measure_all(model, source, meters, Precision(precision, device), inspect=True)


def measure_all(
    model: nn.Module, source: Source, meters: Meters, precision: Precision, *, inspect: bool = False
) -> dict[str, float]:
    """Evaluate on all of `source`. With `inspect`, check the first batch for silent mistakes."""
    meters.reset()
    with torch.no_grad(), precision.suspended(), evaluation_mode(model):
        for index, batch in enumerate(source.batches()):
            with contextlib.ExitStack() as checks:
                inspector = None
                if index == 0:
                    checks.enter_context(naming_batch(batch, "the first batch"))
                if index == 0 and inspect:
                    warns = meters.cluster.rank == 0
                    inspector = checks.enter_context(inspected(watch=True, warns=warns))
                with precision.autocast():
                    # Compiled code would hide its operations, and be compiled once more.
                    outputs = batch.feed(unwrap(model) if inspector else model)
                    terms = meters.objective.terms(outputs, batch) if meters.objective else {}
                meters.update(outputs, batch, terms, inspector)
        meters.names()
        return meters.compute()


@explains_misuse
def predict(
    model: nn.Module,
    data: Any,
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    precision: PrecisionName = None,
    device: Device = None,
) -> Any:
    """Run `model` in evaluation mode, batch by batch, and join its outputs on the CPU.

    Args:
        data: The inputs alone, as a tensor, an array, a tuple or a dict. Or a Dataset or a
            DataLoader, whose targets are ignored. Under `torchrun`, each process predicts all the
            data that it passes.

    Returns:
        The model's output, containers included, with every sample along the first axis.

    Examples:
        >>> rv.predict(nn.Linear(4, 2), torch.ones(100, 4)).shape
        torch.Size([100, 2])
    """
    model, device = _prepare_model(model, device)
    source = as_source(data, Reader(device, array_dtype(model)), batch_size, targets=False)
    mixed = Precision(precision, device)
    parts: list[Any] = []
    with torch.no_grad(), mixed.suspended(), evaluation_mode(model):
        for batch in source.batches():
            with contextlib.nullcontext() if parts else naming_batch(batch, "the first batch"):
                with mixed.autocast():
                    outputs = batch.feed(model)
                _require_batch_first(outputs, batch.samples)
            parts.append(deep_new(outputs, Tensor.cpu))
        return deep_map(_join, *parts)


def _prepare_model(model: nn.Module, requested: Device) -> tuple[nn.Module, torch.device]:
    require_module(model)
    if is_meta(model):
        raise ValueError(
            "the model is on the meta device and has no weights\n  hint: call rv.initialize(model)"
        )
    device = choose_device(model, requested)
    if requested is not None and not has_shards(model):
        model.to(device)
    # DDP's forward pass would wait for the other processes.
    is_ddp = isinstance(model, nn.parallel.DistributedDataParallel)
    return unwrap(model) if is_ddp else model, device


def _require_batch_first(outputs: Any, samples: int) -> None:
    for path, leaf in deep_flatten(outputs)[0].items():
        if not isinstance(leaf, Tensor) or leaf.shape[:1] != (samples,):
            got = format_shape(leaf.shape) if isinstance(leaf, Tensor) else type(leaf).__name__
            raise ShapeError(
                f"expected output{format_path(path) if path else ''} to be a tensor with the "
                f"batch's {samples} samples on its first axis, got {got}",
                who="predict",
                hint="wrap the model in one that returns only per-sample tensors, batch first",
            )


def _join(*parts: Tensor) -> Tensor:
    for part in parts:
        if part.shape[1:] != parts[0].shape[1:]:
            raise ShapeError(
                f"cannot join outputs {format_shape(parts[0].shape)} and "
                f"{format_shape(part.shape)} of different batches",
                who="predict",
                hint="pad every batch to one length, or call the model in a loop of your own",
            )
    return torch.cat(parts)
