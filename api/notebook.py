"""`%load_ext ranvier`, which watches each cell of IPython or Jupyter."""

from __future__ import annotations

import linecache
import os
from typing import Any

from .debug.watcher import checks  # noqa: F401  Importing them registers the rules' names.
from .debug.watcher.context import Watcher
from .debug.watcher.findings import Report
from .debug.watcher.records import Table


class _CellReport(Report):
    """Names a cell as IPython does, `In[3]`, and not by its temporary file."""

    def __init__(self, shell: Any) -> None:
        super().__init__((), quiet=False)
        self.shell = shell

    def worded(self, text: str) -> str:
        for file in list(linecache.cache):
            if label := self.shell.compile.format_code_name(file):
                text = text.replace(file, label[1]).replace(os.path.basename(file), label[1])
        return text


class _Extension:
    """Gives each cell a watcher of its own. They share what is known of the tensors."""

    def __init__(self, shell: Any) -> None:
        self.shell, self.table = shell, Table()
        self.running: tuple[Watcher, Report] | None = None
        self.cell: Any = None  # None for the rest of the cell that loads the extension

    def pre_run_cell(self, cell: Any) -> None:
        if self.cell is None:  # otherwise a magic such as %%capture is running a cell in a cell
            self.stop()
            report = _CellReport(self.shell)
            watcher = Watcher(report, table=self.table, prints_unwatched=True)
            self.running, self.cell = (watcher.__enter__(), report), cell

    def post_run_cell(self, result: Any) -> None:
        if result is None or self.cell is None or result.info is self.cell:
            self.stop(result and result.error_in_exec)

    def stop(self, error: BaseException | None = None) -> None:
        if self.running:
            (watcher, report), self.running, self.cell = self.running, None, None
            shown = len(getattr(error, "__notes__", ()))
            watcher.__exit__(error and type(error), error, error and error.__traceback__)
            # An error raised outside torch's functions is explained only now, after its traceback.
            for note in getattr(error, "__notes__", ())[shown:]:
                report.show(note)


_EVENTS = ("pre_run_cell", "post_run_cell")
_loaded: dict[Any, _Extension] = {}


def load_ipython_extension(shell: Any) -> None:
    extension = _loaded[shell] = _Extension(shell)
    for event in _EVENTS:
        shell.events.register(event, getattr(extension, event))
    extension.pre_run_cell(None)


def unload_ipython_extension(shell: Any) -> None:
    extension = _loaded.pop(shell)
    for event in _EVENTS:
        shell.events.unregister(event, getattr(extension, event))
    extension.stop()
    extension.table.clear()
