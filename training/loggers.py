"""Callbacks that write a run's values to files. Only rank 0 writes."""

from __future__ import annotations

import csv
import os
from pathlib import Path
from typing import Any

from .options import require_count
from .run import Callback, Run


class CSVLogger(Callback):
    """Keeps the history in a CSV file, one row per epoch. Resuming loses and repeats none."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)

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
        partial = self.path.with_name(f"{self.path.name}.partial")
        with partial.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            writer.writerow(["epoch", *map(_as_text, self._names)])
            writer.writerows(self._row(*entry) for entry in enumerate(run.history.epochs, 1))
        partial.replace(self.path)

    def _row(self, epoch: int, values: dict[str, float]) -> list[object]:
        return [epoch, *(values.get(name, "") for name in self._names)]


class TensorBoardLogger(Callback):
    """Writes TensorBoard scalars, against the number of steps. It needs `ranvier[tensorboard]`.

    Args:
        directory: Where the event files go.
        every: How many steps lie between the points of `step/loss`. Each epoch's values are written
            under their own names.
    """

    def __init__(self, directory: str | os.PathLike[str], *, every: int = 50) -> None:
        require_count("every", every)
        self.directory, self.every = Path(directory), every
        self._writer: Any = None

    def on_fit_start(self, run: Run) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            error.add_note("  hint: TensorBoardLogger needs the extra ranvier[tensorboard]")
            raise
        if run.rank == 0:
            # Hide what a killed run wrote after its last checkpoint.
            self._writer = SummaryWriter(
                self.directory, purge_step=run.step + 1 if run.step else None
            )

    def on_step_end(self, run: Run) -> None:
        if run.step % self.every == 0:
            self._write(run, "step/")

    def on_epoch_end(self, run: Run) -> None:
        self._write(run, "")

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _write(self, run: Run, prefix: str) -> None:
        if self._writer is not None:
            for name, value in run.logs.items():
                self._writer.add_scalar(prefix + name, value, run.step)
            self._writer.flush()


def _as_text(name: str) -> str:
    """Keep a spreadsheet from running a name as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
