"""A Python file's lines, and where to find the value of each of its statements."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..watcher.source import first_line, parse, read_source


@dataclass(eq=False)
class Statement:
    """A simple statement, or the header of a block, such as a `for` or a `def`.

    Attributes:
        targets: The variables that it assigns, such as `self.state`. For a `def`, its arguments.
        body: For a header, the lines under it. Its targets are set only when one of those is next.
        labelled: Whether to print each variable's name beside its shape.
        returns: Whether it is a `return` or a `yield`.
        bare: Whether it is an expression whose value is not kept, such as `x.squeeze_(0)`.
        conditional: Whether its line can run without it, as in `if c: x = y`.
        suspends: Whether it holds an `await` or a `yield`.
    """

    first: int
    last: int
    targets: list[str] = field(default_factory=list)
    body: range | None = None
    labelled: bool = False
    returns: bool = False
    bare: bool = False
    conditional: bool = False
    suspends: bool = False


class Source:
    """A file as it was when first used. One that cannot be read or parsed has no lines.

    Attributes:
        statements: The simple ones, and the headers that assign, by each of their lines.
        functions: The header of each `def`, by its code's first line and name.
        blocks: Every header, and the lines that it gives the context for.
    """

    def __init__(self, file: str) -> None:
        self.file = file
        self.statements: dict[int, Statement] = {}
        self.functions: dict[tuple[int, str], Statement] = {}
        self.blocks: list[tuple[Statement, range]] = []
        text = read_source(file)
        tree = parse(text)
        self.lines = text.split("\n") if tree.body else []
        for node in ast.walk(tree):
            if isinstance(node, ast.stmt | ast.ExceptHandler) and hasattr(node, "body"):
                self._add_headers(node)
            elif isinstance(node, ast.stmt) and not isinstance(node, ast.Match):
                self._register(self._simple(node))

    def _add_headers(self, node: Any) -> None:
        body = _span(node.body)
        header = Statement(node.lineno, self._header_end(node.body), _names(_targets(node)), body)
        header.labelled = len(header.targets) > 1
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            header.targets, header.labelled = _arguments(node.args), True
            self.functions[first_line(node), node.name] = header
        elif header.targets and header.last not in body:
            self._register(header)
        self.blocks.append((header, range(node.lineno, node.end_lineno + 1)))
        for block in filter(None, [getattr(node, "orelse", ()), getattr(node, "finalbody", ())]):
            line = self._header_end(block)
            if self.lines[line - 1].lstrip().startswith(("else", "finally")):  # and not an elif
                self.blocks.append((Statement(line, line), _span(block)))

    def _header_end(self, block: Sequence[ast.stmt]) -> int:
        """The line with the colon that opens `block`."""
        start = first_line(block[0])
        if self._before(block[0]):
            return start
        above = range(start - 1, 0, -1)
        return next(n for n in above if self.lines[n - 1].lstrip()[:1] not in ("", "#"))

    def _simple(self, node: ast.stmt) -> Statement:
        targets = _targets(node)
        statement = Statement(node.lineno, node.end_lineno or node.lineno, _names(targets))
        statement.labelled = any(
            isinstance(t, ast.Subscript | ast.Tuple | ast.List) for t in targets
        )
        yields = isinstance(node, ast.Expr) and isinstance(node.value, ast.Yield)
        statement.returns = yields or isinstance(node, ast.Return)
        statement.bare = isinstance(node, ast.Expr) and not yields
        statement.conditional = self._before(node).endswith(":")
        statement.suspends = any(
            isinstance(each, ast.Await | ast.Yield | ast.YieldFrom) for each in ast.walk(node)
        )
        return statement

    def _register(self, new: Statement) -> None:
        if old := self.statements.get(new.first):  # Python traces `a = f(); b = g()` as one line
            old.last, old.targets = new.last, list(dict.fromkeys(old.targets + new.targets))
            old.labelled, old.returns = True, old.returns or new.returns
            old.bare = not old.targets and (old.bare or new.bare)
        self.statements.update(dict.fromkeys(range(new.first, new.last + 1), old or new))

    def _before(self, node: ast.stmt) -> str:
        """The code before `node` on its line."""
        return self.lines[node.lineno - 1].encode()[: node.col_offset].decode().strip()


def _span(block: Sequence[ast.stmt]) -> range:
    return range(first_line(block[0]), (block[-1].end_lineno or 0) + 1)


def _arguments(arguments: ast.arguments) -> list[str]:
    positional = [*arguments.posonlyargs, *arguments.args, arguments.vararg]
    every = [*positional, *arguments.kwonlyargs, arguments.kwarg]
    return [each.arg for each in every if each and each.arg != "self"]


def _targets(node: ast.stmt) -> list[ast.expr]:
    match node:
        case ast.Assign():
            return node.targets[-1:]
        case ast.AnnAssign(value=None):
            return []
        case ast.AnnAssign() | ast.AugAssign() | ast.For() | ast.AsyncFor():
            return [node.target]
        case ast.With() | ast.AsyncWith():
            return [item.optional_vars for item in node.items if item.optional_vars]
    return []


def _names(targets: list[ast.expr]) -> list[str]:
    return list(dict.fromkeys(name for target in targets for name in _variables(target)))


def _variables(target: ast.expr) -> Iterator[str]:
    """The variables in a target. Assigning to `x[i]` changes `x`."""
    if isinstance(target, ast.Tuple | ast.List):
        yield from _names(target.elts)
    elif isinstance(target, ast.Starred | ast.Subscript):
        yield from _variables(target.value)
    elif (name := ast.unparse(target)) != "_" and all(map(str.isidentifier, name.split("."))):
        yield name
