"""Records a call on symbols as a node, and checks its shapes at once."""

from __future__ import annotations

import traceback
from typing import Any

import torch

from ..functional.trees.containers import deep_flatten, deep_unflatten
from ..functional.trees.leaves import leaves_of
from ..shapes.callsite import Site, is_library, user_site
from ..shapes.dims import Dim
from ..shapes.errors import ShapeError
from ..shapes.requirements import collecting, note
from ..shapes.signatures import signature_of
from ..shapes.spec import Spec
from ..shapes.symbolic import Symbolic
from .constants import MODEL_DTYPE, copy_arguments, with_default_dtype
from .data_dependent import add_hint, name_new_sizes
from .errors.history import locate
from .errors.unsupported_calls import refuse_fixed_mode, refuse_mutation, refuse_stray_weights
from .inference import infer
from .layer import Layer
from .symbol import INPUT_DEVICE, Node, Symbol, composing, refuse_unrecorded_caller


def record(
    target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site | None = None
) -> Any:
    """Call a layer or a function on symbols, and return symbols for its result."""
    here = user_site()
    node = Node(target, args, kwargs, site or here, made_at=here)
    if composing.stack:
        composing.stack[-1].inner.append(node)
    else:
        refuse_unrecorded_caller()
        refuse_fixed_mode(node)
        node.args, node.kwargs = copy_arguments((args, kwargs))
        args, kwargs = with_default_dtype((node.args, node.kwargs))
    if not isinstance(target, Layer):
        refuse_mutation(node)

    composing.stack.append(node)
    try:
        with collecting() as node.requirements:
            result = infer(target, args, kwargs)
    except ShapeError as error:
        if not error.located:
            add_hint(error)
            locate(error, composing.stack)
        if all(is_library(frame) for frame, _ in traceback.walk_tb(error.__traceback__)):
            error.__traceback__ = None  # so that the traceback ends near the user's line
        raise
    finally:
        composing.stack.pop()
    if composing.stack:
        refuse_stray_weights(node)
    result = name_new_sizes(node, result)
    for requirement in node.requirements:
        note(requirement)

    leaves, structure = deep_flatten(result)
    node.is_container = not isinstance(result, Spec)
    node.specs = [Spec(v.shape, v.dtype) if isinstance(v, Spec) else None for v in leaves.values()]
    node.scalars = {i: v for i, v in enumerate(leaves.values()) if isinstance(v, int | float | str)}
    if not composing.stack and not isinstance(target, Layer):
        _generalize(node)
    outputs = zip(leaves.values(), node.specs, strict=True)
    return deep_unflatten(
        structure, [Symbol(spec, node, i) if spec else v for i, (v, spec) in enumerate(outputs)]
    )


def _generalize(node: Node) -> None:
    """Make a recorded call independent of the current device, dtype and strides."""
    given = leaves_of((node.args, node.kwargs))
    if node.target is torch.Tensor.view and all(
        isinstance(v, Spec | torch.Tensor | Dim | int) for v in given
    ):
        # Symbols have no strides. Nothing is changed in place, so a copy is as good as a view.
        node.target = torch.Tensor.reshape
        node.args, node.kwargs = (*node.args, *node.kwargs.values()), {}
    tensors = [value for value in given if isinstance(value, Spec | torch.Tensor)]
    made = node.specs[0] if node.specs else None
    if made is None or any(tensor.dtype.is_floating_point for tensor in tensors):
        return
    defaults: dict[str, Any] = {} if tensors else {"device": INPUT_DEVICE}
    takes_dtype = not tensors or (
        hasattr(node.target, "shape_rule") and "dtype" in signature_of(node.target).parameters
    )
    if takes_dtype and made.dtype == torch.get_default_dtype():
        defaults["dtype"] = MODEL_DTYPE
    node.kwargs |= {key: v for key, v in defaults.items() if node.kwargs.get(key) is None}


Symbolic.record = staticmethod(record)
