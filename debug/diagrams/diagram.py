"""Draws a model's graph, with shapes on its edges."""

from __future__ import annotations

import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

from ...functional.trees.containers import deep_flatten
from ...graph.data_dependent import PlainNames
from ...graph.inputs import Input
from ...graph.model import Model
from ...graph.module_state import preserved
from ...graph.steps import FIRST_VALUE, Step
from ...shapes.errors import unknown_name
from ...shapes.requirements import collecting
from ..summaries.calls import Call
from ..summaries.rows import kind_of
from ..summaries.tables import format_spec, shortened
from ..summaries.tracing import safe_to_trace, slot_values
from .formats import Box, Edge, as_dot, as_mermaid

_SUFFIXES = (".svg", ".png", ".dot", ".mmd")


class Diagram:
    """What `rv.diagram` returns. A notebook displays it as a picture; it prints as Mermaid.

    Attributes:
        mermaid: The graph as a Mermaid flowchart, with boxes merged if it is too large to draw.
        dot: The graph in Graphviz's language.
    """

    def __init__(self, boxes: list[Box], edges: list[Edge]) -> None:
        self.mermaid = as_mermaid(boxes, edges)
        self.dot = as_dot(boxes, edges)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a `.svg` or `.png` picture, which takes Graphviz, or `.mmd` or `.dot` text."""
        suffix = Path(path).suffix.lower()
        if suffix not in _SUFFIXES:
            raise unknown_name("diagram format", suffix, _SUFFIXES)
        text = {".mmd": self.mermaid, ".dot": self.dot}.get(suffix)
        Path(path).write_bytes(self._render(suffix[1:]) if text is None else text.encode())

    def __repr__(self) -> str:
        return self.mermaid

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        if shutil.which("dot") is None:
            return {"text/markdown": f"```mermaid\n{self.mermaid}```"}
        return {"image/svg+xml": self._render("svg").decode()}

    def _render(self, kind: str) -> bytes:
        if shutil.which("dot") is None:
            raise RuntimeError(
                f"a .{kind} picture needs Graphviz's dot program, which is not on the PATH. "
                "Install Graphviz, or save the diagram as .mmd for Mermaid."
            )
        command = ["dot", f"-T{kind}", *["-Gdpi=144"] * (kind == "png")]
        result = subprocess.run(command, input=self.dot.encode(), capture_output=True)
        if result.returncode != 0:
            raise RuntimeError(f"Graphviz failed: {result.stderr.decode(errors='replace')}")
        return result.stdout


def diagram(model: Model) -> Diagram:
    """Draw a model's layers and operations, with a shape on each edge.

    Examples:
        >>> picture = rv.diagram(rv.Sequential("batch 4", L.Dense(2)))
        >>> '-->|"(batch, 2)"|' in picture.mermaid
        True
    """
    if not isinstance(model, Model):
        raise TypeError(
            f"diagram draws an rv.Model, and a {type(model).__name__} has no graph to draw; "
            "rv.summary lists the layers of any module"
        )
    model = safe_to_trace(model)
    graph, dtype = model._graph, model._current_dtype()
    inputs = [
        Input(port.pattern, dtype if port.follows_model else port.spec.dtype, port.name)
        for port in model._entry.ports
    ]
    with preserved(model, (), copy_buffers=False), collecting():
        values = slot_values(Call(model), inputs)
    names = PlainNames(inputs)
    boxes: list[Box] = []
    edges: list[Edge] = []
    makers: dict[int | None, int] = {}  # for each slot, the box that fills it

    def add(box: Box, reads: Any = (), writes: Any = ()) -> None:
        for slot in reads:
            if graph.specs[slot] is not None:
                edges.append(Edge(makers[slot], len(boxes), format_spec(names.spec(values[slot]))))
        makers.update(dict.fromkeys(writes, len(boxes)))
        boxes.append(box)

    for slot, port in enumerate(model._entry.ports, start=FIRST_VALUE):
        add(Box("end", port.name or port.label.removeprefix("the ")), writes=[slot])
    for slot, name in (*graph.constants.items(), *graph.weights):
        add(Box("operation", name), writes=[slot])
    for step in graph.steps:
        add(_box(model, step), step.reads, step.writes)
    for path, output in deep_flatten(graph.outputs)[0].items():
        is_named = bool(path) and isinstance(path[0], str)
        add(Box("end", ".".join(map(str, path if is_named else ("output", *path)))), [output.index])
    return Diagram(boxes, edges)


def _box(model: Model, step: Step) -> Box:
    if step.function is not None:
        return Box("operation", step.name)
    layer = model.get_submodule(step.name)
    count = sum(parameter.numel() for parameter in layer.parameters())
    details = [shortened(kind_of(layer), 60), *[f"{count:,} parameters"] * bool(count)]
    return Box("learned" if count else "layer", step.name, tuple(details))
