"""Runs compiled code eagerly, and notices the code that a watcher still cannot see.

A `TorchFunctionMode` sees nothing of other threads, other processes or TorchScript, and nothing
announces them. So while any watcher is on, the methods that start them are wrapped.
"""

from __future__ import annotations

import functools
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing.process import BaseProcess
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch

from ...shapes.callsite import Site
from .stack import is_library, module_name, outward

# Threads in these modules only hand finished tensors on.
_TRANSPORT = (
    "torch.utils.data._utils.pin_memory",
    "torch.multiprocessing",
    "multiprocessing.queues",
)

# The compiler's stance and the wrappers belong to the process, so all watchers share them.
_lock = threading.Lock()
_installed = ExitStack()
_watchers: dict[object, tuple[int, dict[str, Site]]] = {}


@contextmanager
def noticing(unwatched: dict[str, Site]) -> Iterator[None]:
    """Add each kind of code that runs unseen to `unwatched`, with the line where it first did."""
    key = object()
    with _lock:
        if not _watchers:
            _install()
        _watchers[key] = threading.get_ident(), unwatched
    try:
        yield
    finally:
        with _lock:
            del _watchers[key]
            if not _watchers:
                _installed.close()


def _install() -> None:
    # TORCHDYNAMO_DISABLE would miss what is already compiled, and change a state_dict's keys.
    _installed.enter_context(torch.compiler.set_stance("force_eager"))
    _wrap(BaseProcess, "start", "worker processes")
    _wrap(subprocess.Popen, "__init__", "Python subprocesses", when=_starts_python)
    _wrap(torch.ScriptFunction, "__call__", "TorchScript")
    _wrap(torch.ScriptMethod, "__call__", "TorchScript")
    if threading.getprofile() is None:
        threading.setprofile(_profile_thread)
        _installed.callback(threading.setprofile, None)


def _wrap(owner: type, name: str, kind: str, when: Callable[[Any], bool] = lambda _: True) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def wrapper(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = method(self, *args, **kwargs)
        if when(self):
            _note(kind, sys._getframe(1))
        return result

    _installed.enter_context(patch.object(owner, name, wrapper))


def _starts_python(process: subprocess.Popen[Any]) -> bool:
    given = process.args
    words = given if isinstance(given, list | tuple) else str(given).split()
    return os.path.basename(str(next(iter(words), ""))).startswith(("python", "torchrun"))


def _profile_thread(frame: FrameType, event: str, function: Any) -> None:
    """The profile function of each new thread, until that calls torch or no watcher is left."""
    if not _watchers:
        sys.setprofile(None)
    elif event == "c_call" and _is_torchs(function):
        sys.setprofile(None)
        if not any(module_name(each).startswith(_TRANSPORT) for each in outward(frame)):
            _note("other threads", frame, but_for=threading.get_ident())


def _is_torchs(function: Any) -> bool:
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    return package == "torch" or issubclass(type(getattr(function, "__self__", None)), torch.Tensor)


def _note(kind: str, frame: FrameType, but_for: int | None = None) -> None:
    frame = next(filter(_is_programs, outward(frame)), frame)
    for thread, unwatched in list(_watchers.values()):
        if thread != but_for:
            unwatched.setdefault(kind, Site(frame.f_code.co_filename, frame.f_lineno))


def _is_programs(frame: FrameType) -> bool:
    return not (
        is_library(frame) or module_name(frame).partition(".")[0] in sys.stdlib_module_names
    )
