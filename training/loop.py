"""The training loop."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from .data.sources import Source
from .distributed.cluster import Cluster
from .first_batch_checks import warn
from .history import require_loggable
from .modes import ModeLock
from .run import Callback, Run
from .step import Stepper


@dataclass
class Loop:
    """Runs epochs, with validation and callbacks, starting from `run.epoch` and `run.batch`."""

    run: Run
    source: Source
    stepper: Stepper
    accumulate: int
    validate: Callable[[], dict[str, float]] | None
    callbacks: Sequence[Callback]
    cluster: Cluster
    lock: ModeLock
    # Whether any process has a user's callback. Ranvier's own stop a run only between epochs.
    may_stop: bool
    # Checkpointing and the progress display, which run after the callbacks to see their changes.
    observers: list[Callback] = field(default_factory=list)

    def train(self) -> None:
        run = self.run
        with contextlib.ExitStack() as stack:
            for callback in (*self.callbacks, *self.observers):
                stack.callback(callback.close)
            # An unread step that was not finite comes before any later error, and may be its cause.
            stack.callback(self.stepper.close)
            self._notify("on_fit_start")
            while run.epoch < run.epochs and not run.stopping:
                self._epoch()
            self.cluster.copy_from_first(run.model.buffers())
            self._notify("on_fit_end")
        if run.skipped and not self.stepper.updated and run.rank == 0:
            warn(
                "no step updated the weights, since no gradient was finite in float16\n  hint: the "
                "loss scale takes some steps to settle; train for longer, or use 'bfloat16'"
            )

    def _epoch(self) -> None:
        run, meters = self.run, self.stepper.meters
        if run.batch == 0:
            self._notify("on_epoch_start")
        batches = self.source.batches(run.epoch, skip=run.batch)
        while not run.stopping and (group := list(itertools.islice(batches, self.accumulate))):
            with self.lock:
                self.stepper.step(group, run.step + 1)
            run.step += 1
            run.batch += len(group)
            self._notify("on_step_end")
        self.stepper.read()
        if run.stopping and run.batch != run.batches:
            return

        # Each process has gathered its own running statistics, and rank 0's are the ones kept.
        self.cluster.copy_from_first(run.model.buffers())
        run.logs = meters.compute()
        values = {} if self.validate is None else self.validate()
        held_out = {f"val_{name}": value for name, value in values.items()}
        # A metric with several values names them only once it has been computed.
        require_loggable([*run.logs, *held_out])
        run.logs |= held_out
        meters.reset()
        run.history.epochs.append(run.logs)
        run.epoch += 1
        run.batch = 0
        self._notify("on_epoch_end")

    def _notify(self, hook: str) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self.run)
        if self.may_stop or hook != "on_step_end":
            self.run.stopping = self.cluster.any(self.run.stopping)
        for observer in self.observers:
            getattr(observer, hook)(self.run)
