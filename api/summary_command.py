"""`ranvier summary package.module:model "batch 3 224 224"`."""

from __future__ import annotations

import argparse
import functools
import importlib
import os
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

from torch import nn

from .debug.summaries.summary import summary
from .shapes.errors import unknown_name
from .shapes.signatures import signature_of


class _UsageError(Exception):
    """A mistake in the command, as opposed to one in the code that it imports."""


def add_to(subparsers: Any) -> None:
    """Add the subcommand. Its `run(options)` default returns the exit status."""
    parser = subparsers.add_parser(
        "summary",
        help="print a model's layers, shapes, parameters and multiply-adds",
        description="Print a model's summary. The exit status is 1 if the model fails.",
    )
    parser.add_argument(
        "model",
        help="package.module:name or file.py:name, of a module or of a class or function that "
        "makes one without arguments",
    )
    parser.add_argument(
        "patterns", nargs="*", help='one for each input, such as "batch seq: int64"'
    )
    parser.add_argument("--depth", type=int, help="how many levels of nested modules to list")
    parser.set_defaults(run=functools.partial(_run, parser))


def _run(parser: argparse.ArgumentParser, options: argparse.Namespace) -> int:
    try:
        module = _load(options.model)
    except _UsageError as error:
        parser.error(str(error))
    try:
        table = summary(module, *options.patterns, depth=options.depth)
    except (TypeError, ValueError) as error:
        parser.error(str(error))
    print(table)
    return 0 if table.error is None else 1


def _load(reference: str) -> nn.Module:
    source, _, path = reference.rpartition(":")
    if not source or not path:
        raise _UsageError(f"expected package.module:name or file.py:name, not {reference!r}")
    found = _import(source)
    for name in path.split("."):
        if not hasattr(found, name):
            known = [other for other in dir(found) if not other.startswith("_")]
            raise _UsageError(f"in {source}: {unknown_name('name', name, known)}")
        found = getattr(found, name)
    if callable(found) and not isinstance(found, nn.Module):
        try:
            signature_of(found).bind()
        except TypeError as error:
            raise _UsageError(f"cannot call {path} without arguments: {error}") from None
        found = found()
    if not isinstance(found, nn.Module):
        raise _UsageError(f"{reference} gives a {type(found).__name__}, not an nn.Module")
    return found


def _import(source: str) -> Any:
    """Import as `python file.py` or `python -m package.module` would, but not as `__main__`."""
    if source.endswith(".py"):
        if not os.path.isfile(source):
            raise _UsageError(f"there is no file {source}")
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
        raise _UsageError(f"there is no module {source}") from None
