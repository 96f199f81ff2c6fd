"""Adds a note to the exception of an operation that failed, and records it as a finding."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Iterable
from types import FrameType

from ....shapes.callsite import Site
from ....shapes.errors import ShapeError, format_dtype
from ..findings import Report
from ..history import change, history, rounded
from ..records import Table
from ..stack import is_library, module_name, module_path, outward, running_modules
from ..step import Step
from .layers import diagnose_module
from .operators import Diagnosis, diagnose

_ABOUT_SHAPES = re.compile(r"size|shape|dim|scalar|elements|\b\d-?D\b|ambiguous", re.IGNORECASE)
_HEADING = "ranvier: "
_MOST_OPERANDS = 6


class Failures:
    """Explains failures, and leaves out of the report those that the program caught."""

    def __init__(self, table: Table, report: Report) -> None:
        self.table = table
        self.report = report
        self._latest: _Failure | None = None

    def raised(self, step: Step, error: Exception) -> None:
        """Called when a torch function raises `error`."""
        if isinstance(error, ShapeError | Warning):
            return
        if step.operator is None and not _ABOUT_SHAPES.search(str(error)):
            return
        diagnosis = diagnose(step, error)
        failure = self._explain(step, error, diagnosis, outward(step.frame))
        # Iterating over a data set ends by indexing past its end.
        failure.handled = step.op == "getitem" and "out of bounds" in str(error)
        self.report.add("error", step.place, failure.message, failure.causes, failure.was_handled)

    def succeeded(self) -> None:
        """Called when an operation succeeds. Inside `except`, the error counts as handled."""
        if self._latest:
            self._latest.handled |= self._latest.is_about(sys.exception())
            self._latest = self._latest if self._latest.handled else None

    def escaped(self, error: Exception) -> None:
        """Called when `error` leaves the watched block.

        It may be new: a `TorchFunctionMode` does not see the checks that layers make in Python.
        """
        known = self._latest and self._latest.is_about(error)
        if failure := self._latest if known else self._from_traceback(error):
            failure.handled = False
            self.report.add("error", failure.place, failure.message, failure.causes)

    def _from_traceback(self, error: Exception) -> _Failure | None:
        entries = list(traceback.walk_tb(error.__traceback__))[::-1]
        users = (Site(f.f_code.co_filename, line) for f, line in entries if not is_library(f))
        place = next(users, None)
        if place is None:
            return None
        if isinstance(error, ShapeError):
            return _Failure(error, place, f"ShapeError: {error}", [])
        frames = [frame for frame, _ in entries]
        frame = next((each for each in frames if each.f_code.co_name == "forward"), None)
        if frame is None:
            return None
        inside = frames[: frames.index(frame) + 1]
        module = next(running_modules(inside), None)
        if module is None or not all(module_name(each).startswith("torch.") for each in inside):
            return None
        code = frame.f_code
        values = [frame.f_locals.get(name) for name in code.co_varnames[1 : code.co_argcount]]
        step = Step(type(module).__name__, None, values, {}, frame, self.table, self.report)
        step.place = step.event.place = place
        step.read_operands()
        return self._explain(step, error, diagnose_module(step, module), frames)

    def _explain(
        self, step: Step, error: Exception, diagnosis: Diagnosis, frames: Iterable[FrameType]
    ) -> _Failure:
        path = module_path(frames)
        lines = [f"{step.op} failed{f' in {path}' if path else ''}, given {_operands(step)}"]
        lines += [diagnosis.fact] if diagnosis.fact else []
        histories = [line for axis in diagnosis.axes for line in history(axis)]
        reshaped = [
            (change(event), event)
            for event in diagnosis.events
            if event.place
            and event.before is not None
            and all(event is not e for _, e in histories)
        ]
        remarks = [
            (remark, each.event)
            for record in step.records
            for each in record.suspicions
            if (remark := each.remark())
        ]
        lines += dict.fromkeys(text for text, _ in (*histories, *reshaped, *remarks))
        lines += [f"hint: {diagnosis.hint}"] if diagnosis.hint else []
        note = "\n  ".join(lines)
        if not (self.report.silences("error", step.place) or _is_explained(error)):
            self.report.add_note(error, _HEADING + note)

        roundings = [each.born for each in map(rounded, diagnosis.axes) if each]
        origins = [axis.born for axis in diagnosis.axes]
        events = [*(e for _, e in remarks), *roundings, *origins, *diagnosis.events]
        events += [event for _, event in histories]
        events.sort(key=lambda event: event.before is None)  # tensor creation comes last
        headline = f"{type(error).__name__}: {error}".splitlines()[0]
        causes = [event.place for event in events]
        self._latest = _Failure(error, step.place, f"{headline}\n  {note}", causes)
        return self._latest


class _Failure:
    """A failure's report. It does not hold the exception, whose frames hold tensors."""

    def __init__(
        self, error: Exception, place: Site, message: str, causes: list[Site | None]
    ) -> None:
        self.identity = (id(error), error.args)
        self.place = place
        self.message = message
        self.causes = causes
        self.handled = False

    def is_about(self, error: BaseException | None) -> bool:
        return error is not None and (id(error), error.args) == self.identity

    def was_handled(self) -> bool:
        return self.handled


def _is_explained(error: Exception) -> bool:
    return any(note.startswith(_HEADING) for note in getattr(error, "__notes__", ()))


def _operands(step: Step) -> str:
    mixed = len({tensor.dtype for tensor in step.tensors}) > 1
    tensors = step.tensors[:_MOST_OPERANDS]
    shown = [f"{step.of(x)} {format_dtype(x.dtype)}" if mixed else f"{step.of(x)}" for x in tensors]
    more = [f"{len(step.tensors) - len(shown)} more"] * (len(step.tensors) > len(shown))
    return ", ".join(shown + more) or "no tensor"
