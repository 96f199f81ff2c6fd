"""Turns a call on symbols into a node, checking its shapes there and then."""

from __future__ import annotations

import traceback
from typing import Any

import torch
from torch import nn

from ..functional.containers import deep_flatten, deep_unflatten
from ..functional.operation import trust
from ..shapes.callsite import Site, is_library, user_site
from ..shapes.errors import ShapeError, format_shape
from ..shapes.requirements import collecting, note
from ..shapes.spec import Spec, Symbolic
from .history import locate
from .inference import infer
from .layer import Layer, describe
from .naming import operation_name
from .symbol import INPUT_DEVICE, Node, Symbol, composing, leaves_of, refuse_bare_module


def record(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site | None = None
) -> Any:
    """Call a layer or a function on symbols, and return symbols for its result."""
    node = Node(target, args, kwargs, site or user_site())
    if composing.stack:
        composing.stack[-1].inner.append(node)
    else:
        refuse_bare_module()
        _refuse_learned_tensors(node)
    if not isinstance(target, Layer):
        _refuse_mutation(node)

    composing.stack.append(node)
    trusted, trust.shapes = trust.shapes, False
    try:
        with collecting() as node.requirements:
            result = infer(target, args, kwargs)
    except ShapeError as error:
        if not error.located:
            locate(error, composing.stack)
        if all(is_library(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            error.__traceback__ = None  # so that the traceback ends near the user's line
        raise
    finally:
        trust.shapes = trusted
        composing.stack.pop()
    if composing.stack:
        _refuse_stray_weights(node)
    for requirement in node.requirements:
        note(requirement)

    leaves, structure = deep_flatten(result)
    node.is_container = not isinstance(result, Spec)
    node.specs = [Spec(v.shape, v.dtype) if isinstance(v, Spec) else None for v in leaves.values()]
    if not isinstance(target, Layer):
        _follow_the_model(node)
    outputs = zip(leaves.values(), node.specs, strict=True)
    return deep_unflatten(
        structure, [Symbol(spec, node, i) if spec else v for i, (v, spec) in enumerate(outputs)]
    )


def _refuse_learned_tensors(node: Node) -> None:
    for leaf in leaves_of((node.args, node.kwargs)):
        if isinstance(leaf, nn.Parameter) or (
            isinstance(leaf, torch.Tensor) and leaf.requires_grad
        ):
            raise TypeError(
                f"a learned tensor of shape {format_shape(leaf.shape)} was combined with a symbol, "
                "but a model trains only the weights of its layers. Use "
                "L.Parameter(shape, init)(like), or .detach() it to make it a constant."
            )


def _refuse_stray_weights(node: Node) -> None:
    """Weights used inside a forward train only if a layer around the call holds them."""
    owners = [outer.target for outer in composing.stack[::-1] if isinstance(outer.target, Layer)]
    if isinstance(node.target, Layer):
        held = any(node.target is module for owner in owners for module in owner.modules())
        strays = [] if held or not node.target.state_dict() else [describe(node.target)]
    else:
        strays = [
            f"a parameter of shape {format_shape(leaf.shape)}"
            for leaf in leaves_of((node.args, node.kwargs))
            if isinstance(leaf, nn.Parameter)
            and id(leaf) not in composing.hidden
            and not any(leaf is parameter for owner in owners for parameter in owner.parameters())
        ]
    if strays:
        caller = describe(owners[0]) if owners else operation_name(composing.stack[-1].target)
        raise ValueError(
            f"{caller} uses {strays[0]} at {node.site} without holding it, so those weights would "
            "not join the model. Assign it to an attribute of a custom layer, or use L.Chain."
        )


def _refuse_mutation(node: Node) -> None:
    name = operation_name(node.target)
    in_place = name.endswith("_") or name == "setitem" or node.kwargs.get("inplace")
    if in_place or node.kwargs.get("out") is not None:
        raise TypeError(f"{name} would change a tensor in place, which a symbol cannot record")


def _follow_the_model(node: Node) -> None:
    """Make a call that is right for today's device, dtype and strides right for any."""
    given = leaves_of((node.args, node.kwargs))
    if node.target is torch.Tensor.view and not any(isinstance(v, torch.dtype) for v in given):
        # Symbols know nothing of strides, and with nothing changed in place a copy cannot show.
        node.target = torch.Tensor.reshape
        node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}
    is_factory = not any(isinstance(value, Spec | torch.Tensor) for value in given)
    if is_factory and (made := node.specs[0]) is not None:
        options = {key: value for key, value in node.kwargs.items() if value is not None}
        node.kwargs = {"device": INPUT_DEVICE, "dtype": made.dtype, **options}


Symbolic.record = staticmethod(record)
