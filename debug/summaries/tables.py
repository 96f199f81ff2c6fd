"""Lays out a summary's rows as text and as HTML."""

from __future__ import annotations

import html
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from ...shapes.errors import format_dtype, format_shape, printable
from ...shapes.spec import Spec
from .number_formats import format_bytes, format_count, size_in_bytes
from .rows import Row

HEADINGS = ["Layer", "Type", "Output", "Parameters", "Mult-adds", "Memory", ""]
_NUMERIC = (3, 4, 5)
_FOLD_ABOVE = 100
_KIND_WIDTH = 44
_LINES = "─│├└"
_ASCII_LINES = str.maketrans(_LINES, "-|+`")

Cells = list[str]


def shortened(text: str, width: int) -> str:
    """Drop a call's last arguments until it fits."""
    while len(text) > width and ", " in text.removesuffix(", ...)"):
        text = text.removesuffix(", ...)").rpartition(", ")[0] + ", ...)"
    return text


def format_spec(spec: Spec) -> str:
    """A shape, with its dtype unless that is floating."""
    dtype = "" if spec.dtype.is_floating_point else f" {format_dtype(spec.dtype)}"
    return format_shape(spec.shape) + dtype


def cells_of(rows: Sequence[Row], batch: str | None) -> list[Cells]:
    """The text of each cell. A long table collapses repeated inputs and repeated blocks."""
    if len(rows) > _FOLD_ABOVE:
        rows = list(_folded(list(_merged_inputs(rows))))
    table, parents = [], [""]
    for row, branch in zip(rows, _branches(rows), strict=True):
        del parents[row.depth + 1 :]
        name = row.name.removeprefix(f"{parents[-1]}.")
        parents.append(row.name)
        shapes = [format_spec(spec) for spec in row.outputs]
        cells = [
            branch + name,
            shortened(row.kind, _KIND_WIDTH),
            ", ".join(shapes if len(shapes) < 4 else [*shapes[:2], f"{len(shapes) - 2} more"]),
            f"{row.parameters:,}" if row.parameters or "tied" in row.marks else "",
            format_count(row.multiply_adds, batch) if row.multiply_adds != 0 else "",
            format_bytes(size_in_bytes(row.outputs), batch) if row.outputs else "",
            ", ".join(row.marks),
        ]
        table.append([printable(cell) for cell in cells])
    return table


def _merged_inputs(rows: Sequence[Row]) -> Iterator[Row]:
    """Merge consecutive inputs that differ only by name, such as the blocks' caches."""
    for key, run in groupby(rows, lambda row: row.kind == "Input" and repr(row.outputs)):
        first, *rest = run
        if key and len(rest) > 2:
            yield replace(first, marks=(f"and {len(rest)} more like it",))
        else:
            yield from (first, *rest)


def _folded(rows: Sequence[Row]) -> Iterator[Row]:
    starts = [index for index, row in enumerate(rows) if row.depth == rows[0].depth]
    first_like: dict[Any, str] = {}
    for start, stop in zip(starts, [*starts[1:], len(rows)], strict=True):
        head, inside = rows[start], rows[start + 1 : stop]
        key = tuple(
            (r.name.removeprefix(head.name), r.kind, r.parameters, r.marks, repr(r.outputs))
            for r in rows[start:stop]
        )
        if inside and key in first_like:
            yield replace(head, marks=(*head.marks, f"like {first_like[key]}"))
        else:
            first_like[key] = head.name
            yield from (head, *(_folded(inside) if inside else ()))


def _branches(rows: Sequence[Row]) -> list[str]:
    """The tree lines that stand before each name."""
    branches: list[str] = []
    continuing: set[int] = set()  # the depths at which a sibling is still to come
    for row in reversed(rows):
        trunk = "".join("│ " if depth in continuing else "  " for depth in range(1, row.depth))
        twig = "├ " if row.depth in continuing else "└ "
        branches.append(trunk + twig if row.depth else "")
        continuing = {depth for depth in continuing if depth < row.depth} | {row.depth}
    return branches[::-1]


def as_text(table: list[Cells], footer: list[str], encoding: str = "utf-8") -> str:
    """The table, with only characters that `encoding` has."""
    from rich.cells import cell_len

    has_lines = _LINES.encode(encoding, "replace").decode(encoding) == _LINES

    def encodable(text: str) -> str:
        text = text if has_lines else text.translate(_ASCII_LINES)
        return text.encode(encoding, "backslashreplace").decode(encoding)

    table, footer = [list(map(encodable, cells)) for cells in table], list(map(encodable, footer))
    widths = [max(map(cell_len, column)) for column in zip(HEADINGS, *table, strict=True)]

    def line(cells: Cells) -> str:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(cells, widths, strict=True)]
        padded = [gaps[i] + c if i in _NUMERIC else c + gaps[i] for i, c in enumerate(cells)]
        return "  ".join(padded).rstrip()

    lines = [line(cells) for cells in (HEADINGS, *table)]
    rule = encodable("─") * max(map(cell_len, lines))
    return "\n".join([lines[0], rule, *lines[1:], rule, *footer])


def as_html(table: list[Cells], footer: list[str]) -> str:
    def line(cells: Cells, tag: str) -> str:
        parts = []
        for i, cell in enumerate(cells):
            style = f"white-space:pre;text-align:{'right' if i in _NUMERIC else 'left'}"
            parts.append(f'<{tag} style="{style}">{html.escape(cell)}</{tag}>')
        return f"<tr>{''.join(parts)}</tr>"

    body = "\n".join(line(cells, "td") for cells in table)
    notes = html.escape("\n".join(footer))
    # The classes keep notebooks from reading dollar signs in a name as mathematics.
    return (
        '<div class="tex2jax_ignore mathjax_ignore"><table style="font-family:monospace">\n'
        f"<thead>{line(HEADINGS, 'th')}</thead>\n<tbody>{body}</tbody>\n"
        f"</table><pre>{notes}</pre></div>"
    )
