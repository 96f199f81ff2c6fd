"""Dropout of elements, of channels and of samples. Nothing is dropped unless `training`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..shapes.errors import ShapeError
from .normalization import channel_index
from .operation import operation
from .options import Channels, from_first, probability, require_floating, to_first


def dropout_shape(x: Any, rate: float, **_: Any) -> tuple[Any, ...]:
    probability("rate", rate)
    require_floating(x)
    return tuple(x.shape)


@operation(dropout_shape)
def dropout(x: Tensor, rate: float, *, training: bool) -> Tensor:
    """In training, zero each element with probability `rate` and scale the rest to keep the mean.

    Unlike torch's, it has no default for `training`: forgetting it drops values at test time.

    Examples:
        >>> F.dropout(torch.ones(2), 0.5, training=False)
        tensor([1., 1.])
    """
    return torch.nn.functional.dropout(x, rate) if training and rate > 0 else x


@operation(dropout_shape)
def alpha_dropout(x: Tensor, rate: float, *, training: bool) -> Tensor:
    """Dropout for `selu`: it keeps a zero mean and a unit variance.

    Examples:
        >>> F.alpha_dropout(torch.ones(2), 0.5, training=False)
        tensor([1., 1.])
    """
    return torch.alpha_dropout(x, rate, True) if training and rate > 0 else x


def channel_dropout_shape(
    x: Any, rate: float, *, training: bool, channels: Channels | int = "first"
) -> tuple[Any, ...]:
    channel_index(x, channels)
    return dropout_shape(x, rate)


@operation(channel_dropout_shape)
def spatial_dropout(
    x: Tensor, rate: float, *, training: bool, channels: Channels | int = "first"
) -> Tensor:
    """`dropout` of whole channels of each sample of `(batch, channels, ...)`.

    Examples:
        >>> F.spatial_dropout(torch.ones(1, 1, 2), 1.0, training=True)
        tensor([[[0., 0.]]])
    """
    if not training or rate == 0:
        return x
    return from_first(torch.feature_dropout(to_first(x, channels), rate, True), channels)


@operation(channel_dropout_shape)
def feature_alpha_dropout(
    x: Tensor, rate: float, *, training: bool, channels: Channels | int = "first"
) -> Tensor:
    """`alpha_dropout` of whole channels of each sample of `(batch, channels, ...)`.

    Examples:
        >>> F.feature_alpha_dropout(torch.ones(1, 1, 2), 0.5, training=False)
        tensor([[[1., 1.]]])
    """
    if not training or rate == 0:
        return x
    return from_first(torch.feature_alpha_dropout(to_first(x, channels), rate, True), channels)


def drop_path_shape(x: Any, rate: float, *, training: bool) -> tuple[Any, ...]:
    if x.ndim == 0:
        raise ShapeError("expected a batch axis, got a scalar")
    return dropout_shape(x, rate)


@operation(drop_path_shape)
def drop_path(x: Tensor, rate: float, *, training: bool) -> Tensor:
    """`dropout` of whole samples. On a residual branch, this is stochastic depth.

    Examples:
        >>> F.drop_path(torch.ones(1, 2), 1.0, training=True)
        tensor([[0., 0.]])
    """
    if not training or rate == 0:
        return x
    return x * torch.dropout(x.new_ones((x.shape[0], *[1] * (x.ndim - 1))), rate, True)
