"""The commands that load a model by name."""

from __future__ import annotations

import argparse
import importlib
import os
import re
import sys
import traceback
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any, NoReturn

from torch import nn

from ..debug.diagnosis.diagnose import diagnose
from ..debug.summaries.summary import summary
from ..graph.inputs import Input
from ..graph.model import Model
from ..shapes.callsite import user_site
from ..shapes.errors import unknown_name
from ..shapes.signatures import signature_of


def declare_summary(parser: argparse.ArgumentParser) -> None:
    parser.description = "Print a model's summary. The exit status is 1 if the model fails."
    _declare_model(parser)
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


def declare_diagnose(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Run a model on altered inputs, to find samples that mix, padding that leaks and "
        "positions that see the future. The exit status is 1 unless it is checked and passes."
    )
    _declare_model(parser)
    parser.add_argument(
        "--keyword",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "PATTERN"),
        help="an input that is passed by keyword; may be repeated",
    )
    parser.add_argument(
        "--causal",
        nargs="?",
        const=0,
        type=_position_or_name,
        metavar="INPUT",
        help="the position or name of the input that is causal; the first if none is given",
    )
    parser.add_argument(
        "--mask",
        type=_position_or_name,
        metavar="INPUT",
        help="the position or name of the padding mask",
    )
    parser.add_argument("--batch-dim", type=int, metavar="N", help="the first input's batch axis")
    parser.set_defaults(run=_diagnose, parser=parser)


def _diagnose(options: argparse.Namespace) -> int:
    module = _load(options.model, options.parser.error)
    if not (options.patterns or options.keyword or isinstance(module, Model)):
        options.parser.error('the model needs an input: give its pattern, as in "batch 3 224 224"')
    try:
        diagnosis = diagnose(
            module,
            *options.patterns,
            kwargs={name: Input(pattern) for name, pattern in options.keyword},
            causal=options.causal,
            mask=options.mask,
            batch_dim=options.batch_dim,
        )
    except Exception as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        is_models = any(frame.f_locals.get("self") is module for frame in frames)
        if isinstance(error, TypeError | ValueError) and not is_models:
            options.parser.error(_as_options(str(error).removeprefix("diagnose: ")))
        print(_without_launcher(traceback.format_exc(), options.model), end="", file=sys.stderr)
        return 1
    diagnosis.skipped = {rule: _as_options(why) for rule, why in diagnosis.skipped.items()}
    text = re.sub(r" batch_dim= ?", " --batch-dim ", repr(diagnosis))
    print(_without_launcher(text, options.model))
    return int(bool(diagnosis) or not set(diagnosis.passed) - {"size-coincidence"})


def _position_or_name(text: str) -> int | str:
    if not (text.isdecimal() or text.isidentifier()):
        raise argparse.ArgumentTypeError(
            f"expected an input's position or name, not {text!r}; put it after the patterns"
        )
    return int(text) if text.isdecimal() else text


def _as_options(message: str) -> str:
    """Write `diagnose`'s keyword `mask=` as the command's `--mask`."""
    return re.sub(r"\b(causal|mask)= ?", r"--\1 ", message)


def _without_launcher(text: str, model: str) -> str:
    """An `nn.Sequential`'s layers have no line but this command's, so name the model instead."""
    launcher = user_site()
    return text.replace(f"{launcher.file}:{launcher.line}", model).replace(str(launcher), model)


def _declare_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        help="package.module:name or file.py:name, of a module or of a class or function that "
        "makes one without arguments",
    )
    parser.add_argument(
        "patterns", nargs="*", help='one for each input, such as "batch seq: int64"'
    )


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
