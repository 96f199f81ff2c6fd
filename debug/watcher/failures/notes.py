"""Adds a note to the exception of an operation that failed, and records it as a finding."""

from __future__ import annotations

import itertools
import re
import sys
import traceback
from collections import deque
from collections.abc import Sequence
from types import FrameType

from torch import Tensor

from ....ops.table import named
from ....shapes.callsite import Site
from ....shapes.errors import ShapeError, format_dtype
from ..causes import CERTAIN, LIKELY, POSSIBLE, Cause, causes_of, cite, passed_along, sizes_given_to
from ..findings import Report
from ..history import constructed
from ..names import einops_call
from ..records import Record, Table
from ..stack import (
    is_at_a_breakpoint,
    is_library,
    module_name,
    module_path,
    outward,
    running_modules,
    user_place,
)
from ..step import Step
from .layers import diagnose_module
from .operators import Diagnosis, diagnose
from .python_code import ABOUT_SHAPES, Split, diagnose_python

_LACKS_A_TRANSPOSE = re.compile("transpose|permute")
_HEADING = "ranvier: "
_MOST_OPERANDS = 6
_SPLITS = named("split chunk unbind")


class Failures:
    """Explains failures, and leaves out of the report those that the program caught."""

    def __init__(self, table: Table, report: Report) -> None:
        self.table = table
        self.report = report
        self._latest: _Failure | None = None
        self._asked: deque[tuple[Record, Site]] = deque(maxlen=_MOST_OPERANDS)
        self._split: Split | None = None

    def asked(self, tensor: Tensor, frame: FrameType) -> None:
        """Called when `frame` reads a tensor's shape, which Python code may be about to refuse."""
        if record := self.table.find(tensor):
            self._asked.append((record, user_place(frame)))

    def raised(self, step: Step, error: Exception) -> None:
        """Called when a torch function raises `error`."""
        if isinstance(error, ShapeError | Warning) or is_at_a_breakpoint():
            return
        if step.operator is None and not ABOUT_SHAPES.search(str(error)):
            return
        failure = self._explain_call(step, error, diagnose(step, error), [*outward(step.frame)])
        # Iterating over a data set ends by indexing past its end.
        failure.handled = step.op == "getitem" and "out of bounds" in str(error)
        self.report.add("error", step.place, failure.message, failure.causes, failure.was_handled)

    def succeeded(self, step: Step) -> None:
        """Called when an operation succeeds. Inside `except`, the error counts as handled."""
        self._asked.clear()
        self._split = None
        if step.op in _SPLITS:
            self._split = Split(step.op, step.place, step.first, step.dim(), len(step.results))
        if self._latest:
            self._latest.handled |= self._latest.is_about(sys.exception())
            self._latest = self._latest if self._latest.handled else None

    def escaped(self, error: Exception) -> None:
        """Called when `error` leaves the watched block.

        It may be new: a `TorchFunctionMode` does not see the checks that are made in Python.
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
        frames = [frame for frame, _ in entries]
        frames += outward(frames[-1].f_back)
        if step := self._torch_layers_call(frames, place):
            diagnosis = diagnose_module(step, next(running_modules(frames)))
            return self._explain_call(step, error, diagnosis, frames)
        if found := diagnose_python(error, frames, place, self._asked, self._split, self.table):
            records, diagnosis = found
            path = module_path(frames)
            opening = f"the error is about {', '.join(map(str, records))}"
            opening += f" in {path}" if path else ""
            return self._explain(error, place, opening, records, diagnosis, [], frames)
        is_ours = isinstance(error, ShapeError)
        return _Failure(error, place, f"ShapeError: {error}", []) if is_ours else None

    def _torch_layers_call(self, frames: list[FrameType], place: Site) -> Step | None:
        """The call of the torch layer that refused its arguments, if one did."""
        inside = itertools.takewhile(lambda frame: module_name(frame).startswith("torch."), frames)
        frame = next((each for each in inside if each.f_code.co_name == "forward"), None)
        if frame is None or (module := next(running_modules([frame]), None)) is None:
            return None
        code = frame.f_code
        values = [frame.f_locals.get(name) for name in code.co_varnames[1 : code.co_argcount]]
        step = Step(type(module).__name__, None, values, {}, frame, self.table, self.report)
        step.place = step.event.place = place
        step.read_operands()
        step.event.layer = next(map(self.table.constructors.find, module.parameters()), None)
        return step

    def _explain_call(
        self, step: Step, error: Exception, diagnosis: Diagnosis, frames: list[FrameType]
    ) -> _Failure:
        path = module_path(frames)
        where = f" in {path}" if path and path != step.op else ""
        opening = f"{step.op} failed{where}, given {_operands(step)}"
        causes = [*sizes_given_to(step.event, LIKELY)]
        if layer := step.event.layer:
            causes.append(Cause(LIKELY, layer.place, constructed(layer)))
        if _LACKS_A_TRANSPOSE.search(diagnosis.hint):  # and a line that lacks one leaves no change
            for tensor, record in zip(step.tensors[:2], step.records, strict=False):
                if record.axes and not (record.arranged or record.source.op == "parameter"):
                    causes += passed_along(tensor, frames)
        return self._explain(error, step.place, opening, step.records, diagnosis, causes, frames)

    def _explain(
        self,
        error: Exception,
        place: Site,
        opening: str,
        records: Sequence[Record],
        diagnosis: Diagnosis,
        causes: list[Cause],
        frames: list[FrameType],
    ) -> _Failure:
        fact, hint, axes, events = diagnosis
        remarks = ((each.event, each.remark()) for record in records for each in record.suspicions)
        causes += [Cause(CERTAIN, event.place, remark) for event, remark in remarks if remark]
        causes += causes_of(records, axes)
        recut = self.table.recut  # its sizes may have reached the operands as plain numbers
        ends = {each.shape[:1] for each in records} | {(axis.size,) for axis in axes}
        if recut and not ends.isdisjoint([recut.after[:1], recut.after[-1:]]):
            causes += [Cause.of(POSSIBLE + 1, recut), *sizes_given_to(recut, POSSIBLE)]
        told = {cause.place for cause in causes if cause.points > 0}
        causes += [Cause.of(1, e) for e in events if e.before is not None and e.place not in told]
        lines, places = cite(place, fact + hint, causes, frames)
        note = "\n  ".join(filter(None, [opening, fact, *lines, hint and f"hint: {hint}"]))
        if not (self.report.silences("error", place) or _is_explained(error)):
            self.report.add_note(error, _HEADING + note)
        headline = f"{type(error).__name__}: {error}"
        if not isinstance(error, ShapeError):  # torch's may go on to a C++ stack
            headline = "\n ".join(headline.splitlines()[: 3 if einops_call(frames) else 1])
        self._latest = _Failure(error, place, f"{headline}\n  {note}", places)
        return self._latest


class _Failure:
    """A failure's report. It does not hold the exception, whose frames hold tensors."""

    def __init__(self, error: Exception, place: Site, message: str, causes: list[Site]) -> None:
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
