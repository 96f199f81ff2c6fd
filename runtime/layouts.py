"""Moves feature maps into and out of channels-last, and their gradients the other way."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .. import layers as L
from ..functional.activations import is_elementwise
from ..functional.trees.containers import deep_new
from ..graph.layer import layout_of
from ..graph.model import Model
from ..graph.steps import Step
from ..graph.submodules.paths import ByPath
from ..ops.table import named, operator_for
from ..shapes.eager import is_mapped

_ANY_LAYOUT = named("cat mean sum amax interpolate float double half bfloat16 detach")
_COMPUTING = ("elementwise", "reduction", "matmul", "cat")
_COMPUTING_LAYERS = (L.Residual, L.TransformerBlock, L.MultiHeadAttention, L.Add, L.MaxPool)


def ignores_layout(step: Step) -> bool:
    """Whether a step's function gives the same values however its inputs are stored."""
    entry = operator_for(step.function, step.args, step.kwargs)
    if entry is not None and entry.family == "elementwise":
        return entry.dtype is not None  # the others may be random, and would draw in another order
    return entry is not None and entry.name in _ANY_LAYOUT


def has_writable_alias(model: Model) -> bool:
    """Whether a layer could write in place to a tensor of which a later step reads another view.

    A change of layout copies one of the two, so that step would miss the write.
    """
    aliases: dict[Any, set[Any]] = {}  # for each slot in use, those that may share its memory
    for step in model._graph.steps:
        target = step.function or ByPath(model)[step.name]
        shared = set().union(*(aliases.get(slot, {slot}) for slot in step.reads))
        may_write = isinstance(target, nn.Module) and layout_of(target) == "contiguous"
        if may_write and not shared.issubset(step.reads):
            return True
        if not _gives_new_memory(step, target):
            shared.update(step.writes)
            aliases.update(dict.fromkeys(shared, shared))
        for slot in step.releases:
            aliases.pop(slot, set()).discard(slot)
    return False


def _gives_new_memory(step: Step, target: Any) -> bool:
    if step.function is not None:
        entry = operator_for(target, step.args, step.kwargs)
        return is_elementwise(target) or (entry is not None and entry.family in _COMPUTING)
    if type(target) is L.Activation:
        return target.activation is not None and is_elementwise(target.activation)
    is_built_in = type(target).__module__.startswith(L.__name__)
    return is_built_in and (bool(target._parameters) or isinstance(target, _COMPUTING_LAYERS))


def into_channels_last(x: Any) -> Any:
    y = _to_channels_last(x)
    if y is not x and y.requires_grad:
        _lay_out_gradient(y, to_contiguous)  # the earlier layers ran contiguous
    return y


def to_contiguous(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return deep_new(x, lambda leaf: to_contiguous(leaf) if torch.is_tensor(leaf) else leaf)
    if x.ndim != 4:
        return x.contiguous()
    if x.is_contiguous():
        # Both layouts may count as contiguous, but a convolution still tells them by the strides.
        return x.view(-1).view(x.shape) if 1 in x.shape[1:] else x
    if x.grad_fn is not None:
        _lay_out_gradient(x, _to_channels_last)  # mixed layouts cost the backward pass copies
    return x.contiguous()


def _to_channels_last(x: Any) -> Any:
    # Only oneDNN's 2-D convolutions are measured to gain.
    is_cpu_image = type(x) is Tensor and x.ndim == 4 and x.is_cpu
    if is_cpu_image and x.dtype in (torch.float32, torch.bfloat16):
        return x.to(memory_format=torch.channels_last)  # `contiguous` would skip a single channel
    return x


def _lay_out_gradient(x: Any, lay_out: Callable[[Tensor], Tensor]) -> None:
    x.register_hook(lambda dx: dx if dx is None or is_mapped(dx) else lay_out(dx))
