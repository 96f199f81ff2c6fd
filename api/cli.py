"""The commands `ranvier debug` and `ranvier summary`."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import importlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from . import __version__
from .debug.summaries.summary import summary
from .debug.watcher import watch
from .debug.watcher.checks import RULES
from .debug.watcher.script import run_watched
from .shapes.errors import unknown_name
from .shapes.signatures import signature_of


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(prog="ranvier", description="Find shape mistakes in PyTorch.")
    parser.add_argument("--version", action="version", version=f"ranvier {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="command")
    _declare_debug(commands.add_parser("debug", help="run a program and report its shape mistakes"))
    contents = "layers, shapes, parameters and multiply-adds"
    _declare_summary(commands.add_parser("summary", help=f"print a model's {contents}"))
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


def _declare_summary(parser: argparse.ArgumentParser) -> None:
    parser.description = "Print a model's summary. The exit status is 1 if the model fails."
    parser.add_argument(
        "model",
        help="package.module:name or file.py:name, of a module or of a class or function that "
        "makes one without arguments",
    )
    parser.add_argument(
        "patterns", nargs="*", help='one for each input, such as "batch seq: int64"'
    )
    parser.add_argument("--depth", type=int, help="how many levels of nested modules to list")
    parser.set_defaults(run=_summary, parser=parser)


def _summary(options: argparse.Namespace) -> int:
    module = _load(options.model, options.parser.error)
    try:
        table = summary(module, *options.patterns, depth=options.depth)
    except (TypeError, ValueError) as error:
        options.parser.error(str(error))
    print(table)
    return 0 if table.error is None else 1


def _load(reference: str, fail: Callable[[str], NoReturn]) -> nn.Module:
    """`fail` reports a mistake in the command. Errors in the imported code are left to raise."""
    source, _, path = reference.rpartition(":")
    if not source or not path:
        fail(f"expected package.module:name or file.py:name, not {reference!r}")
    found = _import(source, fail)
    for name in path.split("."):
        if not hasattr(found, name):
            known = [other for other in dir(found) if not other.startswith("_")]
            fail(f"in {source}: {unknown_name('name', name, known)}")
        found = getattr(found, name)
    if callable(found) and not isinstance(found, nn.Module):
        try:
            signature_of(found).bind()
        except TypeError as error:
            fail(f"cannot call {path} without arguments: {error}")
        found = found()
    if not isinstance(found, nn.Module):
        fail(f"{reference} gives a {type(found).__name__}, not an nn.Module")
    return found


def _import(source: str, fail: Callable[[str], NoReturn]) -> Any:
    """Import as `python file.py` or `python -m package.module` would, but not as `__main__`."""
    if source.endswith(".py"):
        if not os.path.isfile(source):
            fail(f"there is no file {source}")
        folder, file = os.path.split(os.path.abspath(source))
        sys.path.insert(0, folder)
        name = file.removesuffix(".py")
        module = ModuleType(name)
        module.__file__ = os.path.join(folder, file)
        sys.modules.setdefault(name, module)  # dataclasses and pickle look for it there
        SourceFileLoader(name, source).exec_module(module)
        return module
    sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(source)
    except ModuleNotFoundError as error:
        if not f"{source}.".startswith(f"{error.name}."):
            raise
        fail(f"there is no module {source}")
