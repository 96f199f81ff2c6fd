"""Findings, and the report that keeps, silences and prints them."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from ...shapes.callsite import Site
from ...shapes.errors import printable, unknown_name
from .source import statement_at, text_of
from .stack import is_at_a_breakpoint

RULES = {"error", "nan"}  # and those that the checks say they report


@dataclass(frozen=True)
class Finding:
    """One likely mistake.

    Attributes:
        rule: The rule that found it, by which it can be silenced.
        message: What happened, and the likely fix.
        file: The file of the line at fault.
        line: That line's number.
        causes: `(file, line)` of at most three other lines involved, likeliest first.
    """

    rule: str
    message: str
    file: str
    line: int
    causes: list[tuple[str, int]] = field(default_factory=list, hash=False)

    def __str__(self) -> str:
        text = f"{self.file}:{self.line}: [{self.rule}] {self.message}"
        return "\n".join(map(printable, text.split("\n")))


class Report:
    """The findings of one watcher, at most one per rule and line."""

    def __init__(self, ignore: Iterable[str], *, quiet: bool) -> None:
        self.ignore = frozenset(ignore)
        for rule in self.ignore.difference(RULES):
            raise unknown_name("rule", rule, RULES)
        self.quiet = quiet
        self.faults: dict[tuple[str, int | None], str] = {}
        self.unfollowed: dict[str, Site] = {}
        self.skipped: dict[type, Site] = {}  # the classes of the tensors that are not followed
        self._found: dict[tuple[str, Site], Finding] = {}
        self._pending: dict[tuple[str, Site], Callable[[], bool]] = {}
        self._silenced: dict[tuple[str, Site], bool] = {}

    def silences(self, rule: str, place: Site) -> bool:
        """Whether an option or a comment silences `rule` at `place`."""
        if (rule, place) not in self._silenced:
            self._silenced[rule, place] = rule in self.ignore or _comment_silences(rule, place)
        return self._silenced[rule, place]

    def wants(self, rule: str, place: Site) -> bool:
        """Whether a finding would be new, and is neither silenced nor typed into a debugger."""
        self._drop_if_excused((rule, place))
        is_new = (rule, place) not in self._found and not self.silences(rule, place)
        return is_new and not is_at_a_breakpoint()

    def add(
        self,
        rule: str,
        place: Site,
        message: str,
        causes: Iterable[Site] = (),
        unless: Callable[[], bool] | None = None,
    ) -> None:
        """Keep a finding. It is dropped if `unless` returns True before the next `settle`."""
        key = (rule, place)
        if not self.wants(rule, place):
            return
        self._found[key] = Finding(rule, message, *place, [(c.file, c.line) for c in causes])
        if unless:
            self._pending[key] = unless
        else:
            self._announce(self._found[key])

    def findings(self) -> list[Finding]:
        for key in list(self._pending):
            self._drop_if_excused(key)
        return list(self._found.values())

    def settle(self) -> None:
        """Decide the findings that were waiting to see what the program did next."""
        for key in list(self._pending):
            self._drop_if_excused(key)
            if self._pending.pop(key, None):
                self._announce(self._found[key])

    def fault(self, error: Exception) -> None:
        """Keep one of the watcher's own errors, once for each line that raises."""
        last = traceback.extract_tb(error.__traceback__)[-1]
        self.faults.setdefault(
            (last.filename, last.lineno), "".join(traceback.format_exception(error))
        )

    def add_note(self, error: BaseException, note: str) -> None:
        """Explain a failure on its exception. The pytest plugin overrides this."""
        error.add_note(self.worded(note))

    def worded(self, text: str) -> str:
        """`text` as the user is to see it. The notebook overrides this, to name its cells."""
        return text

    def show(self, text: str) -> None:
        print(self.worded(text), file=sys.stderr)

    def _drop_if_excused(self, key: tuple[str, Site]) -> None:
        if key in self._pending and self._pending[key]():
            del self._pending[key], self._found[key]

    def _announce(self, finding: Finding) -> None:
        # A warning would become an exception under `-W error`. A failure has its own note.
        if not self.quiet and finding.rule != "error":
            self.show(str(finding))


def _comment_silences(rule: str, place: Site) -> bool:
    text = text_of(place.file)
    if "ranvier:" not in text:
        return False
    statement = statement_at(place)
    first, last = (statement.lineno, statement.end_lineno) if statement else (place.line,) * 2
    comments = re.finditer(
        r"#\s*ranvier:\s*ignore\b(?:\s*\[(.*?)\])?", "\n".join(text.split("\n")[first - 1 : last])
    )
    return any(c[1] is None or rule in c[1].replace(",", " ").split() for c in comments)
