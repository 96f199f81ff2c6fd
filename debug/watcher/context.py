"""`watch`, the context manager that turns the watcher on."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any, Self

from .findings import Finding, Report


class Watcher:
    """Watches the code inside its `with` block. `watch` makes one."""

    def __init__(self, report: Report, *, nan: bool) -> None:
        self._report = report
        self._nan = nan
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

    def __enter__(self) -> Self:
        from .tracker import Tracker

        if self._following is not None:
            raise RuntimeError("this watcher is already watching; call watch() again for another")
        tracker, self._following = Tracker(self._report, nan=self._nan), ExitStack()
        self._following.callback(tracker.table.clear)
        self._following.enter_context(tracker.following())
        return self

    def __exit__(self, *exception: Any) -> None:
        following, self._following = self._following, None
        if following is not None:
            following.__exit__(*exception)


def watch(*, ignore: str | Iterable[str] = (), nan: bool = False, quiet: bool = False) -> Watcher:
    """Look for shape mistakes in any PyTorch code that this thread runs inside a `with` block.

    An operation that fails keeps its exception, which gains a note on where the sizes came from.
    A mistake that raises nothing is printed to standard error. Both are kept in `findings`.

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

    return Watcher(Report([ignore] if isinstance(ignore, str) else ignore, quiet=quiet), nan=nan)
