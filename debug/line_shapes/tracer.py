"""Reads the value of each statement in the program's own files, once it has run.

Watching torch calls is not enough: the last call on a line may make a temporary, and the value may
have been made long before. So this uses `sys.settrace`, as a debugger does.
"""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from ...shapes.callsite import Site
from ..watcher.context import Watcher
from ..watcher.findings import Report
from ..watcher.records import Table
from ..watcher.source import is_installed
from ..watcher.stack import is_at_a_breakpoint, is_library, module_name, outward
from ..watcher.step import Step
from .listing import Listing
from .source import Source, Statement
from .values import Pieces, describe, read

# These are parts of a statement, which shows its own value.
_EXPRESSIONS = frozenset({"<lambda>", "<genexpr>", "<listcomp>", "<setcomp>", "<dictcomp>"})


class Tracer:
    """Fills `listing` with what runs inside `running`.

    Args:
        libraries: The installed packages or modules to list, beside the program's own files.
    """

    def __init__(self, report: Report, libraries: Sequence[str], *, nan: bool) -> None:
        self.listing, self.table, self.report = Listing(), Table(), report
        self.watcher = Watcher(report, nan=nan, checks=[self._attach_again], table=self.table)
        self._libraries = libraries
        self._sources: dict[str, Source | None] = {}
        self._modules: dict[str, str] = {}
        self._process = os.getpid()

    @contextmanager
    def running(self) -> Iterator[None]:
        previous = sys.gettrace()
        with self.watcher:
            sys.settrace(self._on_call)
            try:
                yield
            except BaseException as error:
                if not isinstance(error, SystemExit):
                    for frame, line in traceback.walk_tb(error.__traceback__):
                        if source := self._source_of(frame):
                            self.listing.raised[Site(source.file, line)] = type(error).__name__
                raise
            finally:
                sys.settrace(previous)

    def has_listed(self, library: str) -> bool:
        """Whether any line of that package or module gave a tensor."""
        return any(f in self.listing for f, name in self._modules.items() if _is_in(name, library))

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Callable[..., Any] | None:
        """Python calls this for every function, so the first line spares most of them a call."""
        source = self._sources.get(frame.f_code.co_filename, True) and self._source_of(frame)
        if not source:
            caller = frame.f_back and frame.f_back.f_trace
            return (
                caller.on_callee if type(caller) is _FrameTracer and caller.needs_returns else None
            )
        if isinstance(frame.f_trace, _FrameTracer):  # a generator resumes
            return None
        if os.getpid() != self._process or is_at_a_breakpoint():
            return None
        tracer = _FrameTracer(self, source)
        tracer(frame, event, argument)
        return tracer

    def _attach_again(self, step: Step) -> None:
        """At a torch call, resume if pdb has replaced the trace function, or an error ended it."""
        debugger = sys.gettrace()
        if debugger == self._on_call or is_at_a_breakpoint():
            return
        for frame in outward(step.frame):
            is_traced = debugger and isinstance(frame.f_trace, _FrameTracer)
            if not is_traced and (source := self._source_of(frame)):
                frame.f_trace = _FrameTracer(self, source, debugger and frame.f_trace)
                frame.f_trace.begin(frame)
        sys.settrace(debugger or self._on_call)

    def _source_of(self, frame: FrameType) -> Source | None:
        """The file of `frame`, if it is to be listed."""
        file = frame.f_code.co_filename
        if file not in self._sources:
            name = self._modules[file] = module_name(frame)
            if name == "__main__" and (spec := frame.f_globals.get("__spec__")):
                name = self._modules[file] = spec.name
            wanted = any(_is_in(name, library) for library in self._libraries)
            listed = (wanted or not (is_installed(file) or is_library(frame))) and os.path.isfile(
                file
            )
            is_ours = _is_in(name, "ranvier.debug")
            self._sources[file] = self.listing.source(file) if listed and not is_ours else None
        return None if frame.f_code.co_name in _EXPRESSIONS else self._sources[file]


class _FrameTracer:
    """The trace function of one frame. It passes each event on to a `debugger` that had it."""

    def __init__(self, tracer: Tracer, source: Source, debugger: Any = None) -> None:
        self.tracer, self.source, self.debugger = tracer, source, debugger
        self.statement: Statement | None = None  # which is running
        self.returning: Statement | None = None  # a `with` or `finally` may run after it
        self.received: Pieces = []  # the last tensors that a call returned to the statement

    @property
    def needs_returns(self) -> bool:
        """Whether the running statement needs to know what its calls return."""
        return self.statement is not None and (self.statement.bare or self.statement.conditional)

    def __call__(self, frame: FrameType, event: str, argument: Any) -> None:
        try:
            self._on_event(frame, event, argument)
        except Exception as fault:
            self.tracer.report.fault(fault)
        if self.debugger and sys.gettrace() != self.tracer._on_call:
            self.debugger(frame, event, argument)

    def on_callee(self, frame: FrameType, event: str, value: Any) -> None:
        """The trace function of an unlisted function that this frame calls, such as torch's."""
        try:
            if event == "return":
                self.received = describe(value, self.tracer.table) or self.received
        except Exception as fault:
            self.tracer.report.fault(fault)

    def begin(self, frame: FrameType) -> None:
        self.statement, self.received = self.source.statements.get(frame.f_lineno), []
        if self.statement and self.statement.returns:
            self.returning = self.statement

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        running = self.statement
        if event == "line":
            frame.f_locals  # noqa: B018  Before Python 3.13, its last copy keeps tensors alive.
            if running is not self.source.statements.get(frame.f_lineno):
                if running and (running.body is None or frame.f_lineno in running.body):
                    self._finish(frame, running)
                self.begin(frame)
        elif event == "call":
            code = frame.f_code
            header = self.source.functions.get((code.co_firstlineno, code.co_name))
            if header and header.body and header.last not in header.body:
                self._finish(frame, header)
        elif event == "return":
            if running and running.body is None and not running.suspends:
                self._finish(frame, running)
            if self.returning and (shapes := describe(argument, self.tracer.table)):
                self.tracer.listing.add(self.source.file, self.returning, [("", shapes)])
            caller = frame.f_back and frame.f_back.f_trace
            if isinstance(caller, _FrameTracer) and caller.needs_returns:
                caller.on_callee(frame, event, argument)
        elif event == "exception" and not (
            running and running.suspends and argument[0] is StopIteration
        ):
            self.statement = None

    def _finish(self, frame: FrameType, statement: Statement) -> None:
        if statement.conditional and not self.received:
            return
        outcome = [("", self.received)] if statement.bare and self.received else []
        for variable in statement.targets:
            if shapes := describe(read(frame, variable), self.tracer.table):
                outcome.append((variable if statement.labelled else "", shapes))
        if outcome:
            self.tracer.listing.add(self.source.file, statement, outcome)


def _is_in(module: str, package: str) -> bool:
    return f"{module}.".startswith(f"{package}.")
