"""What counts as a container, and how one level of it is taken apart and put back together."""

from __future__ import annotations

import dataclasses
import operator
from collections import OrderedDict, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import torch

from ...shapes.compiler import OLD_COMPILER
from ...shapes.torch_internals import pytree

Path = tuple[Hashable, ...]

# A quick test for most leaves. Torch's pytree would treat a `torch.Size` as a container.
COMMON_LEAVES = frozenset({torch.Tensor, torch.nn.Parameter, torch.Size, bool, int, float, str})

# A cycle makes paths grow for ever, so only long ones need to be searched for one.
LONG_PATH = 12


class Node(NamedTuple):
    """One level of a container, without its children.

    A `"constant"` is `None` or a leaf that `only=` passes over. Its value is the `context`.

    Attributes:
        attributes: What else a mapping, list or named tuple holds, by name.
    """

    kind: Literal["constant", "sequence", "mapping", "namedtuple", "dataclass", "registered"]
    cls: Any
    keys: tuple[Any, ...]
    context: Any = None
    attributes: tuple[tuple[str, Any], ...] = ()

    def is_like(self, other: Node | None) -> bool:
        """Whether the two are equal, ignoring their attributes and the value of a constant."""
        return (
            other is not None
            and self.cls is other.cls
            and (
                self.kind == "constant" or (self.keys, self.context) == (other.keys, other.context)
            )
        )

    def build(self, children: list[Any]) -> Any:
        """Make the container that holds `children`, given in the order of `keys`."""
        container = self._construct(children)
        for name, value in self.attributes:
            _restore(container, name, value)
        return container

    def _construct(self, children: list[Any]) -> Any:
        kind, cls, keys, context, _ = self
        if kind == "sequence":
            return cls(children) if cls is list or cls is tuple else _rebuilt(cls, children)
        if kind == "mapping":
            items = dict(zip(keys, children, strict=True))
            if cls is dict:
                return items
            if cls is OrderedDict:  # torch 2.14 compiles it only from pairs.
                return OrderedDict(list(items.items()))
            if cls is defaultdict:
                return defaultdict(context, items)
            if issubclass(cls, defaultdict):  # A subclass usually supplies the factory itself.
                mapping = cls.__new__(cls)
                defaultdict.__init__(mapping, context, items)
                return mapping
            return _rebuilt(cls, items)
        if kind == "namedtuple":
            # A subclass's own `__new__` may take other arguments, but dynamo cannot trace `_make`.
            return cls(*children) if torch.compiler.is_compiling() else cls._make(children)
        if kind == "registered":
            return pytree.SUPPORTED_NODES[cls].unflatten_fn(children, context)
        if kind == "dataclass":
            # `__post_init__` has run once already, and may not accept what the leaves became.
            instance = object.__new__(cls)
            for name, child in zip(keys, children, strict=True):
                object.__setattr__(instance, name, child)
            return instance
        return context


def _rebuilt(cls: Any, items: list[Any] | dict[Any, Any]) -> Any:
    """Make a list or mapping of another class, whose constructor may mean something else."""
    try:
        container = cls(items)
        if len(container) == len(items):
            return container
        fact = "it does not hold them"
    except TypeError as error:
        fact = str(error)
    raise TypeError(
        f"cannot rebuild a container as {cls.__name__}(items): {fact}; "
        "register the class with torch.utils._pytree.register_pytree_node"
    )


def _restore(container: Any, name: str, value: Any) -> None:
    """Set an attribute of a new container, unless that is where it keeps its items."""
    if isinstance(container, (dict, list, tuple)):
        object.__setattr__(container, name, value)
        return
    made, items = getattr(container, name, value), dict(container)
    object.__setattr__(container, name, value)
    if not _has_items(container, items):
        object.__setattr__(container, name, made)


def _has_items(value: Any, items: Mapping[Any, Any]) -> bool:
    """Whether `value` is a mapping to the very same objects as `items`."""
    return (
        isinstance(value, Mapping)
        and list(value) == list(items)
        and all(map(operator.is_, value.values(), items.values()))
    )


def _attributes(tree: Any) -> tuple[tuple[str, Any], ...]:
    """A container's attributes, except cached properties and those that repeat its items."""
    cls = type(tree)
    if not torch.compiler.is_dynamo_compiling():
        state: Any = object.__getstate__(tree)  # Unlike `vars`, it has the slots too.
        found = {**(state[0] or {}), **state[1]} if isinstance(state, tuple) else state
    elif OLD_COMPILER or cls is OrderedDict:  # The compiler cannot list their attributes.
        found = None
    else:
        found = getattr(tree, "__dict__", None)
    if not found:
        return ()
    names = [name for name in found if not _is_cached(cls, name)]
    if isinstance(tree, Mapping):
        keys = set(tree.keys())
        names = [name for name in names if name not in keys and not _has_items(found[name], tree)]
    return tuple([(name, found[name]) for name in names])


def _is_cached(cls: Any, name: str) -> bool:
    return isinstance(getattr(cls, name, None), cached_property)


