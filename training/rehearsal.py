"""Tries the first batch before training starts, so that a mistake costs seconds and no weights."""

from __future__ import annotations

import contextlib
import re
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from ..shapes.errors import ShapeError
from .batches import Batch
from .inspection import inspected, warn
from .meters import Meters
from .objective import METRICS, Objective
from .placement import mode
from .precision import Precision
from .sources import Source

_BROADCAST = "Using a target size"
_OPTION = re.compile(r"pass ((?:dim|threshold)=-?[\d.]+)")


def rehearse(
    model: nn.Module,
    source: Source,
    objective: Objective,
    meters: Meters,
    precision: Precision,
    *,
    training: bool,
    last: Batch | None = None,
) -> tuple[list[str], bool]:
    """Do all of a step but the update, and undo it.

    Args:
        last: The epoch's last batch, to try in place of the first.

    Returns:
        The names that will be logged, and whether some trainable parameter got no gradient.
    """
    batch = last or next(source.batches())
    which = f"the {'last' if last else 'first'} {'training' if training else 'validation'} batch"
    # The other rehearsals would say the same again.
    main = training and not last
    buffers = {
        name: buffer.clone()
        for name, buffer in model.named_buffers()
        if not nn.parameter.is_lazy(buffer) and buffer.layout is torch.strided
    }
    model.zero_grad()
    try:
        with (
            explained(batch, which),
            inspected(watch=main, speak=main and meters.cluster.rank == 0) as inspector,
            mode(model, training=training),
            torch.set_grad_enabled(training),
        ):
            with precision.autocast():
                outputs = batch.feed(model)
                terms = objective.terms(outputs, batch)
            meters.update(outputs, batch, terms, inspector)
            if training:
                _backward(objective.total({name: term.value for name, term in terms.items()}))
        return meters.names(), any(p.requires_grad and p.grad is None for p in model.parameters())
    finally:
        meters.reset()
        model.zero_grad()
        for name, buffer in model.named_buffers():
            # A buffer that the pass created or resized is a cache, and may stay.
            old = buffers.get(name)
            if old is not None and old.shape == buffer.shape and not torch.equal(old, buffer):
                buffer.detach().copy_(old)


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
    """Say which batch an error came from, and refuse the broadcast that torch only warns about."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", _BROADCAST, UserWarning)
            try:
                yield
            except UserWarning as warning:
                if not str(warning).startswith(_BROADCAST):
                    raise
                fact = str(warning).partition(". This will")[0].replace("Using", "the loss got")
                hint = "it would broadcast them: squeeze or unsqueeze one to the other's shape"
                raise ShapeError(fact, hint=hint) from None
    except Exception as error:
        if isinstance(error, ShapeError) and error.who in METRICS:
            # A name and a torch loss have nowhere to put an option.
            way = rf"use functools.partial(F.{error.who}, \1)"
            error.hint = error.hint and _OPTION.sub(way, error.hint)
            error.history = [_OPTION.sub(way, line) for line in error.history]
        error.add_note(f"  in {which}: {batch}")
        raise


def _backward(loss: torch.Tensor) -> None:
    if not loss.requires_grad:
        raise ValueError(
            "the loss does not depend on any trainable parameter\n"
            "  hint: look for an argmax, a detach or a no_grad between the weights and the loss"
        )
    loss.backward()
