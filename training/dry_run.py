"""Tries the first batch before training starts, so that a mistake costs seconds and no weights."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..functional.trees.leaves import tensors_in
from ..shapes.errors import ShapeError
from .data.batches import Batch
from .data.checksums import checksum_of
from .data.sources import Source
from .distributed.placement import find_ddp, reshard, unwrap
from .first_batch_checks import inspected, warn
from .modes import evaluation_mode
from .objective.meters import Meters
from .objective.terms import METRICS, Objective
from .precision import Precision
from .snapshots import Snapshot

_OPTION = re.compile(r"pass ((?:dim|threshold)=-?[\d.]+)")


@contextlib.contextmanager
def undone(model: nn.Module, objective: Objective, *, resuming: bool) -> Iterator[None]:
    """Undo the block's passes, except in the modules that built or initialized themselves in them.

    Args:
        resuming: Whether a checkpoint will be loaded. It holds no attribute that says a buffer was
            initialized, so those stay as the first batch sets them.
    """
    modules = [*model.modules(), *objective.modules]
    snapshots = {module: Snapshot(module, saved_only=resuming) for module in modules}
    weights = {module: _weights(module) for module in modules}
    parts = {module: _parts(module) for module in modules}
    unbuilt = [m for m in modules if hasattr(m, "reset_running_stats") and _lacks_statistics(m)]
    try:
        yield
    finally:
        model.zero_grad()
        initialized = {module for module in modules if _weights(module) != weights[module]}
        for module, snapshot in snapshots.items():
            # The flag that says it is done may be in any module above.
            if initialized.isdisjoint(module.modules()) and _parts(module) == parts[module]:
                snapshot.restore()
        for module in unbuilt:
            if not _lacks_statistics(module):
                module.reset_running_stats()  # type: ignore[operator]


def rehearse(
    given: nn.Module,
    source: Source,
    objective: Objective,
    meters: Meters,
    precision: Precision,
    *,
    training: bool,
    last: Batch | None = None,
) -> list[str]:
    """Do all of a step but the update, inside `undone`, and return the names that will be logged.

    Args:
        given: The model in training mode, inside any wrapper that the user gave it.
        last: The epoch's last batch, to try in place of the first.
    """
    model, batch = unwrap(given), last or next(source.batches())
    which = f"the {'last' if last else 'first'} {'training' if training else 'validation'} batch"
    # The other rehearsals would say the same again.
    main = training and not last
    try:
        with (
            contextlib.nullcontext() if training else evaluation_mode(model),
            explained(batch, which),
            inspected(watch=main, speak=main and meters.cluster.rank == 0) as inspector,
            torch.set_grad_enabled(training),
        ):
            with precision.autocast():
                outputs = batch.feed(model)
                terms = objective.terms(outputs, batch)
            meters.update(outputs, batch, terms, inspector)
            if training:
                loss = objective.total({name: term.value for name, term in terms.items()})
                _backward(loss, outputs, replicated=find_ddp(given) is not None)
        return meters.names()
    finally:
        meters.reset()
        reshard(model)


@contextlib.contextmanager
def suggesting_drop_last(*, certain: bool) -> Iterator[None]:
    """Give a failure on the last batch its way out. Unless it is `certain` to recur, only warn."""
    hint = "  hint: the last batch is too small; pass drop_last=True, or another batch_size"
    try:
        yield
    except Exception as error:
        if certain:
            error.add_note(hint)
            raise
        warn(f"training would fail on each epoch's last batch: {error}\n{hint}")


@contextlib.contextmanager
def explained(batch: Batch, which: str) -> Iterator[None]:
    """Say which batch an error came from."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ShapeError) and error.who in METRICS:
            # A name and a torch loss have nowhere to put an option.
            way = rf"use functools.partial(F.{error.who}, \1)"
            error.hint = error.hint and _OPTION.sub(way, error.hint)
            error.history = [_OPTION.sub(way, line) for line in error.history]
        error.add_note(f"  in {which}: {batch}")
        raise


def _backward(loss: Tensor, outputs: Any, *, replicated: bool) -> None:
    if not loss.requires_grad:
        raise ValueError(
            "the loss does not depend on any trainable parameter\n"
            "  hint: look for an argmax, a detach or a no_grad between the weights and the loss"
        )
    if not replicated:
        loss.backward()
    elif ends := [tensor for tensor in tensors_in(outputs) if tensor.requires_grad]:
        # DDP would count a gradient that reached a parameter as part of its first step.
        torch.autograd.grad(loss, ends, allow_unused=True)


def _weights(module: nn.Module) -> list[object]:
    """What changes when a module makes or fills its own parameters, without a copy of them."""
    found: list[object] = [type(module), *map(id, module.children())]
    for parameter in module.parameters(recurse=False):
        found.append(id(parameter))
        if type(parameter) is nn.Parameter and parameter.layout is torch.strided:
            values = parameter.detach().flatten()
            found.append(checksum_of(values[:: len(values) // 1000 + 1]))
    return found


def _parts(module: nn.Module) -> list[object]:
    """What changes when a module makes its buffers, or a hook that runs once removes itself."""
    buffers = module.named_buffers(recurse=False)
    shapes = [(name, nn.parameter.is_lazy(buffer) or buffer.shape) for name, buffer in buffers]
    return [*shapes, *module._forward_pre_hooks, *module._forward_hooks]


def _lacks_statistics(norm: nn.Module) -> bool:
    mean = getattr(norm, "running_mean", None)
    return not isinstance(mean, Tensor) or nn.parameter.is_lazy(mean)