def split(tree: Any) -> tuple[Node, Sequence[Any]] | None:
    """Take one level of a container apart. Return `None` for a leaf."""
    cls = type(tree)
    if cls in COMMON_LEAVES:
        return None
    if cls is tuple or cls is list:
        return Node("sequence", cls, tuple(range(len(tree)))), tree
    if cls is dict:
        return Node("mapping", cls, tuple(tree.keys())), list(tree.values())
    if tree is None:
        return Node("constant", cls, ()), ()
    if cls is not OrderedDict and cls is not defaultdict and cls in pytree.SUPPORTED_NODES:
        return _split_registered(tree)
    if isinstance(tree, Mapping):
        factory = tree.default_factory if isinstance(tree, defaultdict) else None
        node = Node("mapping", cls, tuple(tree.keys()), factory, _attributes(tree))
        return node, list(tree.values())
    if isinstance(tree, tuple) and hasattr(tree, "_fields"):
        return Node("namedtuple", cls, tree._fields, None, _attributes(tree)), tuple(tree)
    if isinstance(tree, list):
        return Node("sequence", cls, tuple(range(len(tree))), None, _attributes(tree)), tree
    # A module or a tensor-like object is a leaf, even if it is a dataclass.
    if hasattr(cls, "__dataclass_fields__") and not (
        isinstance(tree, torch.nn.Module) or hasattr(cls, "__torch_function__")
    ):
        names = _attribute_names(tree)
        return Node("dataclass", cls, names), [getattr(tree, name) for name in names]
    return None


def _split_registered(tree: Any) -> tuple[Node, Sequence[Any]]:
    definition = pytree.SUPPORTED_NODES[type(tree)]
    children, context = definition.flatten_fn(tree)
    keys: Sequence[Any] = range(len(children))
    if definition.flatten_with_keys_fn is not None:
        keys = [_plain_key(entry) for entry, _ in definition.flatten_with_keys_fn(tree)[0]]
    elif isinstance(tree, Mapping) and context == list(tree.keys()):
        keys = context
    return Node("registered", type(tree), tuple(keys), context), children


def _plain_key(entry: Any) -> Any:
    if isinstance(entry, pytree.SequenceKey):
        return entry.idx
    if isinstance(entry, pytree.MappingKey):
        return entry.key
    return entry.name if isinstance(entry, pytree.GetAttrKey) else entry


def _attribute_names(instance: Any) -> tuple[str, ...]:
    """A dataclass's fields, and whatever else `__post_init__` stored, but no cached property."""
    cls = type(instance)
    names = [field.name for field in dataclasses.fields(instance) if hasattr(instance, field.name)]
    # Before 2.13 torch.compile cannot list `__dict__`, so read it only after a `__post_init__`.
    if OLD_COMPILER and torch.compiler.is_dynamo_compiling() and not hasattr(cls, "__post_init__"):
        return tuple(names)
    for name in getattr(instance, "__dict__", ()):
        if name not in names and not name.startswith("__") and not _is_cached(cls, name):
            names.append(name)
    return tuple(names)


def matching_children(tree: Any, node: Node | None, other: Any, path: Path) -> Sequence[Any]:
    """List `other`'s children in the order of `node`, which is the top level of `tree`.

    Raises:
        ValueError: If the two are not both leaves, or containers with the same keys.
    """
    parts = split(other)
    if node is None and parts is None:
        return ()
    if node is None or parts is None:
        raise _mismatch(path, f"{_describe(tree)} against {_describe(other)}")

    theirs, children = parts
    if node.is_like(theirs):
        return children
    by_key = _pairs_by_key(node) and _pairs_by_key(theirs)
    if not by_key and (theirs.cls is not node.cls or node.kind == "sequence"):
        raise _mismatch(path, f"{_describe(tree)} against {_describe(other)}")

    lookup = dict(zip(theirs.keys, children, strict=True))
    missing = [key for key in node.keys if key not in lookup]
    if missing or len(lookup) != len(node.keys):
        ours = set(node.keys)
        extra = [key for key in theirs.keys if key not in ours]
        sides = [(missing, "first"), (extra, "second")]
        facts = [f"only the {side} has {format_keys(keys)}" for keys, side in sides if keys]
        raise _mismatch(path, "; ".join(facts))
    if not by_key and theirs.context != node.context:
        fact = f"{node.cls.__name__} holds {node.context!r} against {theirs.context!r}"
        raise _mismatch(path, fact)
    return [lookup[key] for key in node.keys]


def _pairs_by_key(node: Node) -> bool:
    return node.kind == "mapping" or (
        issubclass(node.cls, Mapping) and node.context == list(node.keys)
    )


def _mismatch(path: Path, fact: str) -> ValueError:
    return ValueError(f"containers differ at {format_path(path)}: {fact}")


def _describe(value: Any) -> str:
    name = type(value).__name__
    if value is None:
        return "None"
    parts = split(value)
    return f"a leaf ({name})" if parts is None else f"{name} of length {len(parts[1])}"


def format_keys(keys: Sequence[Any]) -> str:
    """Print the first few keys, and how many more there are."""
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    return ", ".join([repr(key) for key in keys[:5]]) + more


def format_path(path: Path) -> str:
    """Print a path as subscripts: `['encoder'][0]`, or `the root` for the empty path."""
    return "".join([f"[{key!r}]" for key in path]) or "the root"


def note_path(error: Exception, path: Path) -> None:
    """Add to an error the path of the leaf for which a function raised it."""
    if path and not torch.compiler.is_compiling():
        error.add_note(f"at the leaf {format_path(path)}")


def refuse_cycle(root: Any, path: Path) -> None:
    """Raise a `ValueError` if `path` passes through one container twice."""
    visited = [root]
    for depth, key in enumerate(path, start=1):
        parts = split(visited[-1])
        if parts is None:
            return
        child = parts[1][parts[0].keys.index(key)]
        for earlier, ancestor in enumerate(visited):
            if child is ancestor:
                raise ValueError(
                    f"the container has a cycle: {format_path(path[:depth])} leads back to "
                    f"{format_path(path[:earlier])}"
                )
        visited.append(child)
