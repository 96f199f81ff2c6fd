"""One update of the weights, from one or more batches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..shapes.eager import is_sharded
from ..shapes.torch_internals import foreach_check_finite_, foreach_copy_, foreach_norm
from .accumulation import Accumulator
from .data.batches import Batch
from .objective.meters import Meters, Sums
from .objective.terms import Term

# A gradient that overflows float16 even at this loss scale is treated as infinite.
_SMALLEST_SCALE = 2.0**-40


class Stepper:
    """Runs forward, backward and the optimizer, and keeps NaN and infinity out of the weights.

    Attributes:
        skipped: Whether the loss scaler left out the last step's update.
    """

    def __init__(
        self, accumulator: Accumulator, optimizer: Optimizer, meters: Meters, *, check_finite: bool
    ) -> None:
        self.accumulator, self._cluster = accumulator, accumulator.cluster
        self.optimizer, self.meters, self.check_finite = optimizer, meters, check_finite
        self.scaler = accumulator.precision.scaler(accumulator.model)
        self.skipped = False
        # A forward pass on bad data spoils batch norm's statistics before any loss is known.
        self._statistics = [
            buffer
            for name, buffer in accumulator.model.named_buffers()
            if check_finite and name.rpartition(".")[2] in ("running_mean", "running_var")
        ]
        self._backup = [buffer.clone() for buffer in self._statistics]

    def step(self, batches: Sequence[Batch], number: int) -> dict[str, float]:
        """Take one step, and return its losses. `number` counts from 1, and is used in errors."""
        accumulator, sums = self.accumulator, Sums()

        def record(outputs: Any, batch: Batch, terms: Mapping[str, Term]) -> None:
            sums.add(terms)
            self.meters.update(outputs, batch, terms)

        _copy(self._backup, self._statistics)
        try:
            accumulator.backward(batches, self.scaler.scale, record)
        except Exception as error:
            error.add_note(f"  in step {number}: {accumulator.batch}")
            raise
        losses = accumulator.objective.logs(sums.compute(self._cluster))
        if self.check_finite:
            self._require_finite(losses, number)
        if self.scaler.is_enabled():
            self._update_scaled(batches, number)
        else:
            self.optimizer.step()
        return losses

    def _update_scaled(self, batches: Sequence[Batch], number: int) -> None:
        scale = self.scaler.get_scale()
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        # `unscale_` cannot mix DTensors and plain tensors, so it is called on each kind.
        kinds = [[p for p in parameters if is_sharded(p) is sharded] for sharded in (False, True)]
        stand_ins: list[Any] = [SimpleNamespace(param_groups=[{"params": kind}]) for kind in kinds]
        for optimizer in stand_ins:
            self.scaler.unscale_(optimizer)
        self.scaler.update()
        self.skipped = self.scaler.get_scale() < scale
        if not self.skipped:
            self.optimizer.step()
        # Overflow is normal at a scale above 1. If no scale would help, stop lowering it: that
        # would round the other batches' gradients to 0, and the scale would end at 0 itself.
        elif scale <= _SMALLEST_SCALE or (scale <= 1 and self._never_finite(batches)):
            if self.check_finite:
                self._refuse_gradient(number)
            self.scaler.update(scale)

    def _never_finite(self, batches: Sequence[Batch]) -> bool:
        """Whether the gradient is not finite even at a scale of 0, where nothing overflows."""
        undo = self.accumulator.snapshot()
        self.accumulator.backward(batches, lambda loss: 0 * loss, None)
        undo()
        return not self._has_finite_gradients()

    def _has_finite_gradients(self) -> bool:
        return not self._cluster.any(not _finite(self.accumulator.gradients()))

    def _require_finite(self, losses: dict[str, float], number: int) -> None:
        # In reverse, so that the error names a term rather than the sum.
        fault = next((name for name in reversed(losses) if not math.isfinite(losses[name])), None)
        if fault is not None:
            fact = f"{'the loss' if fault == 'loss' else f'the loss {fault!r}'} is {losses[fault]}"
            hint = "look for NaN or infinity in the data, or lower the learning rate"
            self._refuse(fact, hint, number)
        if not self.scaler.is_enabled() and not self._has_finite_gradients():
            self._refuse_gradient(number)

    def _refuse_gradient(self, number: int) -> NoReturn:
        hint = "look for a square root, a power, a logarithm or a division at 0"
        self._refuse("the loss is finite but its gradient is not", hint, number)

    def _refuse(self, fact: str, hint: str, number: int) -> NoReturn:
        _copy(self._statistics, self._backup)
        raise FloatingPointError(
            f"{fact} at step {number}; the weights are as they were before it\n  hint: {hint}"
        )


def _finite(tensors: list[Tensor]) -> bool:
    if not tensors:
        return True
    if any(tensor.dtype is not torch.float32 for tensor in tensors):
        # A finite norm is enough. An infinite one may be just an overflow, so then check elements.
        norms = torch.stack(foreach_norm(tensors))
        return math.isfinite(norms.max().item()) or all(t.isfinite().all() for t in tensors)
    # GradScaler's kernel does it in one call, which is measurably faster on a small model.
    found, one = tensors[0].new_zeros(()), tensors[0].new_ones(())
    foreach_check_finite_(tensors, found, one)
    return not found.item()


def _copy(destinations: list[Tensor], sources: list[Tensor]) -> None:
    if destinations:
        foreach_copy_(destinations, sources)
