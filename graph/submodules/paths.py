"""Finds and places a model's layers and weights by their dotted paths."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from ...shapes.callsite import user_site
from ...shapes.spec import Spec
from ..symbol import Node, Symbol
from .container import Container


class ByPath:
    """`ByPath(model)["encoder.0.weight"]` is whatever is at that path now."""

    def __init__(self, root: nn.Module) -> None:
        self.root = root

    def __getitem__(self, path: str) -> Any:
        found: Any = self.root
        for key in path.split("."):
            child = found._modules.get(key)
            if child is None and not hasattr(found, key):
                raise AttributeError(
                    f"the model uses {path}, which is no longer there; to replace a part of a "
                    "model, use rv.rewrite"
                )
            found = getattr(found, key) if child is None else child
        return found


def owner_of(root: nn.Module, path: str) -> tuple[nn.Module, str]:
    """The module that holds `path`, and the last name in it. Missing containers are added."""
    *parents, last = path.split(".")
    for key in parents:
        if key not in root._modules:
            root.add_module(key, Container())
        root = root.get_submodule(key)
    return root, last


def weight_symbol(path: str, tensor: Tensor) -> Symbol:
    """A symbol for a parameter or buffer that steps read directly, and a model holds at `path`."""
    spec = Spec(tensor.shape, tensor.dtype)
    return Symbol(spec, Node(None, (), {"path": path, "tensor": tensor}, user_site(), [spec]))


def add_weights(model: nn.Module, weights: dict[str, Tensor]) -> None:
    """Register the tensors of `weight_symbol`s, but for those that one of the layers holds."""
    for path, tensor in weights.items():
        owner, key = owner_of(model, path)
        if owner is model or isinstance(owner, Container):
            if isinstance(tensor, nn.Parameter):
                owner.register_parameter(key, tensor)
            else:
                owner.register_buffer(key, tensor)
