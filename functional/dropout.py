"""Dropout."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .operation import operation
from .options import probability, require_floating


def dropout_shape(x: Any, rate: float, **_: Any) -> tuple[Any, ...]:
    probability("rate", rate)
    require_floating(x)
    return tuple(x.shape)


@operation(dropout_shape)
def dropout(x: Tensor, rate: float, *, training: bool) -> Tensor:
    """In training, zero each element with probability `rate` and scale the rest to keep the mean.

    Unlike torch's, it has no default for `training`: forgetting it drops values at test time.

    Example:
        >>> F.dropout(torch.ones(2), 0.5, training=False)
        tensor([1., 1.])
    """
    return torch.nn.functional.dropout(x, rate) if training and rate > 0 else x
