"""`watch`, the context manager that turns the watcher on."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Self

import torch

from ...shapes.callsite import Site, user_site
from ...shapes.errors import printable
from ...shapes.torch_internals import disable_compiler
from .findings import Finding, Report

if TYPE_CHECKING:
    from .records import Table
    from .step import Check, Step

# Tensors of these classes stand in for others while a model is traced or composed.
_PLACEHOLDERS = ("FakeTensor", "FunctionalTensor", "UninitializedParameter", "UninitializedBuffer")


class Watcher:
    """Watches the code inside its `with` block. `watch` makes one."""

    def __init__(
        self,
        report: Report,
        *,
        nan: bool = False,
        checks: Sequence[Check] = (),
        table: Table | None = None,
        prints_unwatched: bool = False,
    ) -> None:
        self._report, self._nan, self._checks, self._table = report, nan, checks, table
        self._prints_unwatched = prints_unwatched
        self._unwatched: dict[str, Site] = {}
        self._printed: set[str] = set()
        self._calls = 0
        self._following: ExitStack | None = None

    @property
    def findings(self) -> list[Finding]:
        """What has been found so far, in order, with one finding per rule and line."""
        return self._report.findings()

    @property
    def faults(self) -> list[str]:
        """Tracebacks of the watcher's own errors. It skips the operation and carries on."""
        return list(self._report.faults.values())

    @property
    def unfollowed(self) -> dict[str, tuple[str, int]]:
        """The operations that it could not follow, each with the file and line of its first call.

        Their results got new axes, so a mistake across one of them can be missed.
        """
        return {name: (place.file, place.line) for name, place in self._report.unfollowed.items()}

    @property
    def unwatched(self) -> dict[str, tuple[str, int]]:
        """The kinds of code that ran unseen, each with the file and line where it first did.

        They are worker processes, Python subprocesses, other threads that called torch,
        TorchScript, nested tensors, and each subclass of `Tensor`.
        """
        skipped = {
            "nested tensors" if name == "Tensor" else f"tensors of the class {name}": place
            for kind, place in self._report.skipped.items()
            if (name := kind.__name__) not in _PLACEHOLDERS
        }
        return {kind: (at.file, at.line) for kind, at in (self._unwatched | skipped).items()}

    @property
    def calls(self) -> int:
        """How many calls it has seen that gave tensors. At 0, it has checked nothing."""
        return self._calls

    def __enter__(self) -> Self:
        self._start(torch.compiler.is_compiling())
        return self

    @disable_compiler
    def _start(self, is_compiling: bool) -> None:
        from .tracker import Tracker
        from .unwatched import noticing

        if self._following is not None:
            raise RuntimeError("this watcher is already watching; call watch() again for another")
        if is_compiling:  # too late to have it run eagerly
            self._unwatched.setdefault("the compiled code that this block is in", user_site())
        checks = [self._count, *self._checks]
        tracker = Tracker(self._report, nan=self._nan, checks=checks, table=self._table)
        with ExitStack() as following:
            if self._table is None:
                following.callback(tracker.table.clear)
            if self._prints_unwatched:
                following.callback(self._print_unwatched)
            following.enter_context(noticing(self._unwatched))
            following.enter_context(tracker.following())
            self._following = following.pop_all()

    @disable_compiler
    def __exit__(self, *exception: Any) -> None:
        following, self._following = self._following, None
        if following is not None:
            following.__exit__(*exception)

    def _count(self, _: Step) -> None:
        self._calls += 1

    def _print_unwatched(self) -> None:
        for kind, line in _lines("not watched", self.unwatched).items():
            if kind not in self._printed:
                self._printed.add(kind)
                self._report.show(line)


def omissions(watcher: Watcher) -> dict[str, str]:
    """A line to print for each thing that `watcher` could not check, by what it is about."""
    lines = _lines("not watched", watcher.unwatched) | _lines("not followed", watcher.unfollowed)
    for fault in watcher.faults:
        error = printable(fault.splitlines()[-1])
        lines.setdefault("faults", f"ranvier: the watcher failed, and skipped operations: {error}")
    return lines


def _lines(heading: str, places: dict[str, tuple[str, int]]) -> dict[str, str]:
    return {
        what: printable(f"ranvier: {heading}: {what}, first at {Site(*place)}")
        for what, place in places.items()
    }


def watch(*, ignore: str | Iterable[str] = (), nan: bool = False, quiet: bool = False) -> Watcher:
    """Look for shape mistakes in any PyTorch code that this thread runs inside a `with` block.

    An operation that fails keeps its exception, which gains a note on where the sizes came from.
    A mistake that raises nothing is printed to standard error. Both are kept in `findings`.

    During the block, `torch.compile` runs its code eagerly, in every thread. Code that stays out
    of sight, such as TorchScript, is named when the block ends, and kept in `unwatched`.

    Args:
        ignore: Rules to silence everywhere. For one line, write `# ranvier: ignore[rule]`.
        nan: Also name the first operation that makes a NaN, forward or backward. This reads every
            result, so it is slow.
        quiet: Print nothing.

    Examples:
        >>> counts = torch.rand(3, 3)
        >>> with rv.watch(quiet=True) as watcher:
        ...     shares = counts / counts.sum(1)
        >>> [finding.rule for finding in watcher.findings]
        ['keepdim']
    """
    from . import checks  # noqa: F401  Importing them registers the rules' names.

    report = Report([ignore] if isinstance(ignore, str) else ignore, quiet=quiet)
    return Watcher(report, nan=nan, prints_unwatched=not quiet)
