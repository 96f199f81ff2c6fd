"""Tries the first batch before training starts, so that a mistake costs seconds and no weights."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import torch
from torch import nn

from ..shapes.errors import ShapeError
from .batches import Batch
from .meters import Meters
from .objective import Objective
from .placement import mode
from .precision import Precision
from .sources import Source

_BROADCAST = "Using a target size"


def rehearse(
    model: nn.Module,
    source: Source,
    objective: Objective,
    meters: Meters,
    precision: Precision,
    *,
    training: bool,
) -> tuple[list[str], bool]:
    """Do all of a step but the update, and undo it.

    Returns:
        The names that will be logged, and whether some trainable parameter got no gradient.
    """
    batch = next(source.batches())
    buffers = {
        name: buffer.clone()
        for name, buffer in model.named_buffers()
        if not nn.parameter.is_lazy(buffer) and buffer.layout is torch.strided
    }
    model.zero_grad()
    try:
        with (
            explained(batch, f"the first {'training' if training else 'validation'} batch"),
            mode(model, training=training),
            torch.set_grad_enabled(training),
        ):
            with precision.autocast():
                outputs = batch.feed(model)
                terms = objective.terms(outputs, batch)
            meters.update(outputs, batch, terms)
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
        error.add_note(f"  in {which}: {batch}")
        raise


def _backward(loss: torch.Tensor) -> None:
    if not loss.requires_grad:
        raise ValueError(
            "the loss does not depend on any trainable parameter\n"
            "  hint: look for an argmax, a detach or a no_grad between the weights and the loss"
        )
    loss.backward()
