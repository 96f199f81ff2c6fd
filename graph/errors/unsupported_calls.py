"""Rejects calls on symbols that would give a model that runs, but not as its author meant."""

from __future__ import annotations

import torch
from torch import nn

from ...functional.trees.leaves import leaves_of
from ...ops.table import is_torchs, operation_name, operator_for
from ...shapes.errors import format_shape
from ..layer import Layer, describe
from ..symbol import Node, composing


def refuse_mutation(node: Node) -> None:
    name = operation_name(node.target)
    in_place = name.endswith("_") or name == "setitem" or node.kwargs.get("inplace")
    if in_place or node.kwargs.get("out") is not None:
        raise TypeError(f"{name} would change a tensor in place, which a symbol cannot record")


def refuse_fixed_mode(node: Node) -> None:
    """Reject a user's call of dropout. A call that is made again from a step has its own site."""
    name, is_replayed = operation_name(node.target), node.site is not node.made_at
    if is_replayed or not is_torchs(node.target) or not node.kwargs.get("training", True):
        return
    entry = operator_for(node.target, node.args, node.kwargs)
    if "dropout" in name or (entry and entry.bind(node.args, node.kwargs).get("dropout_p")):
        raise TypeError(
            f"{name} on a symbol would go on dropping after model.eval(). Use L.Dropout or a "
            "layer's dropout=, or if that is what you want, put the call in an L.Lambda."
        )


def refuse_partial_no_grad(nodes: list[Node]) -> None:
    """`no_grad` around all of composing is harmless. Around a part, it is meant to freeze it."""
    if torch.is_grad_enabled() and all(node.grad_enabled for node in nodes if node.target is None):
        for node in nodes:
            if not node.grad_enabled:
                raise ValueError(
                    f"the call at {node.site} was made under torch.no_grad(), which a model does "
                    "not record, so gradients would still pass through it. Use .detach() on its "
                    "result, or rv.freeze."
                )


def refuse_stray_weights(node: Node) -> None:
    """Reject weights that a `forward` uses but no enclosing layer holds: they would not train."""
    owners = [outer.target for outer in composing.stack[::-1] if isinstance(outer.target, Layer)]
    if isinstance(node.target, Layer):
        held = any(node.target is module for owner in owners for module in owner.modules())
        strays = [] if held or not node.target.state_dict() else [describe(node.target)]
    else:
        strays = [
            f"a parameter of shape {format_shape(leaf.shape)}"
            for leaf in leaves_of((node.args, node.kwargs))
            if isinstance(leaf, nn.Parameter)
            and not any(leaf is parameter for owner in owners for parameter in owner.parameters())
        ]
    if strays:
        caller = describe(owners[0]) if owners else operation_name(composing.stack[-1].target)
        raise ValueError(
            f"{caller} uses {strays[0]} at {node.site} without holding it, so those weights would "
            "not join the model. Assign it to an attribute of a custom layer, or use L.Chain."
        )
