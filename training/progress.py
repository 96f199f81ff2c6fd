"""Shows progress: a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import sys
import time
from typing import TYPE_CHECKING

from .history import format_values
from .run import Callback, Run

if TYPE_CHECKING:
    import rich.progress


class Lines(Callback):
    """Prints a line for each epoch, and every half minute within a long one."""

    interval = 30.0
    _started = _shown = 0.0

    def on_fit_start(self, run: Run) -> None:
        if run.step:
            print(f"resuming after step {run.step}", flush=True)
        self._start_clock()

    def on_step_end(self, run: Run) -> None:
        if (now := time.monotonic()) - self._shown >= self.interval:
            self._shown = now
            self._show_step(run)

    def on_epoch_end(self, run: Run) -> None:
        self.close()
        seconds = time.monotonic() - self._started
        print(f"{_epoch(run, run.epoch)}  {format_values(run.logs)}  {seconds:.1f}s", flush=True)
        self._start_clock()

    def on_fit_end(self, run: Run) -> None:
        self.close()
        if run.epoch < run.epochs:
            print(f"stopped after step {run.step}", flush=True)

    def _start_clock(self) -> None:
        self._started = self._shown = time.monotonic()

    def _show_step(self, run: Run) -> None:
        batch = f"batch {run.batch}" + (f"/{run.batches}" if run.batches else "")
        print(f"{_epoch(run, run.epoch + 1)}  {batch}  {format_values(run.logs)}", flush=True)


class Bar(Lines):
    """Draws a bar during each epoch, and leaves the epoch's line in its place."""

    interval = 0.1
    _bar: rich.progress.Progress | None = None

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def _show_step(self, run: Run) -> None:
        from rich import console, progress

        values = format_values(run.logs)
        if self._bar is None:
            self._bar = progress.Progress(
                progress.TextColumn("{task.description}"),
                progress.BarColumn(),
                progress.MofNCompleteColumn(),
                progress.TimeRemainingColumn(),
                progress.TextColumn("{task.fields[values]}", markup=False),
                console=console.Console(file=sys.stdout),
                # A refresh thread could hold a lock while a DataLoader forks its workers.
                auto_refresh=False,
                transient=True,
                redirect_stderr=False,
            )
            title = _epoch(run, run.epoch + 1)
            self._bar.add_task(title, total=run.batches, completed=run.batch, values=values)
            self._bar.start()
        self._bar.update(self._bar.task_ids[0], completed=run.batch, values=values, refresh=True)


def display() -> Callback:
    """A bar if standard output is a terminal, and otherwise plain lines."""
    return Bar() if sys.stdout is not None and sys.stdout.isatty() else Lines()


def _epoch(run: Run, number: int) -> str:
    return f"epoch {number:>{len(str(run.epochs))}}/{run.epochs}"
