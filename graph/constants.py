"""Copies the tensors, arrays and dtypes that are passed along with symbols into a model."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ..functional.trees.containers import deep_new
from ..shapes.callsite import position_of, user_frame
from ..shapes.errors import format_shape
from .symbol import composing


class _ModelDtype:
    """A placeholder argument for the dtype that the model has when it runs."""

    def __repr__(self) -> str:
        return "MODEL_DTYPE"


MODEL_DTYPE = _ModelDtype()

_copies = WeakIdKeyDictionary()


def copy_arguments(arguments: Any) -> Any:
    """Copy a call's arguments, so that changing them later does not change the model."""
    asked, composing.dtype_asked_at = composing.dtype_asked_at, None

    def keep(leaf: Any) -> Any:
        if leaf is torch.get_default_dtype() and _is_in_this_call(asked):
            return MODEL_DTYPE  # it was written `x.dtype`, not `torch.float32`
        if isinstance(leaf, np.ndarray):
            tensor = torch.from_numpy(leaf.copy())
            return tensor.to(torch.get_default_dtype()) if tensor.is_floating_point() else tensor
        if isinstance(leaf, np.generic):
            return leaf.item()
        return _constant(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return deep_new(arguments, keep)


def with_default_dtype(arguments: Any) -> Any:
    """The arguments for a shape rule, with the default dtype in place of `MODEL_DTYPE`."""
    return deep_new(arguments, lambda v: torch.get_default_dtype() if v is MODEL_DTYPE else v)


def _constant(tensor: torch.Tensor) -> torch.Tensor:
    if isinstance(tensor, nn.Parameter) or tensor.requires_grad:
        raise TypeError(
            f"a learned tensor of shape {format_shape(tensor.shape)} was combined with a symbol, "
            "but a model trains only the weights of its layers. Use "
            "L.Parameter(shape, init)(like), or .detach() it to make it a constant."
        )
    copy: torch.Tensor | None = _copies.get(tensor)
    if copy is None or not (tensor.is_meta or torch.equal(copy, tensor)):
        _copies[tensor] = copy = tensor.clone(memory_format=torch.contiguous_format)
    return copy


def _is_in_this_call(asked: tuple[Any, ...] | None) -> bool:
    """True if the source position `asked` lies inside the call that the user is making."""
    if asked is None:
        return False
    frame = user_frame()
    code, start, end = asked
    call_start, call_end = position_of(frame)
    return code is frame.f_code and call_start <= start and end <= call_end
