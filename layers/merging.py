"""Layers that combine a list of tensors element by element. They broadcast as operators do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar

from torch import Tensor

from .. import functional as F
from ..graph import Layer
from ..graph.layer import any_layout


class _Merge(Layer):
    _function: ClassVar[Callable[[Sequence[Tensor]], Tensor]]

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        return type(self)._function(tensors)

    memory_layout = any_layout


class Add(_Merge):
    """The sum of a list of tensors.

    Examples:
        >>> L.Add()([rv.Input("batch seq 8"), rv.Input("1 seq 8")]).shape
        (batch, seq, 8)
    """

    _function = F.add


class Subtract(_Merge):
    """The first of a pair of tensors minus the second.

    Examples:
        >>> L.Subtract()([torch.tensor([3.0]), torch.tensor([1.0])])
        tensor([2.])
    """

    _function = F.subtract


class Multiply(_Merge):
    """The product of a list of tensors.

    Examples:
        >>> L.Multiply()([rv.Input("batch 8 h w"), rv.Input("batch 8 1 1")]).shape
        (batch, 8, h, w)
    """

    _function = F.multiply
