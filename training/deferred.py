"""Steps that do not wait for an accelerator: they skip on the device, and are checked later.

A step that is not finite sets a flag on the device, which stays set. That step and all later ones
then leave the weights, the optimizer's state and the buffers as they are, until the flag is read
and the error raised. The epoch's sums and the loss scale need no such care, since they end with
the run: the flag is read before anything reports or saves them.

Several processes share the flag. Each may read it at any time, but all must raise at the same step,
or the others would wait for it for ever.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ..graph.module_state import ShallowSnapshot
from ..optimizers.bridge.optimizer import TransformationOptimizer
from ..optimizers.bridge.skipping import TransformationSkipper
from ..optimizers.bridge.torch_skipping import TorchSkipper
from ..optimizers.leaves import Scalar
from ..shapes.torch_internals import foreach_norm
from .accumulation import Accumulator
from .data.batches import Batch
from .objective import scalars
from .objective.meters import Meters, Sums
from .run import Run
from .snapshots import BufferBackup, put_back
from .step import Stepper, found_inf

# The most steps that go unread, and so the most that a non-finite one can waste.
INTERVAL = 50

# The most bytes of replaced buffers that the unread steps keep alive.
_KEPT_LIMIT = 2**26


def _read_first(name: str) -> Any:
    def get(run: DeferredRun) -> Any:
        run._refresh()
        return vars(run)[name]

    def put(run: DeferredRun, value: Any) -> None:
        run._refresh()
        vars(run)[name] = value

    return property(get, put)


class DeferredRun(Run):
    """A `Run` that reads the unread steps when a callback looks at anything that they decide."""

    _stepper: DeferredStepper | None = None
    model, optimizer, logs, skipped = map(_read_first, ("model", "optimizer", "logs", "skipped"))

    def _refresh(self) -> None:
        if self._stepper is not None:
            self._stepper.refresh()

    def _step_scheduler(self, scheduler: LRScheduler) -> None:
        parts = _with_nested(scheduler)
        # The state of a user's scheduler may lie anywhere, so it could not be restored.
        is_torchs = all(type(part).__module__ == LRScheduler.__module__ for part in parts)
        stepper = self._stepper if is_torchs else None
        if stepper and stepper.undo_if_skipped(ShallowSnapshot(map(vars, parts)).restore):
            scheduler.step()
        else:
            super()._step_scheduler(scheduler)


def _with_nested(scheduler: LRScheduler) -> list[LRScheduler]:
    nested = getattr(scheduler, "_schedulers", ())
    return [scheduler, *(part for each in nested for part in _with_nested(each))]


class _Unread(NamedTuple):
    number: int
    losses: Mapping[str, Scalar]
    failed: Tensor  # whether this step or an earlier one was not finite
    skipped: Tensor  # whether it made no update, for that reason or after an overflow in float16
    scale: Tensor  # the loss scale after it
    undo: list[Callable[[], None]]  # restores what it changed on the host


class DeferredStepper(Stepper):
    """A `Stepper` that queues each step's losses and flags on the device.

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
        optimizer, final = self.optimizer, not self.scaler.is_enabled()
        self._skipper = (
            TransformationSkipper(optimizer, final=final)
            if type(optimizer) is TransformationOptimizer
            else TorchSkipper(optimizer, final=final)
        )
        self._watched = watched
        self._one = torch.ones((), dtype=torch.float32, device=self._cluster.device)
        self._failed = self._one == 0
        self._unread: list[_Unread] = []
        self._kept = 0  # bytes
        self._scale: float | None = None  # the loss scale before the unread steps, if it is known
        self._error: FloatingPointError | None = None  # kept, since a callback may catch it
        self._thread = threading.get_ident()
        run._stepper = self

    def step(self, batches: Sequence[Batch], number: int) -> None:
        if self._error is not None or self._scale_may_be_low() or self._kept > _KEPT_LIMIT:
            self.refresh()
        if (number - 1) % INTERVAL == 0 or self._scale_may_be_low():
            self.read()
        super().step(batches, number)

    def read(self) -> None:
        self._transfer()
        if self._error is not None:
            raise self._error

    def refresh(self) -> None:
        """`read` at a time that other processes may not share, and so raise only without any."""
        # To a thread that monitors the run, it stays as it was at the last read.
        if threading.get_ident() == self._thread:
            (self.read if self._cluster.size == 1 else self._transfer)()

    def undo_if_skipped(self, undo: Callable[[], None]) -> bool:
        """Promise to call `undo` if the last step made no update, unless later ones still might."""
        if self._unread and not self.scaler.is_enabled():
            self._unread[-1].undo.append(undo)
            return True
        return False

    def close(self) -> None:
        self.run._stepper = None
        self.read()

    def _update(self, sums: Sums, batches: Sequence[Batch], number: int) -> None:
        if self._scale_may_be_low():
            self._scale = None
            super()._update(sums, batches, number)
            return

        losses = self.accumulator.objective.logs(sums.values(self._cluster))
        undo = self._check(losses["loss"]) if self.check_finite else []
        skipped, scale, scaled = self._failed, self._one, self.scaler.is_enabled()
        if scaled:
            before = self.scaler.scale(self._one)
            self._unscale()
            scale = self.scaler.scale(self._one)
            skipped = skipped | (scale < before)
        self._unread.append(_Unread(number, losses, self._failed, skipped, scale, undo))
        if not (self.check_finite or scaled):
            self.optimizer.step()
        elif not self._skipper.step(skipped):
            self.refresh()
            if not self.run.skipped:
                self.optimizer.step()
        elif self._watched and self._skipper.may_be_ahead():
            self.refresh()

    def _check(self, loss: Any) -> list[Callable[[], None]]:
        """Set the flag if this step is not finite. Restore the buffers then, or return how to."""
        # The sum of the terms is finite only if each of them is.
        finite = ~self._failed & (abs(loss) < math.inf)
        if not self.scaler.is_enabled():
            finite &= _all_finite(self.accumulator.gradients())
        self._failed = (
            ~finite if self._cluster.size == 1 else self._cluster.sum((~finite).int()) > 0
        )
        self._buffers.values.restore_if(self._failed)
        replaced = self._buffers.replaced()
        self._kept += sum(buffer.nbytes for buffer in replaced.values())
        return [partial(put_back, replaced)]

    def _transfer(self) -> None:
        """Bring the run up to date. The error of a step that was not finite is only kept."""
        if not (steps := self._unread):
            return
        rows = [(step.failed, step.skipped, step.scale, *step.losses.values()) for step in steps]
        numbers = iter(scalars.read([value for row in rows for value in row]))
        self._unread, self._kept = [], 0  # only now, since Ctrl-C is likely to come in that wait
        table = [[next(numbers) for _ in row] for row in rows]
        failed = []
        for step, (has_failed, _, scale, *values) in zip(steps, table, strict=True):
            losses, self._scale = dict(zip(step.losses, values, strict=True)), scale
            if has_failed:
                failed.append(step)
                self._error = self._error or self._failure(losses, step.number)
        for undo in reversed([undo for step in failed for undo in step.undo]):
            undo()
        skips = [bool(row[1]) for row in table]
        self._skipper.settle(skips)
        self.updated |= not all(skips)
        vars(self.run).update(logs=losses, skipped=skips[-1])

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
