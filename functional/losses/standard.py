"""Losses. Each takes `(prediction, target)`, never broadcasts, and works in float32 or wider.

`reduction` is `"mean"`, `"sum"` or `"none"`. A mean over nothing is 0, where torch gives NaN.
An element that is ignored, or has a weight or a probability of 0, adds nothing to a loss or to its
gradient, even if the prediction there is infinite or NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as nnf

from ...shapes.eager import needs_gradient
from ...shapes.errors import ShapeError, format_shape
from ..creation.conversion import converted
from ..nonfinite import detached_at, is_known_false, is_known_finite, weighted
from ..operation import operation
from .targets import (
    as_weight,
    class_axis,
    holds_probabilities,
    paired,
    require_tensors,
    scores,
    vector_axis,
)
from .totals import Reduction, ratio, reduce


@operation()
def cross_entropy(
    prediction: Tensor,
    target: Tensor,
    *,
    dim: int | None = None,
    weight: Tensor | Sequence[float] | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: Reduction = "mean",
) -> Tensor:
    """Cross entropy of logits against class indices or class probabilities.

    Args:
        prediction: Logits, `(batch, classes)` or of a higher rank.
        target: Integer indices without the class axis, or floating probabilities with it.
        dim: The class axis. Unlike in torch, it is required above rank 2.
        weight: One weight per class. Over indices, the mean divides by the targets' total weight.
        ignore_index: Targets with this index count for nothing.
        label_smoothing: The share of each target that is spread over all the classes. As in torch,
            that includes any whose logit is `-inf`, for an infinite loss: give those the weight 0.

    Examples:
        >>> F.cross_entropy(torch.zeros(2, 5, 4), torch.ones(2, 5, dtype=torch.long), dim=-1)
        tensor(1.3863)
    """
    who = "cross_entropy"
    require_tensors(who, prediction=prediction, target=target)
    logits = scores(who, prediction)
    axis = class_axis(who, logits, dim)
    soft = holds_probabilities(who, logits, target, axis)
    shape = logits.shape
    classes = shape[axis]
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{who}: label_smoothing must be from 0 to 1, got {label_smoothing}")
    if soft and ignore_index != -100:
        raise ValueError(f"{who}: ignore_index needs class indices, but the target is floating")
    if weight is not None:
        weight = converted(weight, logits)
        if weight.shape != (classes,):
            fact = f"expected one weight per class, ({classes},), got {format_shape(weight.shape)}"
            raise ShapeError(fact, who=who)

    target = target.to(logits.dtype) if soft else target.long()
    if axis != 1:
        # Torch wants the classes on axis 1. As rows, logits with the classes last need no copy.
        logits = logits.movedim(axis, -1).flatten(0, -2)
        target = target.movedim(axis, -1).flatten(0, -2) if soft else target.flatten()
    try:
        losses = _cross_entropy(
            logits, target, weight, ignore_index, label_smoothing, summed=reduction == "mean"
        )
    except IndexError as error:
        error.add_note(f"{who}: the prediction has {classes} classes, numbered from 0")
        raise

    if reduction != "mean":
        return reduce(losses.view(shape[:axis] + shape[axis + 1 :]), reduction)
    if soft:
        return ratio(losses, target.numel() // classes)
    kept = target.ne(ignore_index)
    return ratio(losses, kept.sum() if weight is None else (weight[target * kept] * kept).sum())


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    *,
    summed: bool,
) -> Tensor:
    """Torch's cross entropy, with the classes on axis 1, but with 0 in place of `0 * inf`."""
    soft = target.is_floating_point()
    if soft or smoothing == 1 or (smoothing and weight is not None):
        if not is_known_finite(logits):
            coefficients = _coefficients(logits, target, weight, ignore_index, smoothing)
            losses = -weighted(coefficients, _log_softmax(logits, coefficients, 1)).sum(1)
            return losses.sum() if summed else losses
    else:
        if weight is not None:
            indices = (target * target.ne(ignore_index)).flatten()
            weightless = weight.index_select(0, indices).view_as(target) == 0
            target = target.masked_fill(weightless, ignore_index)
        if needs_gradient(logits):
            ignored = target == ignore_index
            if not (is_known_false(ignored) or is_known_finite(logits)):
                logits = detached_at(ignored.unsqueeze(1), logits)
    return nnf.cross_entropy(
        logits,
        target,
        weight,
        ignore_index=ignore_index,
        label_smoothing=smoothing,
        reduction="sum" if summed else "none",
    )


