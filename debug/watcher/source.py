"""What the watcher reads from a program's source text."""

from __future__ import annotations

import ast
import functools
import io
import linecache
import sysconfig
import tokenize
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePath

from ...shapes.callsite import Site

Function = ast.FunctionDef | ast.AsyncFunctionDef

_PYTHONS = sysconfig.get_path("stdlib")
_TAKE_SIZES = frozenset({"view", "reshape", "unflatten"})


@functools.cache
def is_installed(file: str) -> bool:
    """Whether `file` belongs to Python or to an installed package, rather than to the user."""
    path = PurePath(file)
    in_package = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return in_package or file.startswith("<frozen") or path.is_relative_to(_PYTHONS)


def text_of(file: str) -> str:
    """The source of a file or of a notebook's cell. It is empty if there is none."""
    return "".join(linecache.getlines(file)) or _refused_by_linecache(file)


def read_source(file: str) -> str:
    """Decode a file as `import` does, which allows bytes that are not UTF-8 in a comment."""
    try:
        data = Path(file).read_bytes()
        readable = io.BytesIO(data.decode(errors="replace").encode())
        encoding, _ = tokenize.detect_encoding(readable.readline)
    except (OSError, SyntaxError, ValueError):
        return ""
    return io.TextIOWrapper(io.BytesIO(data), encoding, errors="replace").read()


_refused_by_linecache = functools.lru_cache(maxsize=8)(read_source)


def parse(text: str) -> ast.Module:
    """The syntax tree. It is empty for text that is not Python, such as a half-edited file."""
    try:
        with warnings.catch_warnings(action="ignore"):  # Python gave them when it read the file
            return ast.parse(text)
    except (SyntaxError, ValueError, RecursionError):
        return ast.parse("")


def first_line(node: ast.stmt) -> int:
    """The line on which a statement starts, with its decorators."""
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def nodes_at(place: Site) -> Iterator[ast.stmt]:
    """The statements that cover a line, outermost first."""
    for node in _statements(text_of(place.file)):
        if first_line(node) <= place.line <= (node.end_lineno or node.lineno):
            yield node


def statement_at(place: Site) -> ast.stmt | None:
    """The simple statement that covers a line."""
    simple = (n for n in nodes_at(place) if not hasattr(n, "body") and not hasattr(n, "cases"))
    return next(simple, None)


def function_at(place: Site) -> Function | None:
    """The innermost function whose definition covers a line."""
    functions = [node for node in nodes_at(place) if isinstance(node, Function)]
    return functions[-1] if functions else None


def in_one_function(first: Site | None, second: Site | None) -> bool:
    """Whether two lines are in the same function, or at the top level of the same file."""
    if not (first and second and first.file == second.file):
        return False
    return function_at(first) is function_at(second)


def assignments(node: ast.AST, name: str) -> list[int]:
    """The lines inside `node` that assign to a variable."""
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == name)
    return sorted(each.lineno for each in names if isinstance(each.ctx, ast.Store))


def last_assignment(name: str, before: Site) -> Site | None:
    """The last line above `before`, in the same function, that assigns to a variable."""
    function, statement = function_at(before), statement_at(before)
    start = statement.lineno if statement else before.line
    lines = [line for line in assignments(function, name) if line < start] if function else []
    return Site(before.file, lines[-1]) if lines else None


def variables_at(place: Site) -> list[str]:
    """The variables in the statement that covers a line."""
    return [node.id for node in _inside(place) if isinstance(node, ast.Name)]


def sizes_written_for(place: Site) -> str | None:
    """The variable in a statement's `x.view(shape)` or `x.view(*shape)`."""
    for node in _inside(place):
        match node:
            case ast.Call(
                ast.Attribute(attr=method), [ast.Name(name) | ast.Starred(ast.Name(name))]
            ) if method in _TAKE_SIZES:
                return name
    return None


def _inside(place: Site) -> Iterable[ast.AST]:
    statement = statement_at(place)
    return ast.walk(statement) if statement else ()


@functools.lru_cache(maxsize=8)
def _statements(text: str) -> list[ast.stmt]:
    return [node for node in ast.walk(parse(text)) if isinstance(node, ast.stmt)]
