"""The `Callback` base class, and the `Run` that its hooks receive."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from .history import History


@dataclass(eq=False, kw_only=True)
class Run:
    """The state of one call to `fit`, which every hook of a callback receives.

    On an accelerator, looking at `logs`, `skipped`, `model` or `optimizer` after a step waits for
    the device, and raises the `FloatingPointError` of any step so far that was not finite.

    Attributes:
        model: The model, without DDP's or the compiler's wrapper.
        optimizer: Always a torch optimizer, also when `fit` was given a transformation.
        epochs: How many epochs the run has in all.
        names: The losses and metrics that each epoch will log.
        rank: This process's number. Callbacks run in every process, so write only where it is 0.
        batches: How many batches an epoch has, if that is known.
        epoch: How many epochs have finished.
        step: How many steps have finished, over all the epochs.
        batch: How many batches of the current epoch have finished.
        skipped: Whether the last step made no update, since float16's scaled gradients overflowed.
        logs: After a step, its losses. After an epoch, its losses and metrics. Every process sees
            the same numbers, and an entry that `on_epoch_end` adds joins the history.
        history: The `logs` of each finished epoch.
        stopping: Whether `stop` was called.
    """

    model: nn.Module
    optimizer: torch.optim.Optimizer
    epochs: int
    names: tuple[str, ...]
    rank: int = 0
    batches: int | None = None
    epoch: int = 0
    step: int = 0
    batch: int = 0
    skipped: bool = False
    logs: dict[str, float] = field(default_factory=dict)
    history: History = field(default_factory=History)
    stopping: bool = False

    def stop(self) -> None:
        """End training, in every process, once the current hooks have run."""
        self.stopping = True

    def _step_scheduler(self, scheduler: LRScheduler) -> None:
        if not self.skipped:
            scheduler.step()


class Callback:
    """Code that `fit` calls as it goes. Override the hooks that you need.

    Examples:
        >>> class GoodEnough(rv.training.Callback):
        ...     def on_epoch_end(self, run):
        ...         if run.logs["loss"] < 0.01:
        ...             run.stop()
    """

    def on_fit_start(self, run: Run) -> None:
        """Training is about to start. Reset state here: `load_state_dict` follows if resuming."""

    def on_epoch_start(self, run: Run) -> None:
        """An epoch is about to start. It is not called again for an epoch that is resumed."""

    def on_step_end(self, run: Run) -> None:
        """The optimizer has stepped. The parameters still hold their gradients."""

    def on_epoch_end(self, run: Run) -> None:
        """An epoch and its validation have finished."""

    def on_fit_end(self, run: Run) -> None:
        """Training has finished or was stopped. It is not called after an error."""

    def close(self) -> None:
        """Release what the callback holds. It is called last, after an error too."""

    def state_dict(self) -> dict[str, Any]:
        """What checkpoints keep: numbers, strings, tensors, arrays, and containers of them."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""