def _coefficients(
    logits: Tensor, target: Tensor, weight: Tensor | None, ignore_index: int, smoothing: float
) -> Tensor:
    """The factor of each log-probability: the target, smoothed, times the class weight."""
    coefficients, kept = target, None
    if not target.is_floating_point():
        kept = target.ne(ignore_index).unsqueeze(1)
        coefficients = torch.zeros_like(logits).scatter(1, target.unsqueeze(1) * kept, 1)
    if smoothing:
        coefficients = coefficients * (1 - smoothing) + smoothing / logits.shape[1]
    if weight is not None:
        coefficients = coefficients * weight.view(-1, *[1] * (logits.ndim - 2))
    return coefficients if kept is None else coefficients * kept


def _log_softmax(logits: Tensor, coefficients: Tensor, axis: int) -> Tensor:
    """`log_softmax`, with no gradient for a row whose `coefficients` are all 0."""
    return detached_at((coefficients == 0).all(axis, keepdim=True), logits).log_softmax(axis)


@operation()
def binary_cross_entropy(
    prediction: Tensor,
    target: Tensor,
    *,
    weight: Tensor | None = None,
    pos_weight: Tensor | float | None = None,
    reduction: Reduction = "mean",
) -> Tensor:
    """Cross entropy of logits against targets from 0 to 1, element by element.

    This is torch's `binary_cross_entropy_with_logits`: apply no sigmoid first. An infinite logit
    gives the loss's limit, which is 0 if the target agrees with it.

    Args:
        weight: Scales each element's loss. It has the prediction's rank, with size 1 on any axes
            that it repeats along, or is `(labels,)` for a prediction `(batch, labels)`.
        pos_weight: Scales the loss of the positives. A number, or shaped as `weight` is.

    Examples:
        >>> F.binary_cross_entropy(torch.zeros(2), torch.tensor([0, 1]))
        tensor(0.6931)
    """
    who = "binary_cross_entropy"
    logits, target = paired(who, prediction, target)
    weight = None if weight is None else as_weight(who, "weight", weight, logits)
    positive = None if pos_weight is None else as_weight(who, "pos_weight", pos_weight, logits)
    if is_known_finite(logits) and (weight is None or is_known_finite(target)):
        losses = nnf.binary_cross_entropy_with_logits(
            logits, target, weight, pos_weight=positive, reduction="none"
        )
        return reduce(losses, reduction)

    if weight is not None:
        logits, target = detached_at(weight == 0, logits), detached_at(weight == 0, target)
    # At an infinite logit torch gives NaN. The loss there is linear, and its slope may be 0.
    infinite = logits.isinf()
    target = detached_at(infinite, target)
    losses = nnf.binary_cross_entropy_with_logits(
        detached_at(infinite, logits), target, pos_weight=positive, reduction="none"
    )
    slope = torch.where(logits > 0, 1 - target, -target if positive is None else -target * positive)
    losses = torch.where(infinite, slope * logits.where(infinite & (slope != 0), 0), losses)
    return reduce(losses if weight is None else weighted(weight, losses), reduction)


@operation()
def kl_divergence(
    prediction: Tensor, target: Tensor, *, dim: int | None = None, reduction: Reduction = "mean"
) -> Tensor:
    """KL(target ‖ softmax(prediction)), one value per distribution.

    The prediction is logits or log-probabilities, and the target is probabilities of the same
    shape. `dim` is the class axis, required above rank 2. The mean is torch's `"batchmean"`.

    Examples:
        >>> F.kl_divergence(torch.zeros(1, 2), torch.tensor([[1.0, 0.0]]))
        tensor(0.6931)
    """
    logits, target = paired("kl_divergence", prediction, target)
    axis = class_axis("kl_divergence", logits, dim)
    # A class of probability 0 adds nothing, even where its logit is masked to minus infinity.
    absent = target == 0
    is_finite = is_known_finite(logits)
    predicted = logits.log_softmax(axis) if is_finite else _log_softmax(logits, target, axis)
    gap = target.masked_fill(absent, 1).log() - predicted.masked_fill(absent, 0)
    return reduce((target * gap).sum(axis), reduction)


