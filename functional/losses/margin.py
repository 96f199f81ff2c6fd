"""Hinge and margin losses.

A target above 0 is positive and any other is negative, so -1 and 1, 0 and 1, and booleans all work.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as nnf

from ..operation import operation
from .targets import (
    class_axis,
    holds_probabilities,
    paired,
    require_same_shape,
    require_tensors,
    scores,
)
from .totals import Reduction, reduce


@operation()
def hinge(
    prediction: Tensor, target: Tensor, *, margin: float = 1.0, reduction: Reduction = "mean"
) -> Tensor:
    """`max(0, margin - sign * prediction)`, where `sign` is 1 for a target above 0, or else -1.

    Examples:
        >>> F.hinge(torch.tensor([2.0, 0.5]), torch.tensor([1, -1]), reduction="none")
        tensor([0.0000, 1.5000])
    """
    return reduce((margin - _signed("hinge", prediction, target)).relu(), reduction)


@operation()
def soft_margin(prediction: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """`log(1 + exp(-sign * prediction))`, with `hinge`'s `sign`. It never overflows.

    Examples:
        >>> F.soft_margin(torch.tensor([200.0]), torch.tensor([-1]))
        tensor(200.)
    """
    return reduce(-nnf.logsigmoid(_signed("soft_margin", prediction, target)), reduction)


@operation()
def margin_ranking(
    prediction: tuple[Tensor, Tensor],
    target: Tensor,
    *,
    margin: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """`hinge` of `first - second`: a target above 0 says that `first` should score higher.

    The prediction is the pair `(first, second)`, where torch takes two arguments.

    Examples:
        >>> F.margin_ranking((torch.tensor([1.0]), torch.tensor([3.0])), torch.tensor([1]))
        tensor(2.)
    """
    who = "margin_ranking"
    if not isinstance(prediction, (tuple, list)) or len(prediction) != 2:
        raise TypeError(f"{who}: expected a pair of scores, as in {who}((first, second), target)")
    first, second = prediction
    require_same_shape(who, first, second, ("first", "second"))
    lead = scores(who, first) - scores(who, second)
    return reduce((margin - _signed(who, lead, target)).relu(), reduction)


@operation()
def categorical_hinge(
    prediction: Tensor,
    target: Tensor,
    *,
    dim: int | None = None,
    margin: float = 1.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """`max(0, margin + best wrong score - right score)`: Crammer and Singer's hinge.

    The target is integer class indices or floating one-hot rows. `dim` is the class axis, required
    above rank 2.

    Examples:
        >>> F.categorical_hinge(torch.tensor([[0.5, 2.0, 1.0]]), torch.tensor([2]))
        tensor(2.)
    """
    who = "categorical_hinge"
    require_tensors(who, prediction=prediction, target=target)
    prediction = scores(who, prediction)
    axis = class_axis(who, prediction, dim)
    if holds_probabilities(who, prediction, target, axis):
        target = target.argmax(axis)
    index = target.long().unsqueeze(axis)
    right = prediction.gather(axis, index).squeeze(axis)
    wrong = prediction.scatter(axis, index, -math.inf).amax(axis)
    return reduce((margin + wrong - right).relu(), reduction)


def _signed(who: str, prediction: Tensor, target: Tensor) -> Tensor:
    prediction, target = paired(who, prediction, target)
    return torch.where(target > 0, prediction, -prediction)
