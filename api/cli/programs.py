"""The commands that run a program under the watcher."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from ..debug.line_shapes.formats import as_html, as_text
from ..debug.line_shapes.tracer import Tracer
from ..debug.watcher.checks import RULES
from ..debug.watcher.context import Watcher, omissions
from ..debug.watcher.findings import Report
from ..debug.watcher.script import run_watched
from ..shapes.errors import printable

# A wrapper that a program puts around `sys.stdout` would close the stream if it were collected.
_program_streams: list[TextIO] = []


def declare_debug(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run an unmodified program, explain the operation that fails, and report the mistakes "
        "that raise nothing. Exits with the program's own status."
    )
    parser.add_argument(
        "--strict",
        action="store_true",
        help="exit with 1 if anything is found, or if no torch call is seen",
    )
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the findings as JSON; the program's own output goes to standard error",
    )
    _declare_program(parser)
    parser.set_defaults(run=_debug, parser=parser)


def _debug(options: argparse.Namespace) -> int:
    target, *arguments = _program(options)
    watcher = Watcher(_report(options, quiet=options.json), nan=options.nan)
    with _program_prints_to(sys.stderr) if options.json else contextlib.nullcontext():
        status = run_watched(watcher, target, arguments, module=options.module)
    findings = watcher.findings
    if options.json:
        print(json.dumps([dataclasses.asdict(finding) for finding in findings], indent=2))
    print(*_closing_lines(watcher), sep="\n", file=sys.stderr)
    return status or int(options.strict and bool(findings or not watcher.calls))


def declare_shapes(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run an unmodified program, then print each line that made tensors, with their shapes. "
        "Exits with the program's own status."
    )
    parser.add_argument(
        "--html",
        type=_page_path,
        metavar="PAGE.html",
        help="also write one self-contained page, with the findings beside their lines",
    )
    parser.add_argument(
        "--library",
        action="append",
        default=[],
        metavar="MODULE",
        help="also list an installed package or module, such as transformers; may be repeated",
    )
    _declare_program(parser)
    parser.set_defaults(run=_shapes, parser=parser)


def _shapes(options: argparse.Namespace) -> int:
    target, *arguments = _program(options)
    package = target.partition(".")[0]
    own = [package] if options.module and package not in sys.stdlib_module_names else []
    tracer = Tracer(_report(options, quiet=False), [*own, *options.library], nan=options.nan)
    with _program_prints_to(sys.stdout):
        status = run_watched(tracer.running(), target, arguments, module=options.module)

    files, sizes = tracer.listing.files(tracer.watcher.findings), tracer.listing.sizes()
    closing = _closing_lines(tracer.watcher)
    for library in options.library:
        if not tracer.has_listed(library):
            closing.append(printable(f"ranvier: no line of {library} made a tensor"))
    if options.html:  # first, since a pager that is closed early ends the command
        options.html.parent.mkdir(parents=True, exist_ok=True)
        options.html.write_text(as_html(target, files, sizes, closing), encoding="utf-8")
        closing.append(printable(f"ranvier: wrote {options.html}"))
    encoding = sys.stdout.encoding or "utf-8"
    text = as_text(files, sizes).encode(encoding, "backslashreplace").decode(encoding)
    print(text, end="", flush=True)
    print(*closing, sep="\n", file=sys.stderr)
    return status


def _page_path(text: str) -> Path:
    """Refuse now what would fail after a long run, or would overwrite the script."""
    path = Path(text).absolute()  # the program may change the working directory
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise argparse.ArgumentTypeError(f"expected the name of an .html file, not {text!r}")
    nearest = next(each for each in (path, *path.parents) if each.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == path or nearest.is_dir()):
        raise argparse.ArgumentTypeError(f"cannot write to {text!r}")
    return path


def _declare_program(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [arguments ...]"
    parser.add_argument("--nan", action="store_true", help="name the first operation to make a NaN")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE",
        help=f"silence a rule; may be repeated. The rules: {', '.join(sorted(RULES))}",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")


def _program(options: argparse.Namespace) -> list[str]:
    program: list[str] = options.program[options.program[:1] == ["--"] :]
    if not program:
        options.parser.error("name a script, or a module after -m")
    if not options.module and not os.path.exists(program[0]):
        options.parser.error(f"cannot open {program[0]!r}: there is no such file")
    return program


def _report(options: argparse.Namespace, *, quiet: bool) -> Report:
    parser: argparse.ArgumentParser = options.parser
    try:
        return Report([rule for rules in options.ignore for rule in rules.split(",")], quiet=quiet)
    except ValueError as error:
        parser.error(str(error))


@contextlib.contextmanager
def _program_prints_to(stream: TextIO) -> Iterator[None]:
    """Afterwards the command has its standard output back, whatever the program put there."""
    with contextlib.redirect_stdout(stream):
        yield
        _program_streams.append(sys.stdout)
        with contextlib.suppress(AttributeError, ValueError):  # it is None, or closed
            sys.stdout.flush()


def _closing_lines(watcher: Watcher) -> list[str]:
    """How much was found, and what was not looked at."""
    count = len(watcher.findings)
    found = f"{count or 'no'} finding{'s' * (count != 1)}"
    verdict = found if count or watcher.calls else "saw no torch call, so nothing was checked"
    return [f"ranvier: {verdict}", *omissions(watcher).values()]
