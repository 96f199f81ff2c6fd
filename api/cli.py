"""The `ranvier` command."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Sequence

from . import __version__, summary_command
from .debug.watcher import watch
from .debug.watcher.checks import RULES
from .debug.watcher.script import run_watched


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(prog="ranvier", description="Find shape mistakes in PyTorch.")
    parser.add_argument("--version", action="version", version=f"ranvier {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="command")
    _declare_debug(commands.add_parser("debug", help="run a program and report its shape mistakes"))
    summary_command.add_to(commands)
    options = parser.parse_args(argv)
    status: int = options.run(options)
    return status


def _declare_debug(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ranvier debug [options] (script.py | -m module) [arguments ...]"
    parser.description = (
        "Run an unmodified program, explain the operation that fails, and report the mistakes "
        "that raise nothing. Exits with the program's own status."
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, as python -m")
    parser.add_argument("--strict", action="store_true", help="exit with 1 if anything is found")
    parser.add_argument(
        "--json",
        action="store_true",
        help="print the findings as JSON; the program's own output goes to standard error",
    )
    parser.add_argument("--nan", action="store_true", help="name the first operation to make a NaN")
    parser.add_argument(
        "--ignore",
        action="append",
        default=[],
        metavar="RULE",
        help=f"silence a rule; may be repeated. The rules: {', '.join(sorted(RULES))}",
    )
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(run=_debug, parser=parser)


def _debug(options: argparse.Namespace) -> int:
    program = options.program[options.program[:1] == ["--"] :]
    if not program:
        options.parser.error("name a script, or a module after -m")
    target, *arguments = program
    if not options.module and not os.path.exists(target):
        options.parser.error(f"cannot open {target!r}: there is no such file")
    ignore = [rule for rules in options.ignore for rule in rules.split(",")]
    try:
        watcher = watch(ignore=ignore, nan=options.nan, quiet=options.json)
    except ValueError as error:
        options.parser.error(str(error))

    with contextlib.redirect_stdout(sys.stderr) if options.json else contextlib.nullcontext():
        status = run_watched(watcher, target, arguments, module=options.module)
    findings = watcher.findings
    if options.json:
        print(json.dumps([dataclasses.asdict(finding) for finding in findings], indent=2))
    else:
        plural = "s" * (len(findings) != 1)
        print(f"ranvier: {len(findings) or 'no'} finding{plural}", file=sys.stderr)
    if watcher.faults:
        print("ranvier: the watcher skipped operations that it could not follow", file=sys.stderr)
    return status or int(options.strict and bool(findings))
