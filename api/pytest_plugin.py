"""`pytest --ranvier`, which watches each test with its fixtures, and fails it on a finding."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import nullcontext
from typing import Any

import pytest

from .debug.watcher import checks  # noqa: F401  Importing them registers the rules' names.
from .debug.watcher.context import Watcher, omissions
from .debug.watcher.findings import Finding, Report
from .debug.watcher.records import Table

_NOTE = "_ranvier_note"


class _TestReport(Report):
    """Holds a note back until its error fails the test: `pytest.raises(match=...)` reads notes."""

    def add_note(self, error: BaseException, note: str) -> None:
        vars(error)[_NOTE] = note


class _Watched:
    """One test, from its setup to its teardown."""

    def __init__(self, ignore: Iterable[str]) -> None:
        self.table = Table()
        self.watcher = Watcher(_TestReport(ignore, quiet=True), table=self.table)
        self.reported: set[Finding] = set()

    def new_findings(self) -> str:
        """An error is left out: either it fails the test by itself, or the test expects it."""
        new = [f for f in self.watcher.findings if f.rule != "error" and f not in self.reported]
        self.reported.update(new)
        return "\n".join(map(str, new))


class Plugin:
    """Under xdist each worker has one that watches, and the controller has one that sums up."""

    def __init__(self) -> None:
        self.test: _Watched | None = None
        self.watched = 0
        self.omissions: dict[str, str] = {}

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, Any, Any]:
        self.test = None
        markers = list(item.iter_markers("ranvier_ignore"))
        if any(marker.kwargs for marker in markers):
            pytest.fail(
                'ranvier_ignore takes only names of rules, as in ("keepdim")', pytrace=False
            )
        if all(marker.args for marker in markers):
            self.test = _Watched(str(rule) for marker in markers for rule in marker.args)
        return (yield from self.pytest_runtest_call())

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, Any, Any]:
        with self.test.watcher if self.test else nullcontext():
            return (yield)

    pytest_runtest_teardown = pytest_runtest_call

    @pytest.hookimpl(wrapper=True)
    def pytest_exception_interact(self) -> Generator[None, Any, Any]:
        """Keep `rv.explain` working at the prompt of `--pdb`."""
        with Watcher(Report((), quiet=True), table=self.test.table) if self.test else nullcontext():
            return (yield)

    # It runs after unittest's hook has set `call.excinfo`, and before pytest's reads it.
    def pytest_runtest_makereport(self, item: pytest.Item, call: pytest.CallInfo[None]) -> None:
        if self.test is None or (call.when == "setup" and not call.excinfo):
            return  # a fixture's findings wait for the test's own
        findings = self.test.new_findings()
        if call.excinfo:
            _add_notes(call.excinfo.value)
            item.add_report_section(call.when, "ranvier", findings)
        elif findings:
            failure = pytest.CallInfo.from_call(lambda: pytest.fail(findings, False), call.when)
            call.excinfo = failure.excinfo

    @pytest.hookimpl(wrapper=True, specname="pytest_runtest_makereport")
    def pytest_attach_omissions(self, call: pytest.CallInfo[None]) -> Generator[None, Any, Any]:
        """A report's attributes are all that xdist sends to its controller."""
        report = yield
        if self.test and call.when == "teardown":
            watcher, self.test = self.test.watcher, None
            report.ranvier = watcher.calls, omissions(watcher)
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        calls, omitted = getattr(report, "ranvier", (0, {}))
        self.watched += bool(calls)
        self.omissions = omitted | self.omissions

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        seen = f"watched {self.watched} test{'s' * (self.watched != 1)} that called torch"
        verdict = seen if self.watched else "saw no torch call, so nothing was checked"
        for line in [f"ranvier: {verdict}", *sorted(self.omissions.values())]:
            terminalreporter.write_line(line)


def _add_notes(error: BaseException | None) -> None:
    """Add the notes that were held back, to `error` and to those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if note := vars(error).pop(_NOTE, None):
            error.add_note(note)
        error = error.__cause__ or error.__context__
