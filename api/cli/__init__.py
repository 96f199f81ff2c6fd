"""The `ranvier` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from .. import __version__
from .models import declare_diagnose, declare_summary
from .programs import declare_debug, declare_shapes

_COMMANDS = {
    "debug": (declare_debug, "run a program and report its shape mistakes"),
    "shapes": (declare_shapes, "run a program and print its lines with their shapes"),
    "diagnose": (declare_diagnose, "test a model for leaks between samples or positions"),
    "summary": (declare_summary, "print a model's layers, shapes, parameters and multiply-adds"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    parser = argparse.ArgumentParser(prog="ranvier", description="Find shape mistakes in PyTorch.")
    parser.add_argument("--version", action="version", version=f"ranvier {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="command")
    for name, (declare, purpose) in _COMMANDS.items():
        declare(commands.add_parser(name, help=purpose))
    options, rest = parser.parse_known_args(argv)
    if rest and ("patterns" not in options or any(each.startswith("-") for each in rest)):
        options.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:  # argparse leaves over the patterns that follow an option
        options.patterns = [*options.patterns, *rest]
    before = sys.argv, sys.path[:], sys.modules["__main__"]
    try:
        status: int = options.run(options)
    finally:
        if argv is not None:  # called from a program, which goes on
            sys.argv, sys.path[:], sys.modules["__main__"] = before
    return status
