"""Folds a diagram that is larger than Mermaid will draw."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import chain

from .notations import Box, Edge, Role, as_mermaid

# Mermaid's `maxTextSize` and `maxEdges`. Past either it shows an error in place of the picture, and
# only the page that embeds it can raise them.
_MOST_CHARACTERS, _MOST_EDGES = 50_000, 500


def fitted_mermaid(boxes: list[Box], edges: list[Edge]) -> str:
    """The most detailed flowchart that is within Mermaid's limits."""
    for shown, links in _ever_smaller(boxes, edges):
        text = as_mermaid(shown, links)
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
