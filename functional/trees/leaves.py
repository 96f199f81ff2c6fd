"""Lists the leaves of containers, more quickly than `deep_flatten` since it keeps no paths."""

from typing import Any

import torch

from ...shapes.spec import Spec
from .nodes import split

_LEAVES = (torch.Tensor, Spec, int, float, str)
_LONG = 16


def leaves_of(tree: Any) -> list[Any]:
    """The leaves of a container, and the parts of any slice among them."""
    if type(tree) is slice:
        return [tree.start, tree.stop, tree.step]
    children = _children(tree)
    return [tree] if children is None else [leaf for child in children for leaf in leaves_of(child)]


def tensors_in(*trees: Any) -> list[Any]:
    """The tensors and symbols in containers. A long list of numbers is not searched."""
    found = []
    for tree in trees:
        if isinstance(tree, (torch.Tensor, Spec)):
            found.append(tree)
        elif type(tree) is not list or len(tree) < _LONG or not isinstance(tree[0], (int, float)):
            found += tensors_in(*_children(tree) or ())
    return found


def _children(tree: Any) -> Any:
    kind = type(tree)
    if kind is tuple or kind is list:
        return tree
    if kind is dict:
        return tree.values()
    parts = None if isinstance(tree, _LEAVES) else split(tree)
    return parts and parts[1]
