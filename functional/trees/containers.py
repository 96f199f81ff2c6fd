"""Mapping, reducing and flattening nested containers.

A container is a mapping, list, tuple, named tuple, dataclass, or a class registered with torch's
pytree. `None` is an empty container. Anything else is a leaf: tensors, symbols, numbers, strings,
slices and `torch.Size` too. Results keep each container's type, key order and attributes. An error
that a function raises for a leaf gets a note with the leaf's path.

`only=`, a type or a tuple of types, picks the leaves to work on and leaves the others as they are.
A symbol counts as a tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from types import UnionType
from typing import Any, TypeAlias, TypeVar

import torch

from ...shapes.errors import format_shape
from ...shapes.spec import Spec
from .nodes import (
    COMMON_LEAVES,
    LONG_PATH,
    Node,
    Path,
    format_path as format_path,
    matching_children,
    note_path,
    refuse_cycle,
    split,
)
from .paths import leaves_by_path

Acc = TypeVar("Acc")
Only: TypeAlias = type | UnionType | tuple[type, ...] | None

# Fewer rows than this are mapped faster one by one.
_MANY_ROWS = 16


class Structure:
    """A container without its leaves, as `deep_flatten` returns it.

    Two structures are equal if they have the same types and the same keys in the same order.

    Attributes:
        paths: The path to each leaf, in order.
    """

    def __init__(self, nodes: tuple[Node | None, ...], paths: tuple[Path, ...]) -> None:
        self._nodes = nodes  # Parents come before their children; `None` marks a leaf.
        self.paths = paths

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Structure) or len(self._nodes) != len(other._nodes):
            return False
        pairs = zip(self._nodes, other._nodes, strict=True)
        return all(
            theirs is None if ours is None else ours.is_like(theirs) for ours, theirs in pairs
        )

    def __hash__(self) -> int:
        return hash(self.paths)

    def __repr__(self) -> str:
        return f"Structure({_outline(iter(self._nodes))})"


def deep_map(fn: Callable[..., Any], tree: Any, *others: Any, only: Only = None) -> Any:
    """Call `fn` on each leaf of `tree` and the matching leaf of each of `others`.

    Mappings pair by key, whatever their order and type. The result has `tree`'s types and order.
    With `only`, a leaf of `tree` that has another type is kept, and `fn` is not called for it.

    Raises:
        ValueError: If the containers differ, or hold themselves. The message gives the path.

    Examples:
        >>> F.deep_map(lambda a, b, c: a * b + c, [1, {"w": 2}], [3, {"w": 4}], [5, {"w": 6}])
        [8, {'w': 14}]
    """
    if only is not None:
        fn = _restricted(fn, only)
    if len(others) == 1:
        return _map_two(fn, tree, others[0], (), tree)
    return _map(fn, tree, others, (), tree)


def deep_new(tree: Any, fn: Callable[[Any], Any], *, only: Only = None) -> Any:
    """Make a container like `tree` that holds `fn(leaf)` for each leaf.

    With `only`, a type or a tuple of types, leaves of other types are kept as they are.

    Examples:
        >>> F.deep_new({"w": 1, "b": (2, None)}, lambda x: 10 * x)
        {'w': 10, 'b': (20, None)}
        >>> batch = {"image": torch.ones(1), "file": "cat.png"}
        >>> F.deep_new(batch, lambda x: x.half(), only=torch.Tensor)
        {'image': tensor([1.], dtype=torch.float16), 'file': 'cat.png'}
    """
    return _map(fn if only is None else _restricted(fn, only), tree, (), (), tree)


def deep_merge(left: Any, right: Any, fn: Callable[[Any, Any], Any], *, only: Only = None) -> Any:
    """Make a container like `left` that holds `fn(a, b)` for each pair of leaves, as `deep_map`.

    Examples:
        >>> F.deep_merge({"w": 1, "b": 2}, {"b": 20, "w": 10}, lambda a, b: a + b)
        {'w': 11, 'b': 22}
    """
    return _map_two(fn if only is None else _restricted(fn, only), left, right, (), left)


def deep_reduce(tree: Any, acc: Acc, fn: Callable[[Any, Acc], Acc], *, only: Only = None) -> Acc:
    """Fold the leaves in order with `acc = fn(leaf, acc)`, and return the last `acc`.

    With `only`, leaves of other types are skipped.

    Examples:
        >>> F.deep_reduce({"w": 1, "b": (2, 3)}, 0, lambda leaf, total: total + leaf)
        6
    """
    types = None if only is None else _leaf_types(only)
    for path, leaf in leaves_by_path(tree).items():
        if types is None or isinstance(leaf, types):
            acc = _call(fn, (leaf, acc), path)
    return acc


def deep_map_reduce(
    tree: Any, acc: Acc, fn: Callable[[Any, Acc], tuple[Any, Acc]], *, only: Only = None
) -> tuple[Any, Acc]:
    """Map and fold at once with `leaf, acc = fn(leaf, acc)`. Return the new container and `acc`.

    With `only`, leaves of other types are kept as they are.

    Examples:
        >>> F.deep_map_reduce([1, (2, 3)], 0, lambda leaf, total: (total, total + leaf))
        ([0, (1, 3)], 6)
    """
    leaves, structure = deep_flatten(tree, only=only)
    mapped = []
    for path, leaf in leaves.items():
        result, acc = _call(fn, (leaf, acc), path)
        mapped.append(result)
    return deep_unflatten(structure, mapped), acc


def deep_flatten(tree: Any, *, only: Only = None) -> tuple[dict[Path, Any], Structure]:
    """Return the leaves by path, and the structure that `deep_unflatten` needs to restore them.

    A path is a tuple of keys, indices and field names. A bare leaf has the path `()`. With `only`,
    leaves of other types stay in the structure, and `deep_unflatten` puts them back.

    Examples:
        >>> F.deep_flatten({"w": 1, "b": (2, None)})
        ({('w',): 1, ('b', 0): 2}, Structure({'w': *, 'b': (*, None)}))
    """
    leaves: dict[Path, Any] = {}
    nodes: list[Node | None] = []
    _flatten(tree, leaves, nodes, (), tree)
    if only is not None:
        types, items = _leaf_types(only), iter(list(leaves.items()))
        for index, node in enumerate(nodes):
            if node is None:
                path, leaf = next(items)
                if not isinstance(leaf, types):
                    nodes[index] = Node("constant", type(leaf), (), leaves.pop(path))
    return leaves, Structure(tuple(nodes), tuple(leaves.keys()))


def deep_unflatten(structure: Structure, leaves: Mapping[Path, Any] | Iterable[Any]) -> Any:
    """Put leaves into a structure: the inverse of `deep_flatten`.

    Args:
        structure: What `deep_flatten` returned.
        leaves: A mapping from path to leaf, in any order, or the leaves in order.

    Examples:
        >>> leaves, structure = F.deep_flatten({"w": 1, "b": (2, None)})
        >>> F.deep_unflatten(structure, "xy")
        {'w': 'x', 'b': ('y', None)}
    """
    if not isinstance(structure, Structure):
        raise TypeError(
            f"deep_unflatten: expected a Structure first, got {type(structure).__name__}"
        )
    paths = structure.paths
    ordered = _in_order(leaves, paths) if isinstance(leaves, Mapping) else list(leaves)
    if len(ordered) != len(paths):
        raise ValueError(f"deep_unflatten: expected {len(paths)} leaves, got {len(ordered)}")
    return _build(iter(structure._nodes), iter(ordered))


def _leaf_types(only: Any) -> tuple[type, ...]:
    if not isinstance(only, tuple):
        only = only.__args__ if isinstance(only, UnionType) else (only,)
    for cls in only:
        if not isinstance(cls, type):
            raise TypeError(f"only takes a type or a tuple of types, not {cls!r}")
        if cls is tuple or issubclass(cls, (list, Mapping)):
            raise TypeError(f"only picks among leaves, and {cls.__name__} is a container")
    return (*only, Spec) if torch.Tensor in only else tuple(only)


def _restricted(fn: Callable[..., Any], only: Only) -> Callable[..., Any]:
    types = _leaf_types(only)
    return lambda leaf, *others: fn(leaf, *others) if isinstance(leaf, types) else leaf


def _call(fn: Callable[..., Any], args: Sequence[Any], path: Path) -> Any:
    """Call `fn` for the leaf at `path`. The loops below inline this, for speed."""
    try:
        return fn(*args)
    except Exception as error:
        note_path(error, path)
        raise


def _map(fn: Callable[..., Any], tree: Any, others: Sequence[Any], path: Path, root: Any) -> Any:
    parts = split(tree)
    if parts is None:
        for other in others:
            matching_children(tree, None, other, path)
        return _call(fn, (tree, *others), path)
    if len(path) > LONG_PATH:
        refuse_cycle(root, path)

    node, children = parts
    columns = [matching_children(tree, node, other, path) for other in others]
    results = []
    for key, row in zip(node.keys, zip(children, *columns, strict=True), strict=True):
        for child in row:
            if type(child) not in COMMON_LEAVES:
                results.append(_map(fn, row[0], row[1:], (*path, key), root))
                break
        else:
            try:
                results.append(fn(*row))
            except Exception as error:
                note_path(error, (*path, key))
                raise
    return node.build(results)


def _map_two(fn: Callable[..., Any], left: Any, right: Any, path: Path, root: Any) -> Any:
    """`_map` for two plain dicts, lists or tuples that agree, which need no `Node`."""
    cls = type(left)
    if cls is type(right) and len(path) <= LONG_PATH:
        if cls is dict and left.keys() == right.keys():
            merged = {}
            for key, a in left.items():
                b = right[key]
                if type(a) in COMMON_LEAVES and type(b) in COMMON_LEAVES:
                    try:
                        merged[key] = fn(a, b)
                    except Exception as error:
                        note_path(error, (*path, key))
                        raise
                else:
                    merged[key] = _map_two(fn, a, b, (*path, key), root)
            return merged
        if (cls is list or cls is tuple) and len(left) == len(right):
            if len(left) >= _MANY_ROWS and (rows := _map_rows(fn, left, right, path)):
                return cls(rows)
            results = []
            for index, a in enumerate(left):
                b = right[index]
                if type(a) in COMMON_LEAVES and type(b) in COMMON_LEAVES:
                    try:
                        results.append(fn(a, b))
                    except Exception as error:
                        note_path(error, (*path, index))
                        raise
                else:
                    results.append(_map_two(fn, a, b, (*path, index), root))
            return results if cls is list else tuple(results)
    return _map(fn, left, (right,), path, root)


def _map_rows(fn: Callable[..., Any], left: Any, right: Any, path: Path) -> list[Any] | None:
    """Map equal tuples of leaves, such as `(weight, bias)` pairs, with no call for each tuple."""
    if type(left[0]) is not tuple or torch.compiler.is_compiling():
        return None
    rows = [*left, *right]
    if set(map(type, rows)) != {tuple} or len(set(map(len, rows))) != 1:
        return None
    firsts, seconds = list(chain.from_iterable(left)), list(chain.from_iterable(right))
    if not COMMON_LEAVES.issuperset(map(type, firsts + seconds)):
        return None
    results = []
    try:
        for a, b in zip(firsts, seconds, strict=True):
            results.append(fn(a, b))
    except Exception as error:
        note_path(error, (*path, *divmod(len(results), len(left[0]))))
        raise
    return list(zip(*[iter(results)] * len(left[0]), strict=True))


def _flatten(
    tree: Any, leaves: dict[Path, Any], nodes: list[Node | None], path: Path, root: Any
) -> None:
    parts = split(tree)
    if parts is None:
        leaves[path] = tree
        nodes.append(None)
        return
    if len(path) > LONG_PATH:
        refuse_cycle(root, path)
    node, children = parts
    nodes.append(node)
    for key, child in zip(node.keys, children, strict=True):
        _flatten(child, leaves, nodes, (*path, key), root)


def _in_order(leaves: Mapping[Path, Any], paths: Sequence[Path]) -> list[Any]:
    for path in paths:
        if path not in leaves:
            raise ValueError(f"deep_unflatten: no leaf was given for the path {path!r}")
    if len(leaves) > len(paths):
        known = set(paths)
        extra = next(path for path in leaves if path not in known)
        raise ValueError(f"deep_unflatten: the structure has no leaf at the path {extra!r}")
    return [leaves[path] for path in paths]


def _build(nodes: Iterator[Node | None], leaves: Iterator[Any]) -> Any:
    node = next(nodes)
    if node is None:
        return next(leaves)
    return node.build([_build(nodes, leaves) for _ in node.keys])


def _outline(nodes: Iterator[Node | None]) -> str:
    node = next(nodes)
    if node is None:
        return "*"
    children = [_outline(nodes) for _ in node.keys]
    if node.kind == "constant":
        return repr(node.context)
    if node.cls is list:
        return f"[{', '.join(children)}]"
    if node.cls is tuple:
        return format_shape(children)
    pairs = zip(node.keys, children, strict=True)
    if node.cls is dict:
        return "{" + ", ".join(f"{key!r}: {child}" for key, child in pairs) + "}"
    return f"{node.cls.__name__}({', '.join(f'{key}={child}' for key, child in pairs)})"
