"""Runs a script or a module under a watcher, as the `python` command would run it."""

from __future__ import annotations

import os
import pkgutil
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import ModuleType, TracebackType


def run_watched(
    watcher: AbstractContextManager[object], target: str, arguments: Sequence[str], *, module: bool
) -> int:
    """Run `target` as `__main__`, and return the status with which Python would exit.

    It stays `__main__` afterwards, so that its threads and exit functions can pickle its classes.
    """
    sys.argv = [target, *arguments]
    main = sys.modules["__main__"] = ModuleType("__main__")
    is_file = not module and pkgutil.get_importer(target) is None  # and no folder or zip file
    folder = os.path.dirname(os.path.realpath(target)) if is_file else target
    sys.path.insert(0, os.getcwd() if module else folder)
    try:
        with watcher:
            if is_file:
                main.__file__ = file = os.path.abspath(target)
                exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))
            else:  # `python` calls this too. The public functions put the old `__main__` back.
                run = runpy._run_module_as_main  # type: ignore[attr-defined]
                run(target if module else "__main__", alter_argv=module)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exception(type(error), error, _from_program(error.__traceback__))
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _from_program(entry: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames that started the program."""
    while entry and entry.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        entry = entry.tb_next
    return entry
