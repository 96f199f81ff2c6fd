"""Keeps a few distinct shapes for each statement, and lays them out beside the source."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from ...shapes.callsite import Site
from ..watcher.axes import Axis
from ..watcher.explain import name_of
from ..watcher.findings import Finding
from .source import Source, Statement
from .values import Pieces, joined

# What one run of a statement gave: each variable's name, or "", and its shapes.
Outcome: TypeAlias = Sequence[tuple[str, Pieces]]

_MOST_OUTCOMES = 4
_LONGEST_STATEMENT = 12  # lines


@dataclass
class Row:
    """One line of the listing. The shapes of a statement stand on its last line."""

    number: int
    code: str
    shapes: list[Pieces] = field(default_factory=list)
    raised: str | None = None
    findings: list[Finding] = field(default_factory=list)


class File(NamedTuple):
    name: str
    lines: list[str]
    rows: list[Row]


def as_words(pieces: Pieces) -> str:
    """`(batch, 4)`: each axis by its name, or else by its size."""
    return "".join([p if isinstance(p, str) else name_of(p) or str(p.size) for p in pieces])


class Listing:
    """What a program's statements gave. Its size does not depend on how often they ran."""

    def __init__(self) -> None:
        self.raised: dict[Site, str] = {}
        self._folder = os.getcwd()
        self._sources: dict[str, Source] = {}
        self._outcomes: dict[str, dict[Statement, dict[str, Outcome]]] = {}
        self._shortened: set[Statement] = set()
        self._sizes: dict[str, tuple[int, int]] = {}

    def __contains__(self, file: str) -> bool:
        return file in self._outcomes

    def source(self, file: str) -> Source:
        if file not in self._sources:
            self._sources[file] = Source(file)
        return self._sources[file]

    def add(self, file: str, statement: Statement, outcome: Outcome) -> None:
        """Keep `outcome` if it is among a statement's first few distinct ones, or the latest."""
        outcomes = self._outcomes.setdefault(file, {})
        key = self._key(outcome)
        if key not in outcomes.get(statement, ()):
            kept = outcomes[statement] = self._distinct(outcomes.get(statement, {}).values())
            if len(kept) > _MOST_OUTCOMES:
                kept.popitem()
                self._shortened.add(statement)
            kept[key] = outcome

    def sizes(self) -> dict[str, str]:
        """The size of each named axis, or its range, as in `8 to 32`. Call `files` first."""
        return {
            name: str(low) if low == high else f"{low} to {high}"
            for name, (low, high) in self._sizes.items()
        }

    def files(self, findings: Sequence[Finding]) -> list[File]:
        """Each file that made a tensor, raised the program's error, or has a finding."""
        names = [*self._outcomes, *(at.file for at in self.raised), *(f.file for f in findings)]
        return [self._file(self.source(name), findings) for name in dict.fromkeys(names)]

    def _file(self, source: Source, findings: Sequence[Finding]) -> File:
        rows: dict[int, Row] = {}

        def show(statement: Statement) -> Row:
            numbers = range(statement.first, statement.last + 1)
            for n in [*numbers[: _LONGEST_STATEMENT - 1], statement.last]:
                rows.setdefault(n, Row(n, "".join(source.lines[n - 1 : n])))
            return rows[statement.last]

        def show_line(line: int) -> Row:
            return show(source.statements.get(line) or Statement(line, line))

        for statement, kept in self._outcomes.get(source.file, {}).items():
            shapes = [_labelled(each) for each in self._distinct(kept.values()).values()]
            if statement in self._shortened:
                shapes.insert(-1, ["..."])
            show(statement).shapes += shapes
        for place, error in self.raised.items():
            if place.file == source.file:
                show_line(place.line).raised = error
        for finding in findings:
            if finding.file == source.file:
                show_line(finding.line).findings.append(finding)
        for header, lines in source.blocks:
            if not rows.keys().isdisjoint(lines):
                show(header)
        name = source.file.removeprefix(os.path.join(self._folder, ""))
        return File(name, source.lines, [rows[n] for n in sorted(rows)])

    def _distinct(self, outcomes: Iterable[Outcome]) -> dict[str, Outcome]:
        """Shapes that differed in a size become one when that axis gets its name."""
        return {self._key(outcome): outcome for outcome in outcomes}

    def _key(self, outcome: Outcome) -> str:
        """`outcome` in words. The sizes that its names hide are kept for `sizes`."""
        pieces = [piece for name, shapes in outcome for piece in (name, *shapes)]
        for axis in (piece for piece in pieces if isinstance(piece, Axis)):
            for part in (axis,) if axis.root.name else axis.parts or (axis,):
                if name := name_of(part):
                    low, high = self._sizes.get(name, (part.size, part.size))
                    self._sizes[name] = min(low, part.size), max(high, part.size)
        return as_words(pieces)


def _labelled(outcome: Outcome) -> Pieces:
    """`q, k: (2, 4), mask: (2,)`. Neighbours of one shape share it."""
    groups: list[Pieces] = []
    for _, alike in itertools.groupby(outcome, key=lambda each: as_words(each[1])):
        names, shapes = zip(*alike, strict=True)
        groups.append([f"{', '.join(names)}: ", *shapes[0]] if names[0] else shapes[0])
    return joined(groups, ", ")
