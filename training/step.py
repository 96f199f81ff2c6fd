"""One update of the weights, from one or more batches."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..shapes.eager import is_sharded
from ..shapes.torch_internals import foreach_check_finite_, foreach_norm
from .accumulation import Accumulator
from .data.batches import Batch
from .objective.meters import Meters, Sums
from .objective.terms import Term
from .run import Run
from .snapshots import BufferBackup

# A gradient that overflows float16 even at this loss scale is treated as infinite.
_SMALLEST_SCALE = 2.0**-40


class Stepper:
    """Runs forward, backward and the optimizer, and keeps NaN and infinity out of the weights.

    It reads each step's losses at once, and sets the run's `logs` and `skipped`.

    Args:
        buffers: Those that a forward pass on bad data would spoil before any loss is known.

    Attributes:
        updated: Whether any step has updated the weights.
    """

    def __init__(
        self,
        run: Run,
        accumulator: Accumulator,
        meters: Meters,
        buffers: BufferBackup,
        *,
        check_finite: bool,
    ) -> None:
        self.run, self.optimizer = run, run.optimizer
        self.accumulator, self._cluster = accumulator, accumulator.cluster
        self.meters, self._buffers, self.check_finite = meters, buffers, check_finite
        self.scaler = accumulator.precision.scaler(accumulator.model)
        self.updated = False

    def step(self, batches: Sequence[Batch], number: int) -> None:
        """Take one step. `number` counts from 1, and is used in errors."""
        accumulator, sums = self.accumulator, Sums()

        def record(outputs: Any, batch: Batch, terms: Mapping[str, Term]) -> None:
            sums.add(terms)
            self.meters.update(outputs, batch, terms)

        self._buffers.save()
        try:
            accumulator.backward(batches, self.scaler.scale, record)
        except Exception as error:
            error.add_note(f"  in step {number}: {accumulator.batch}")
            raise
        self._update(sums, batches, number)

    def read(self) -> None:
        """Bring the run up to date with any unread steps, and raise if one was not finite."""

    def close(self) -> None:
        """`read` for the last time."""

    def _update(self, sums: Sums, batches: Sequence[Batch], number: int) -> None:
        losses = self.accumulator.objective.logs(sums.compute(self._cluster))
        scaled = self.scaler.is_enabled()
        if self.check_finite and not (
            all(map(math.isfinite, losses.values())) and (scaled or self._has_finite_gradients())
        ):
            raise self._failure(losses, number)
        skipped = scaled and self._overflowed(losses, batches, number)
        if not skipped:
            self.optimizer.step()
            self.updated = True
        self.run.logs, self.run.skipped = losses, skipped

    def _overflowed(self, losses: dict[str, float], batches: Sequence[Batch], number: int) -> bool:
        """Unscale the gradients, and say whether the loss scaler leaves out this update."""
        scale = self.scaler.get_scale()
        self._unscale()
        if self.scaler.get_scale() >= scale:
            return False
        # Overflow is normal at a scale above 1. If no scale would help, stop lowering it: that
        # would round the other batches' gradients to 0, and the scale would end at 0 itself.
        if scale <= _SMALLEST_SCALE or (scale <= 1 and self._never_finite(batches)):
            if self.check_finite:
                raise self._failure(losses, number)
            self.scaler.update(scale)
        return True

    def _unscale(self) -> None:
        """Unscale the gradients and update the loss scale, which falls if they overflowed."""
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        # `unscale_` cannot mix DTensors and plain tensors, so it is called on each kind.
        kinds = [[p for p in parameters if is_sharded(p) is sharded] for sharded in (False, True)]
        stand_ins: list[Any] = [SimpleNamespace(param_groups=[{"params": kind}]) for kind in kinds]
        for optimizer in stand_ins:
            self.scaler.unscale_(optimizer)
        self.scaler.update()

    def _never_finite(self, batches: Sequence[Batch]) -> bool:
        """Whether the gradient is not finite even at a scale of 0, where nothing overflows."""
        undo = self.accumulator.snapshot()
        self.accumulator.backward(batches, lambda loss: 0 * loss, None)
        undo()
        return not self._has_finite_gradients()

    def _has_finite_gradients(self) -> bool:
        return not self._cluster.any(not _finite(self.accumulator.gradients()))

    def _failure(self, losses: dict[str, float], number: int) -> FloatingPointError:
        """Restore the buffers, and make the error for a step that was not finite."""
        self._buffers.restore()
        # In reverse, so that the error names a term rather than the sum.
        fault = next((name for name in reversed(losses) if not math.isfinite(losses[name])), None)
        if fault is None:
            fact = "the loss is finite but its gradient is not"
            hint = "look for a square root, a power, a logarithm or a division at 0"
        else:
            fact = f"{'the loss' if fault == 'loss' else f'the loss {fault!r}'} is {losses[fault]}"
            hint = "look for NaN or infinity in the data, or lower the learning rate"
        return FloatingPointError(
            f"{fact} at step {number}; the weights are as they were before it\n  hint: {hint}"
        )


def found_inf(tensors: list[Tensor]) -> Tensor:
    """1 if any element of these float32 tensors is not finite, and else 0."""
    # GradScaler's kernel does it in one call, which is measurably faster on a small model.
    found, one = tensors[0].new_zeros(()), tensors[0].new_ones(())
    foreach_check_finite_(tensors, found, one)
    return found


def _finite(tensors: list[Tensor]) -> bool:
    if not tensors:
        return True
    if any(tensor.dtype is not torch.float32 for tensor in tensors):
        # A finite norm is enough. An infinite one may be just an overflow, so then check elements.
        norms = torch.stack(foreach_norm(tensors))
        return math.isfinite(norms.max().item()) or all(t.isfinite().all() for t in tensors)
    return not found_inf(tensors).item()
