"""Finds the state that a module keeps in its attributes, and in the objects that they hold."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch import nn

from ....graph.module_state import ShallowSnapshot

_BOOKKEEPING = frozenset(vars(nn.Module()))
_NOT_THE_USERS = {*sys.stdlib_module_names, "numpy", "ranvier", "torch"}
_DEPTH = 4


def attributes(root: nn.Module) -> dict[str, Any]:
    """By path, each module's weights and attributes, with a container's items in its place."""
    return {path: value for path, value in _walk(root) if _container(value) is None}


def restoring_attributes(root: nn.Module) -> ShallowSnapshot:
    """Undo a `with` block's changes inside the containers and objects that the modules hold."""
    containers = (_container(value) for _, value in _walk(root))
    return ShallowSnapshot(container for container in containers if container is not None)


def _walk(root: nn.Module) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()

    def visit(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        items = _container(value)
        if items is None:
            yield path, value
        elif id(items) not in seen and depth < _DEPTH:
            seen.add(id(items))
            yield path, value
            for key, item in list(items.items() if isinstance(items, dict) else enumerate(items)):
                label = f"[{key!r}]" if items is value else f".{key}"
                yield from visit(path + label, item, depth + 1)

    for path, module in root.named_modules():
        own = {name: value for name, value in vars(module).items() if name not in _BOOKKEEPING}
        for name, value in (own | module._parameters | module._buffers).items():
            yield from visit(f"{path}.{name}".lstrip("."), value, 0)


def _container(value: Any) -> Any:
    """A mutable container itself, the attributes of one of the user's objects, or else None."""
    if isinstance(value, list | dict | set | deque):
        return value
    is_users = type(value).__module__.partition(".")[0] not in _NOT_THE_USERS
    if (is_users or type(value) is SimpleNamespace) and not isinstance(value, nn.Module | type):
        return getattr(value, "__dict__", None)
    return None