@operation()
def mean_squared_error(
    prediction: Tensor, target: Tensor, *, reduction: Reduction = "mean"
) -> Tensor:
    """`(prediction - target)²`, element by element.

    Examples:
        >>> F.mean_squared_error(torch.tensor([1.0, 4.0]), torch.tensor([1.0, 2.0]))
        tensor(2.)
    """
    prediction, target = paired("mean_squared_error", prediction, target)
    return reduce(nnf.mse_loss(prediction, target, reduction="none"), reduction)


@operation()
def mean_absolute_error(
    prediction: Tensor, target: Tensor, *, reduction: Reduction = "mean"
) -> Tensor:
    """`|prediction - target|`, element by element. It serves as a metric too.

    Examples:
        >>> F.mean_absolute_error(torch.tensor([1.0, 4.0]), torch.tensor([1.0, 2.0]))
        tensor(1.)
    """
    prediction, target = paired("mean_absolute_error", prediction, target)
    return reduce(nnf.l1_loss(prediction, target, reduction="none"), reduction)


@operation()
def huber(
    prediction: Tensor, target: Tensor, *, delta: float = 1.0, reduction: Reduction = "mean"
) -> Tensor:
    """Half the squared error up to an error of `delta`, and linear beyond it.

    Examples:
        >>> F.huber(torch.tensor([0.5, 3.0]), torch.zeros(2), reduction="none")
        tensor([0.1250, 2.5000])
    """
    if not delta > 0:
        raise ValueError(f"huber: delta must be positive, got {delta}")
    prediction, target = paired("huber", prediction, target)
    return reduce(nnf.huber_loss(prediction, target, reduction="none", delta=delta), reduction)


@operation()
def log_cosh(prediction: Tensor, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """`log(cosh(prediction - target))`, accurate for tiny errors and finite for huge ones.

    Examples:
        >>> F.log_cosh(torch.tensor([1000.0]), torch.zeros(1))
        tensor(999.3068)
    """
    prediction, target = paired("log_cosh", prediction, target)
    error = prediction - target
    # cosh(x) = 1 + 2 sinh²(x/2) avoids cancellation. Past 20, the loss is linear in float64.
    near = error.clamp(-20, 20)
    curve = torch.log1p(2 * torch.sinh(near / 2).square())
    return reduce(torch.where(error == near, curve, error.abs() - math.log(2)), reduction)


@operation()
def poisson(
    prediction: Tensor,
    target: Tensor,
    *,
    log_input: bool = True,
    eps: float = 1e-8,
    reduction: Reduction = "mean",
) -> Tensor:
    """Negative log-likelihood of counts under a Poisson law, without the constant `log(target!)`.

    The prediction is the rate's logarithm or, with `log_input=False`, the rate, to which `eps` is
    added before the logarithm is taken.

    Examples:
        >>> F.poisson(torch.zeros(2), torch.tensor([0, 3]))
        tensor(1.)
    """
    prediction, target = paired("poisson", prediction, target)
    if log_input and is_known_finite(prediction):
        return reduce(nnf.poisson_nll_loss(prediction, target, reduction="none"), reduction)
    # Drop `target * log(rate)` where the rate is infinite, or the rate and the count are both 0.
    shifted = prediction if log_input else prediction + eps
    idle = (shifted == math.inf) | ((target == 0) & (shifted == (-math.inf if log_input else 0)))
    if log_input:
        return reduce(prediction.exp() - target * shifted.masked_fill(idle, 0), reduction)
    return reduce(prediction - target * shifted.masked_fill(idle, 1).log(), reduction)


@operation()
def cosine_similarity_loss(
    prediction: Tensor,
    target: Tensor,
    *,
    dim: int | None = None,
    eps: float = 1e-8,
    reduction: Reduction = "mean",
) -> Tensor:
    """One minus the cosine of the angle between vectors along `dim`, required above rank 2.

    Examples:
        >>> F.cosine_similarity_loss(torch.tensor([[2.0, 0.0]]), torch.tensor([[-1.0, 0.0]]))
        tensor(2.)
    """
    prediction, target = paired("cosine_similarity_loss", prediction, target)
    axis = vector_axis("cosine_similarity_loss", prediction, dim, "feature")
    return reduce(1 - nnf.cosine_similarity(prediction, target, axis, eps), reduction)
