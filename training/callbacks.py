"""Callbacks that stop training early or change the learning rate."""

from __future__ import annotations

import copy
import math
from typing import Any, Literal

from torch.optim import lr_scheduler

from ..shapes.errors import unknown_name
from .options import require_choice, require_count
from .run import Callback, Run

Mode = Literal["min", "max"]


class _Monitor(Callback):
    """Follows one logged value, and counts the epochs since it last improved."""

    def __init__(self, monitor: str, mode: Mode | None, patience: int, min_delta: float) -> None:
        require_choice("mode", mode or "min", ("min", "max"))
        require_count("patience", patience)
        if not min_delta >= 0:
            raise ValueError(f"min_delta must be at least 0, got {min_delta}")
        self.monitor, self.patience, self.min_delta = monitor, patience, min_delta
        self._mode = mode
        self._sign = -1 if mode == "max" else 1
        self._best, self._waited = math.inf, 0

    def on_fit_start(self, run: Run) -> None:
        self._best, self._waited = math.inf, 0
        # A torchmetrics object may add a suffix to its name.
        if not any(f"{self.monitor}_".startswith(f"{name}_") for name in run.names):
            if self.monitor.startswith("val_") and "val_loss" not in run.names:
                instead = self.monitor[4:] if self.monitor[4:] in run.names else "loss"
                raise ValueError(
                    f"{type(self).__name__} monitors {self.monitor!r}, but there is no validation\n"
                    f"  hint: pass validation= to fit, or monitor={instead!r}"
                )
            raise unknown_name("monitor", self.monitor, run.names)
        # Checked after the name, so that a misspelt loss is reported as a misspelling.
        if self._mode is None and not f"_{self.monitor}".endswith("_loss"):
            raise ValueError(
                f"cannot tell whether a higher {self.monitor!r} is better\n"
                "  hint: pass mode='max' if it is, and mode='min' if not"
            )

    def state_dict(self) -> dict[str, Any]:
        return {"best": self._best, "waited": self._waited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._best, self._waited = state["best"], state["waited"]

    def _improved(self, run: Run) -> bool:
        if self.monitor not in run.logs:
            raise unknown_name("monitor", self.monitor, run.logs)
        value = self._sign * run.logs[self.monitor]
        improved = value < self._best - self.min_delta
        self._best, self._waited = (value, 0) if improved else (self._best, self._waited + 1)
        return improved


class EarlyStopping(_Monitor):
    """Stops when `monitor` has not improved for `patience` epochs, and restores the best weights.

    Args:
        monitor: A name in the history.
        mode: Whether lower or higher is better. It is required for anything but a loss.
        min_delta: A change counts as an improvement only beyond this.
        restore_best: End with the best epoch's weights, also if all the epochs ran.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        mode: Mode | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
        restore_best: bool = True,
    ) -> None:
        super().__init__(monitor, mode, patience, min_delta)
        self.restore_best = restore_best
        self._weights: dict[str, Any] | None = None

    def on_fit_start(self, run: Run) -> None:
        super().on_fit_start(run)
        self._weights = None

    def on_epoch_start(self, run: Run) -> None:
        # A resumed run may have stopped already.
        if self._waited >= self.patience:
            run.stop()

    def on_epoch_end(self, run: Run) -> None:
        if self._improved(run) and self.restore_best:
            self._weights = None  # Free the old copy first.
            self._weights = copy.deepcopy(run.model.state_dict())
        if self._waited >= self.patience:
            run.stop()

    def on_fit_end(self, run: Run) -> None:
        if self._weights is not None:
            run.model.load_state_dict(self._weights)

    def close(self) -> None:
        self._weights = None

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "weights": self._weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._weights = state["weights"]


class ReduceOnPlateau(_Monitor):
    """Multiplies the learning rate by `factor` whenever `monitor` stalls for `patience` epochs.

    Args:
        monitor: A name in the history. `mode` and `min_delta` are as in `EarlyStopping`.
        min_lr: The floor for `lr` in the optimizer's `param_groups`.
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        *,
        mode: Mode | None = None,
        factor: float = 0.1,
        patience: int = 3,
        min_delta: float = 0.0,
        min_lr: float = 0.0,
    ) -> None:
        super().__init__(monitor, mode, patience, min_delta)
        if not 0 < factor < 1:
            raise ValueError(f"factor must be between 0 and 1, got {factor}")
        self.factor, self.min_lr = factor, min_lr

    def on_epoch_end(self, run: Run) -> None:
        if not self._improved(run) and self._waited >= self.patience:
            self._waited = 0
            for group in run.optimizer.param_groups:
                if group["lr"] > self.min_lr:
                    group["lr"] = max(group["lr"] * self.factor, self.min_lr)


class Scheduler(Callback):
    """Steps a scheduler from `torch.optim.lr_scheduler`, and keeps it in checkpoints.

    A schedule from `optimizers` needs no callback: it is part of the transformation.

    Args:
        per: Whether the scheduler counts epochs, or the steps that updated the weights.
    """

    def __init__(
        self, scheduler: lr_scheduler.LRScheduler, *, per: Literal["step", "epoch"]
    ) -> None:
        require_choice("per", per, ("step", "epoch"))
        if isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
            raise TypeError("ReduceLROnPlateau needs a metric: use training.ReduceOnPlateau")
        self.scheduler, self.per = scheduler, per

    def on_fit_start(self, run: Run) -> None:
        if self.scheduler.optimizer is not run.optimizer:
            raise ValueError("the scheduler's optimizer is not the one that fit was given")

    def on_step_end(self, run: Run) -> None:
        if self.per == "step":
            run._step_scheduler(self.scheduler)

    def on_epoch_end(self, run: Run) -> None:
        if self.per == "epoch":
            self.scheduler.step()

    def state_dict(self) -> dict[str, Any]:
        return self.scheduler.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scheduler.load_state_dict(state)
