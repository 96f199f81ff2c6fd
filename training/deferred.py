"""Steps that do not wait for an accelerator: they skip on the device, and are checked later.

A step that is not finite sets a flag on the device, which stays set. That step and all later ones
then leave the weights, the optimizer's state and the buffers as they are, until the flag is read
and the error raised. The epoch's sums and the loss scale need no such care, since they end with
the run: the flag is read before anything reports or saves them.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..optimizers.bridge.skipping import Skipper
from ..optimizers.leaves import Scalar
from ..shapes.torch_internals import foreach_norm
from .accumulation import Accumulator
from .data.batches import Batch
from .objective import scalars
from .objective.meters import Meters, Sums
from .run import Run
from .snapshots import BufferBackup
from .step import Stepper, found_inf

# The most steps that go unread, and so the most that a non-finite one can waste.
INTERVAL = 50


def _read_first(name: str) -> Any:
    def get(run: DeferredRun) -> Any:
        run._read()
        return vars(run)[name]

    def put(run: DeferredRun, value: Any) -> None:
        run._read()
        vars(run)[name] = value

    return property(get, put)


class DeferredRun(Run):
    """A `Run` that reads the unread steps when a callback looks at anything that they decide."""

    _read: Callable[[], None] = staticmethod(lambda: None)
    model, optimizer, logs, skipped = map(_read_first, ("model", "optimizer", "logs", "skipped"))


class _Unread(NamedTuple):
    number: int
    losses: Mapping[str, Scalar]
    failed: Tensor  # whether this step or an earlier one was not finite
    skipped: Tensor  # whether it made no update, for that reason or after an overflow in float16
    scale: Tensor  # the loss scale after it


class DeferredStepper(Stepper):
    """A `Stepper` that queues each step's losses and flags on the device, in one process.

    Args:
        watched: Whether the user's code runs between steps, and so may look at the optimizer.
    """

    run: DeferredRun

    def __init__(
        self,
        run: DeferredRun,
        accumulator: Accumulator,
        meters: Meters,
        buffers: BufferBackup,
        *,
        check_finite: bool,
        watched: bool,
    ) -> None:
        super().__init__(run, accumulator, meters, buffers, check_finite=check_finite)
        self._skipper = Skipper(self.optimizer, final=not self.scaler.is_enabled())
        self._watched = watched
        self._one = torch.ones((), dtype=torch.float32, device=self._cluster.device)
        self._failed = self._one == 0
        self._unread: list[_Unread] = []
        self._scale: float | None = None  # the loss scale before the unread steps, if it is known
        self._error: FloatingPointError | None = None  # kept, since a callback may catch it
        self._thread = threading.get_ident()
        run._read = self.read

    def step(self, batches: Sequence[Batch], number: int) -> None:
        if self._error is not None:
            raise self._error
        super().step(batches, number)

    def read(self) -> None:
        # To a thread that monitors the run, it stays as it was at the last read.
        if threading.get_ident() != self._thread:
            return
        if self._error is not None:
            raise self._error
        steps, self._unread = self._unread, []
        if not steps:
            return
        rows = [(step.failed, step.skipped, step.scale, *step.losses.values()) for step in steps]
        numbers = iter(scalars.read([value for row in rows for value in row]))
        table = [[next(numbers) for _ in row] for row in rows]
        skips = [bool(row[1]) for row in table]
        self._skipper.settle(skips)
        for step, (failed, _, scale, *values) in zip(steps, table, strict=True):
            losses, self._scale = dict(zip(step.losses, values, strict=True)), scale
            if failed:
                self._error = self._failure(losses, step.number)
                raise self._error
        self.updated |= not all(skips)
        self.run.logs, self.run.skipped = losses, skips[-1]

    def close(self) -> None:
        try:
            self.read()
        finally:
            del self.run._read

    def _update(self, sums: Sums, batches: Sequence[Batch], number: int) -> None:
        scaled = self.scaler.is_enabled()
        may_skip = self.check_finite or scaled
        at_once = may_skip and not (self._buffers.in_place() and self._skipper.can_skip())
        if at_once or len(self._unread) == INTERVAL or self._scale_may_be_low():
            self.read()
        if at_once or self._scale_may_be_low():
            self._scale = None
            super()._update(sums, batches, number)
            return

        losses = self.accumulator.objective.logs(sums.values())
        if self.check_finite:
            # The sum of the terms is finite only if each of them is.
            finite = ~self._failed & (abs(losses["loss"]) < math.inf)
            if not scaled:
                finite &= _all_finite(self.accumulator.gradients())
            self._failed = ~finite
            self._buffers.restore_if(self._failed)
        skipped, scale = self._failed, self._one
        if scaled:
            before = self.scaler.scale(self._one)
            self._unscale()
            scale = self.scaler.scale(self._one)
            skipped = skipped | (scale < before)
        self._unread.append(_Unread(number, losses, self._failed, skipped, scale))
        if may_skip:
            self._skipper.step(skipped)
        else:
            self.optimizer.step()
        if self._watched and self._skipper.may_be_ahead():
            self.read()

    def _scale_may_be_low(self) -> bool:
        """Whether the loss scale may be down to 1, where an overflow runs its batches again."""
        if not self.scaler.is_enabled():
            return False
        if self._scale is None:
            self._scale = self.scaler.get_scale()
        return self._scale * self.scaler.get_backoff_factor() ** len(self._unread) <= 1


def _all_finite(tensors: list[Tensor]) -> Tensor | bool:
    if not (tensors := [tensor for tensor in tensors if tensor.numel()]):
        return True
    if all(tensor.dtype is torch.float32 for tensor in tensors):
        return found_inf(tensors) == 0
    return torch.stack(foreach_norm(tensors, math.inf)).isfinite().all()
