"""The Python expressions in jaxtyping's annotations, compiled once into functions."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


class Expression(NamedTuple):
    """`function` takes a value for each of `names`. Unlike `eval`, `torch.compile` traces it."""

    text: str
    names: tuple[str, ...]
    function: Callable[..., Any]

    def evaluate(self, values: Sequence[Any]) -> Any:
        """The result, or the error, which matters only if an array is checked against it."""
        try:
            return self.function(*values)
        except Exception as error:
            return error


def compiled(text: str) -> Expression:
    """Make a function of every name in `text`, apart from the built-in functions that it calls.

    Raises:
        SyntaxError: If `text` is not one expression.
    """
    tree = ast.parse(text.strip(), mode="eval")
    called = [node.func for node in ast.walk(tree) if isinstance(node, ast.Call)]
    names = dict.fromkeys(
        node.id
        for node in ast.walk(tree)
        if isinstance(node, ast.Name) and not (node in called and hasattr(builtins, node.id))
    )
    function = eval(f"lambda {', '.join(names)}: ({ast.unparse(tree)})", globals())
    return Expression(text, tuple(names), function)
