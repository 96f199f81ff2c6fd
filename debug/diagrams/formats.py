"""Writes boxes and edges as Mermaid and as Graphviz. No name is ever read as markup."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Literal, NamedTuple

from ...shapes.errors import printable

Role = Literal["end", "learned", "layer", "operation"]

# Fill and border.
_COLORS: dict[Role, tuple[str, str]] = {
    "end": ("#e3f4e8", "#4c9a66"),
    "learned": ("#e4edfb", "#4a78c2"),
    "layer": ("#f3f4f6", "#9aa1ac"),
    "operation": ("#fdf1dc", "#d09a35"),
}
_INK, _FAINT = "#1f2430", "#565d6b"

# What to escape: all but letters, digits, ` (),=/`, and `_.+-` between letters or digits.
_MERMAID_MARKUP = re.compile(r"[^\w (),=.+\-/]|(?<![^\W_])[_.+\-]|[_.+\-](?![^\W_])")

# Mermaid's `maxTextSize` and `maxEdges`. Past either it shows an error in place of the picture, and
# only the page that embeds it can raise them.
_MOST_CHARACTERS, _MOST_EDGES = 50_000, 500


class Box(NamedTuple):
    role: Role
    title: str
    details: tuple[str, ...] = ()


class Edge(NamedTuple):
    source: int
    target: int
    label: str


def _flowchart(boxes: list[Box], edges: list[Edge]) -> str:
    lines = []
    for index, box in enumerate(boxes):
        label = "<br/>".join(map(_for_mermaid, (box.title, *box.details)))
        shape = f'("{label}")' if box.details else f'(["{label}"])'
        lines.append(f"n{index}{shape}:::{box.role}_box")
    lines += [f'n{edge.source} -->|"{_for_mermaid(edge.label)}"| n{edge.target}' for edge in edges]
    for role in dict.fromkeys(box.role for box in boxes):
        fill, border = _COLORS[role]
        lines.append(f"classDef {role}_box fill:{fill},stroke:{border},color:{_INK}")
    return "\n    ".join(["flowchart TD", *lines]) + "\n"


def as_mermaid(boxes: list[Box], edges: list[Edge]) -> str:
    """The most detailed flowchart within Mermaid's limits. Boxes are merged until it fits."""
    for shown, links in _ever_smaller(boxes, edges):
        text = _flowchart(shown, links)
        if len(text) <= _MOST_CHARACTERS and len(links) <= _MOST_EDGES:
            break
    return text


def _ever_smaller(boxes: list[Box], edges: list[Edge]) -> Iterator[tuple[list[Box], list[Edge]]]:
    yield boxes, edges
    groups = _chains(boxes, edges)
    yield _joined(boxes, edges, groups, listed=True)
    while True:
        yield _joined(boxes, edges, groups, listed=False)
        if len(groups) == 1:
            return
        groups = [list(chain(*groups[i : i + 2])) for i in range(0, len(groups), 2)]


def _chains(boxes: list[Box], edges: list[Edge]) -> list[list[int]]:
    """The runs of boxes in which each feeds only the next, which has no other input."""
    outgoing, incoming = Counter(e.source for e in edges), Counter(e.target for e in edges)
    previous = {
        target: source
        for source, target, _ in edges
        if outgoing[source] == incoming[target] == 1
        and "end" not in (boxes[source].role, boxes[target].role)
    }
    chains: dict[int, list[int]] = {}  # by their last box so far
    for index in range(len(boxes)):
        chains[index] = chains.pop(previous[index]) if index in previous else []
        chains[index].append(index)
    return list(chains.values())


def _joined(
    boxes: list[Box], edges: list[Edge], groups: list[list[int]], *, listed: bool
) -> tuple[list[Box], list[Edge]]:
    """One box for each group, which lists its members, or else names the first and the last."""
    place = {index: number for number, group in enumerate(groups) for index in group}
    between = [Edge(place[source], place[target], label) for source, target, label in edges]
    return (
        [_box([boxes[index] for index in group], listed) for group in groups],
        list(dict.fromkeys(edge for edge in between if edge.source != edge.target)),
    )


def _box(members: list[Box], listed: bool) -> Box:
    if len(members) == 1:
        return members[0]
    role: Role = "learned" if any(box.role == "learned" for box in members) else "layer"
    if listed:
        lines = [" ".join([box.title, *box.details[:1]]) for box in members]
    else:
        lines = [f"{members[0].title} to {members[-1].title}", f"{len(members)} steps"]
    return Box(role, lines[0], tuple(lines[1:]))


def as_dot(boxes: list[Box], edges: list[Edge]) -> str:
    font = 'fontname="Helvetica,Arial,sans-serif"'
    lines = [
        "graph [ranksep=0.25, nodesep=0.4, pad=0.2]",
        f'node [{font}, fontsize=12, fontcolor="{_INK}", shape=box, style="rounded,filled", '
        'height=0.3, margin="0.15,0.04"]',
        f'edge [{font}, fontsize=10, fontcolor="{_FAINT}", color="{_FAINT}", arrowsize=0.6]',
    ]
    for index, box in enumerate(boxes):
        rows = [f"<b>{_for_dot(box.title)}</b>"]
        rows += [f'<font point-size="10">{_for_dot(line)}</font>' for line in box.details]
        cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
        label = f'<table border="0" cellspacing="0" cellpadding="1">{cells}</table>'
        fill, border = _COLORS[box.role]
        lines.append(f'n{index} [label=<{label}>, fillcolor="{fill}", color="{border}"]')
    lines += [f"n{e.source} -> n{e.target} [label=<  {_for_dot(e.label)}  >]" for e in edges]
    return "\n    ".join(["digraph model {", *lines]) + "\n}\n"


def _for_mermaid(text: str) -> str:
    return _MERMAID_MARKUP.sub(lambda found: f"#{ord(found[0])};", printable(text)) or " "


def _for_dot(text: str) -> str:
    # Graphviz expands escapes such as \N even inside HTML labels.
    return html.escape(printable(text)).replace("\\", "\\\\") or " "
