"""Prints a listing for the terminal, or as one HTML page."""

from __future__ import annotations

import html
import keyword
import tokenize
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from importlib.resources import files as package_files

from ...shapes.errors import printable
from ..watcher.explain import name_of
from .listing import File, Row, as_words
from .values import Pieces

_COLOURS = 6  # the classes `axis0` to `axis5` in page.css
_PAGE = """\
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>Shapes of {title}</title>
<style>
{style}</style>
<header>
<h1>Shapes of <code>{title}</code></h1>
<p class="sizes">{sizes}</p>
</header>
<ul class="remarks">{remarks}</ul>
{sections}
</html>
"""


def as_text(files: Sequence[File], sizes: Mapping[str, str]) -> str:
    """Each file's name, and its lines with their shapes as comments."""
    lines = []
    for file in files:
        width = len(str(file.rows[-1].number))
        lines.append(file.name)
        for row in file.rows:
            code = row.code.expandtabs().rstrip()
            remarks = [*map(as_words, row.shapes), *[f"raised {row.raised}"] * bool(row.raised)]
            comment = f"  # {' | '.join(remarks)}" if remarks else ""
            lines.append(f"{row.number:{width}}  {code}{comment}")
            indent = " " * (width + 2 + len(code) - len(code.lstrip()))
            lines += [f"{indent}^ [{f.rule}] {f.message.splitlines()[0]}" for f in row.findings]
        lines.append("")
    lines += [", ".join(f"{name} = {size}" for name, size in sizes.items())] * bool(sizes)
    return "".join(f"{printable(line)}\n" for line in lines)


def as_html(
    title: str, files: Sequence[File], sizes: Mapping[str, str], remarks: Iterable[str]
) -> str:
    """One page that runs no script and loads nothing."""
    colours = {name: f"axis axis{i % _COLOURS}" for i, name in enumerate(sizes)}
    links = [
        f'<a href="#f{i}-{row.number}">{_escape(f"{file.name}:{row.number} [{each.rule}]")}</a>'
        for i, file in enumerate(files)
        for row in file.rows
        for each in row.findings
    ]
    verdict, *others = (_escape(remark.removeprefix("ranvier: ")) for remark in remarks)
    return _PAGE.format(
        title=_escape(title),
        style=package_files(__package__).joinpath("page.css").read_text(encoding="utf-8"),
        sizes=" ".join(
            f"<span>{_span(colours[name], name)} = {size}</span>" for name, size in sizes.items()
        ),
        remarks="".join(f"<li>{each}" for each in [" ".join([verdict, *links]), *others]),
        sections="\n".join(_section(f"f{i}", file, colours) for i, file in enumerate(files)),
    )


def _section(anchor: str, file: File, colours: Mapping[str, str]) -> str:
    tokens = _tokens(file.lines)
    parts = [f"<section>\n<h2>{_escape(file.name)}</h2>\n<table>"]
    for above, row in zip([file.rows[0], *file.rows], file.rows, strict=False):
        kinds = {"gap": row.number > above.number + 1, "marked": row.findings or row.raised}
        parts.append(
            f'<tr id="{anchor}-{row.number}" class="{" ".join(k for k in kinds if kinds[k])}">'
            f'<th>{row.number}<td class="code">{"".join(_highlighted(row, tokens[row.number]))}'
            f'<td class="shapes">{"".join(_shapes(each, colours) for each in row.shapes)}'
            + (_span("raised", f"raised {row.raised}") if row.raised else "")
        )
        for finding in row.findings:
            message = "\n".join(_escape(line.strip()) for line in finding.message.split("\n"))
            rule = _span("rule", finding.rule)
            parts.append(f'<tr class="finding"><th><td colspan="2"><p>{rule} {message}</p>')
    return "\n".join([*parts, "</table>\n</section>"])


def _shapes(pieces: Pieces, colours: Mapping[str, str]) -> str:
    parts = []
    for piece in pieces:
        if not isinstance(piece, str) and (name := name_of(piece)):
            factors = (_span(colours.get(each, ""), each) for each in name.split("*"))
            parts.append("*".join(factors))
        else:
            parts.append(_escape(as_words([piece])))
    return f"<div>{''.join(parts)}</div>"


def _tokens(lines: Sequence[str]) -> Mapping[int, list[tuple[int, int, str]]]:
    """For each line, the start, the end and the style of each token that has a colour."""
    found = defaultdict(list)
    for token in tokenize.generate_tokens((f"{line}\n" for line in lines).__next__):
        style = tokenize.tok_name[token.type].lower()
        style = "keyword" if keyword.iskeyword(token.string) and style == "name" else style
        if style in ("keyword", "comment", "string", "number"):
            (first, start), (last, stop) = token.start, token.end
            for n in range(first, last + 1):
                end = stop if n == last else len(lines[n - 1])
                found[n].append((start if n == first else 0, end, style))
    return found


def _highlighted(row: Row, tokens: Iterable[tuple[int, int, str]]) -> Iterator[str]:
    done = 0
    for start, stop, style in tokens:
        yield _escape(row.code[done:start]) + _span(style, row.code[start:stop])
        done = stop
    yield _escape(row.code[done:])


def _span(style: str, text: str) -> str:
    return f'<span class="{style}">{_escape(text)}</span>'


def _escape(text: str) -> str:
    return html.escape(printable(text.expandtabs(4)))
