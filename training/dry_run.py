"""Runs the first batch before training starts, to find mistakes before any weight changes."""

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
from .snapshots import BufferName, Snapshot

_OPTION = re.compile(r"pass ((?:dim|threshold)=-?[\d.]+)")


@contextlib.contextmanager
def restoring_state(
    model: nn.Module, objective: Objective, *, resuming: bool
) -> Iterator[list[BufferName]]:
    """Restore buffers and attributes on exit, except in modules that initialized themselves lazily.

    The list that this yields is filled on exit, with the buffers that training will change.

    Args:
        resuming: Whether a checkpoint will be loaded. Then only the buffers that it holds are
            restored, since it lacks the attributes that mark a buffer as initialized.
    """
    modules = [*model.modules(), *objective.modules]
    snapshots = {module: Snapshot(module, saved_only=resuming) for module in modules}
    weights = {module: _weights_id(module) for module in modules}
    buffers = {module: _buffers_id(module) for module in modules}
    unbuilt = [m for m in modules if hasattr(m, "reset_running_stats") and _lacks_statistics(m)]
    changed: list[BufferName] = []
    try:
        yield changed
        changed += [(m, name) for m, old in snapshots.items() for name in old.changing_buffers()]
    finally:
        model.zero_grad()
        initialized = {module for module in modules if _weights_id(module) != weights[module]}
        for module, snapshot in snapshots.items():
            # A parent may hold the flag that marks its child as initialized.
            if initialized.isdisjoint(module.modules()) and _buffers_id(module) == buffers[module]:
                snapshot.restore()
        for module in unbuilt:
            if not _lacks_statistics(module):
                module.reset_running_stats()  # type: ignore[operator]


def dry_run(
    given: nn.Module,
    source: Source,
    objective: Objective,
    meters: Meters,
    precision: Precision,
    *,
    training: bool,
    last: Batch | None = None,
) -> list[str]:
    """Run one batch with no update, inside `restoring_state`. Return the names to be logged.

    Args:
        given: The model in training mode, inside any wrapper that the user gave it.
        last: The epoch's last batch, to try in place of the first.
    """
    model, batch = unwrap(given), last or next(source.batches())
    which = f"the {'last' if last else 'first'} {'training' if training else 'validation'} batch"
    # Warn only for the first training batch, since the others would repeat the warnings.
    main = training and not last
    try:
        with (
            contextlib.nullcontext() if training else evaluation_mode(model),
            naming_batch(batch, which),
            inspected(watch=main, warns=main and meters.cluster.rank == 0) as inspector,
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
    """Add a hint to an error on the last batch. Only warn, unless it is `certain` to recur."""
    hint = "  hint: the last batch is too small; pass drop_last=True, or another batch_size"
    try:
        yield
    except Exception as error:
        if certain:
            error.add_note(hint)
            raise
        warn(f"training would fail on each epoch's last batch: {error}\n{hint}")


@contextlib.contextmanager
def naming_batch(batch: Batch, which: str) -> Iterator[None]:
    """Add the batch's shapes and dtypes to any error."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ShapeError) and error.who in METRICS:
            # A loss given by name, or one of torch's, cannot take the option that the hint names.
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


def _weights_id(module: nn.Module) -> list[object]:
    """A cheap fingerprint that changes when a module creates or fills its own parameters."""
    found: list[object] = [type(module), *map(id, module.children())]
    for parameter in module.parameters(recurse=False):
        found.append(id(parameter))
        if type(parameter) is nn.Parameter and parameter.layout is torch.strided:
            values = parameter.detach().flatten()
            found.append(checksum_of(values[:: len(values) // 1000 + 1]))
    return found


def _buffers_id(module: nn.Module) -> list[object]:
    """A fingerprint that changes when a module creates buffers, or a hook removes itself."""
    buffers = module.named_buffers(recurse=False)
    shapes = [(name, nn.parameter.is_lazy(buffer) or buffer.shape) for name, buffer in buffers]
    return [*shapes, *module._forward_pre_hooks, *module._forward_hooks]


def _lacks_statistics(norm: nn.Module) -> bool:
    mean = getattr(norm, "running_mean", None)
    return not isinstance(mean, Tensor) or nn.parameter.is_lazy(mean)
