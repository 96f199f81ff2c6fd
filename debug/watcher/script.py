"""Runs a script or a module under a watcher, as the `python` command would run it."""

from __future__ import annotations

import os
import runpy
import sys
import traceback
from collections.abc import Sequence
from contextlib import AbstractContextManager
from types import TracebackType


def run_watched(
    watcher: AbstractContextManager[object], target: str, arguments: Sequence[str], *, module: bool
) -> int:
    """Run `target` as `__main__`, and return the status with which Python would exit."""
    argv, path = sys.argv, sys.path[:]
    sys.argv = [target, *arguments]
    sys.path.insert(0, os.getcwd() if module else os.path.dirname(os.path.realpath(target)))
    try:
        with watcher:
            if module:
                runpy.run_module(target, run_name="__main__", alter_sys=True)
            else:
                runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exception(type(error), error, _from_program(error.__traceback__))
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    finally:
        sys.argv, sys.path[:] = argv, path
    return 0


def _from_program(entry: TracebackType | None) -> TracebackType | None:
    """A traceback without the frames that started the program."""
    while entry and entry.tb_frame.f_globals.get("__name__") in (__name__, "runpy", "pkgutil"):
        entry = entry.tb_next
    return entry
