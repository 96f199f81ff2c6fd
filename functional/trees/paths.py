"""Reading and replacing leaves by path, for callers that have no use for a `Structure`.

Plain dicts, which hold most parameters, are walked directly. The compiler traces every line of a
walk, so that shortens compilation as well as running.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .nodes import COMMON_LEAVES, LONG_PATH, Path, refuse_cycle, split


def leaves_by_path(tree: Any) -> dict[Path, Any]:
    """The leaves by path, as `deep_flatten` returns them."""
    leaves: dict[Path, Any] = {}
    if tree is not None:
        _collect(tree, leaves, (), tree)
    return leaves


def map_with_paths(fn: Callable[[Path, Any], Any], tree: Any) -> Any:
    """Make a container like `tree` that holds `fn(path, leaf)` for each leaf."""
    return None if tree is None else _map(fn, tree, (), tree)


def with_leaves(tree: Any, leaves: Mapping[Path, Any]) -> Any:
    """Make a container like `tree`, with the leaves at these paths replaced."""
    return map_with_paths(lambda path, leaf: leaves.get(path, leaf), tree)


def _collect(tree: Any, leaves: dict[Path, Any], path: Path, root: Any) -> None:
    items: Iterable[tuple[Any, Any]]
    if type(tree) is dict:
        items = tree.items()
    elif (parts := split(tree)) is not None:
        items = zip(parts[0].keys, parts[1], strict=True)
    else:
        leaves[path] = tree
        return
    if len(path) > LONG_PATH:
        refuse_cycle(root, path)
    for key, child in items:
        if type(child) in COMMON_LEAVES:
            leaves[(*path, key)] = child
        elif child is not None:
            _collect(child, leaves, (*path, key), root)


def _map(fn: Callable[[Path, Any], Any], tree: Any, path: Path, root: Any) -> Any:
    if len(path) > LONG_PATH:
        refuse_cycle(root, path)
    if type(tree) is dict:
        mapped = {}
        for key, child in tree.items():
            if type(child) in COMMON_LEAVES:
                mapped[key] = fn((*path, key), child)
            else:
                mapped[key] = None if child is None else _map(fn, child, (*path, key), root)
        return mapped
    parts = split(tree)
    if parts is None:
        return fn(path, tree)
    node, children = parts
    rows = zip(node.keys, children, strict=True)
    return node.build([_map(fn, child, (*path, key), root) for key, child in rows])
