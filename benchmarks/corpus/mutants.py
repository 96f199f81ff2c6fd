"""Draws mistakes among the lines that the models run, and plants them in memory."""

import ast
import contextlib
import functools
import gc
import random
import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from .edits import edits
from .models import SETTINGS, Case


class Mutant(NamedTuple):
    """A modeling file with `text` in place of one line of a `statement`."""

    kind: str
    file: str
    line: int
    text: str
    statement: range


def sample(names: list[str], seed: int, limit: int) -> list[tuple[str, Mutant, FunctionType]]:
    """Mutants of each kind in turn, with their model and function. No line is used twice."""
    pools: dict[str, list[tuple[str, Mutant, CodeType]]] = defaultdict(list)
    for name in names:
        codes = _executed(name, seed)
        for file in sorted({file for file, _ in codes}):
            for mutant in (each for each in _mutants(file) if (file, each.line) in codes):
                pools[mutant.kind].append((name, mutant, codes[file, mutant.line]))
    functions = {each.__code__: each for each in gc.get_objects() if type(each) is FunctionType}
    rng, seen, ranked = random.Random(seed), set(), []
    for _, pool in sorted(pools.items()):
        rng.shuffle(pool)
        count = 0
        for name, mutant, code in pool:
            if mutant.text.strip() not in seen:
                seen.add(mutant.text.strip())
                ranked += [(count, name, mutant, functions[code])] if code in functions else []
                count += 1
    return [each[1:] for each in sorted(ranked, key=lambda each: each[0])[:limit]]


@contextlib.contextmanager
def planted(mutant: Mutant, function: FunctionType) -> Iterator[None]:
    """Compile the mutated file, and lend `function` its mutated code."""
    lines, old = list(_lines(mutant.file)), function.__code__
    lines[mutant.line - 1] = mutant.text
    codes = [compile("\n".join(lines), mutant.file, "exec")]
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        if (code.co_qualname, code.co_firstlineno) == (old.co_qualname, old.co_firstlineno):
            function.__code__ = code
    try:
        yield
    finally:
        function.__code__ = old


@functools.cache
def _lines(file: str) -> list[str]:
    return Path(file).read_text(encoding="utf-8").split("\n")


@functools.cache
def _mutants(file: str) -> list[Mutant]:
    found = []
    for statement in ast.walk(ast.parse("\n".join(_lines(file)))):
        if isinstance(statement, ast.Assign | ast.AugAssign | ast.Return):
            span = range(statement.lineno, (statement.end_lineno or statement.lineno) + 1)
            for kind, node, new in (edit for each in ast.walk(statement) for edit in edits(each)):
                if node.lineno == node.end_lineno:
                    old = _lines(file)[node.lineno - 1].encode()  # columns count bytes
                    text = old[: node.col_offset] + new.encode() + old[node.end_col_offset :]
                    found.append(Mutant(kind, file, node.lineno, text.decode(), span))
    return found


def _executed(name: str, seed: int) -> dict[tuple[str, int], CodeType]:
    """The code object of each line of a modeling file that building and running a model runs."""
    codes = {}

    def trace(frame: FrameType, event: str, _: Any) -> Any:
        file = frame.f_code.co_filename
        if event == "line":
            codes[file, frame.f_lineno] = frame.f_code
        return trace if re.search(r"models.\w+.modeling_(?!auto)\w+\.py$", file) else None

    Case(name, SETTINGS["distinct"], seed)  # so that imports are not traced
    sys.settrace(trace)
    try:
        Case(name, SETTINGS["distinct"], seed).step()
    finally:
        sys.settrace(None)
    return codes
