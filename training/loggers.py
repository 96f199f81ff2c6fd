"""Callbacks that write a run's values to files. Only rank 0 writes."""

from __future__ import annotations

import csv
import os
from typing import Any

from ..models.io.filesystem import local_path, replacing
from .options import require_count
from .run import Callback, Run


class CSVLogger(Callback):
    """Keeps the history in a CSV file, one row per epoch. Resuming loses or repeats no row."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = local_path(path, "CSVLogger")

    def on_fit_start(self, run: Run) -> None:
        if self.path.is_dir():
            raise IsADirectoryError(
                f"CSVLogger needs the path of a file, got the folder {self.path}"
            )
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._names: list[str] = []

    def on_epoch_end(self, run: Run) -> None:
        if run.logs.keys() - self._names:
            self._rewrite(run)
        elif run.rank == 0:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.writer(file).writerow(self._row(run.epoch, run.logs))

    def on_fit_end(self, run: Run) -> None:
        # A later callback may have added to the logs.
        if run.history:
            self._rewrite(run)

    def _rewrite(self, run: Run) -> None:
        self._names = list(run.history)
        if run.rank:
            return
        with replacing(self.path) as new, new.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            names = ["logs/epoch" if name == "epoch" else name for name in self._names]
            writer.writerow(["epoch", *map(_as_text, names)])
            writer.writerows(self._row(*entry) for entry in enumerate(run.history.epochs, 1))

    def _row(self, epoch: int, values: dict[str, float]) -> list[object]:
        return [epoch, *(values.get(name, "") for name in self._names)]


class TensorBoardLogger(Callback):
    """Writes TensorBoard scalars, against the number of steps. It needs `ranvier[tensorboard]`.

    Points already in the folder are purged from the run's first step on, so resuming repeats none.

    Args:
        directory: Where the event files go.
        every: How many steps lie between the points of `step/loss`. Each epoch's values are written
            under their own names.
    """

    def __init__(self, directory: str | os.PathLike[str], *, every: int = 50) -> None:
        require_count("every", every)
        self.directory, self.every = local_path(directory, "TensorBoardLogger"), every
        self._writer: Any = None
        self._step, self._points = 0, dict[str, float]()  # the latest step, and what it has logged

    def on_fit_start(self, run: Run) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            error.add_note("  hint: TensorBoardLogger needs the extra ranvier[tensorboard]")
            raise
        self._step, self._points = run.step, {}
        if run.rank == 0:
            self._writer = SummaryWriter(self.directory, purge_step=run.step + 1)

    def on_step_end(self, run: Run) -> None:
        self._step, self._points = run.step, {}
        if run.step % self.every == 0:
            self._write({f"step/{name}": value for name, value in run.logs.items()})

    def on_epoch_end(self, run: Run) -> None:
        self._write(run.logs)

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def state_dict(self) -> dict[str, Any]:
        return {"points": self._points}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.utils.tensorboard.writer import Event, SessionLog  # type: ignore[attr-defined]

        # A killed run may have added an epoch's values at the checkpoint's step. TensorBoard purges
        # only whole steps, so purge that one too, and write what it had at the checkpoint.
        if self._writer is not None:
            restart = Event(session_log=SessionLog(status=SessionLog.START))
            self._writer.file_writer.add_event(restart, self._step)
        self._write(state["points"])

    def _write(self, points: dict[str, float]) -> None:
        self._points |= points
        if self._writer is not None:
            for name, value in points.items():
                self._writer.add_scalar(name, value, self._step)
            self._writer.flush()


def _as_text(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
