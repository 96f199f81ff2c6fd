"""Writes boxes and edges as Mermaid and as Graphviz. No name is ever read as markup."""

from __future__ import annotations

import html
import re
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

# Anything but letters, digits and a little punctuation, which must stand between two of those.
_MERMAID_MARKUP = re.compile(r"[^\w (),=.+\-/]|(?<![^\W_])[_.+\-]|[_.+\-](?![^\W_])")


class Box(NamedTuple):
    role: Role
    title: str
    details: tuple[str, ...] = ()


class Edge(NamedTuple):
    source: int
    target: int
    label: str


def as_mermaid(boxes: list[Box], edges: list[Edge]) -> str:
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
    # Graphviz expands \N and its like even inside HTML labels.
    return html.escape(printable(text)).replace("\\", "\\\\") or " "
