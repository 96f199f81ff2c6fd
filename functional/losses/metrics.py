"""Metrics. Each takes `(prediction, target)`, never broadcasts, and returns a scalar tensor.

The binary metrics count every element, so over several labels they are micro-averages. A
prediction is positive above `threshold`, which is 0 for logits: pass 0.5 for probabilities. A
target is positive above 0.5. A ratio with nothing to count is 0.
"""

from __future__ import annotations

from torch import Tensor

from ...shapes.errors import ShapeError, format_shape
from .targets import class_axis, holds_probabilities, require_same_shape, require_tensors, scores
from .totals import ratio, total


def accuracy(
    prediction: Tensor,
    target: Tensor,
    *,
    dim: int | None = None,
    threshold: float | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """The share of predictions that are right. One that holds a NaN never is.

    | Prediction | Target | Right when |
    |---|---|---|
    | logits with a class axis | as `cross_entropy` takes it | the top class is the target's |
    | one logit per sample, `(batch,)` or `(batch, 1)` | the same shape | both say yes, or no |
    | any floats, with `threshold` | the same shape | both say yes, or no, element by element |
    | integer class indices | the same shape | they are equal |

    Args:
        dim: The class axis, required above rank 2.
        threshold: A prediction above it says yes. Pass 0 for logits and 0.5 for probabilities.
        ignore_index: Targets with this value are left out.

    Examples:
        >>> F.accuracy(torch.tensor([[2.0, 1.0], [0.0, 3.0]]), torch.tensor([0, 0]))
        tensor(0.5000)
    """
    require_tensors("accuracy", prediction=prediction, target=target)
    if dim is not None and threshold is not None:
        raise ValueError("accuracy: pass dim for a choice of one class or threshold, not both")
    if not prediction.is_floating_point() and threshold is None:
        require_same_shape("accuracy", prediction, target)
        return _hit_rate(prediction == target, target, ignore_index)
    if threshold is not None or (dim is None and prediction.shape[1:] in ((), (1,))):
        predicted, truth = _decisions("accuracy", prediction, target, threshold or 0.0)
        return _hit_rate((predicted == truth) & ~prediction.isnan(), target, ignore_index)
    try:
        axis, target = _classes("accuracy", prediction, target, dim)
    except ShapeError as error:
        if prediction.shape == target.shape:
            error.within(None, "for a yes or no in each element, pass threshold=0.0")
        raise
    best, chosen = prediction.max(axis)
    return _hit_rate((chosen == target) & ~best.isnan(), target, ignore_index)


def top_k_accuracy(
    prediction: Tensor,
    target: Tensor,
    *,
    k: int = 5,
    dim: int | None = None,
    ignore_index: int = -100,
) -> Tensor:
    """The share of targets that are among the `k` highest logits. Shapes are `cross_entropy`'s.

    Examples:
        >>> F.top_k_accuracy(torch.tensor([[3.0, 2.0, 1.0]]), torch.tensor([1]), k=2)
        tensor(1.)
    """
    require_tensors("top_k_accuracy", prediction=prediction, target=target)
    axis, target = _classes("top_k_accuracy", scores("top_k_accuracy", prediction), target, dim)
    if not 1 <= k <= prediction.shape[axis]:
        raise ShapeError(
            f"k must be from 1 to the {prediction.shape[axis]} classes of "
            f"prediction {format_shape(prediction.shape)}, got {k}",
            who="top_k_accuracy",
        )
    best, chosen = prediction.topk(k, axis)
    hits = (chosen == target.unsqueeze(axis)).any(axis) & ~best.isnan().any(axis)
    return _hit_rate(hits, target, ignore_index)


def precision(prediction: Tensor, target: Tensor, *, threshold: float = 0.0) -> Tensor:
    """The share of predictions above `threshold` whose target is positive.

    Examples:
        >>> F.precision(torch.tensor([2.0, 1.0, -1.0]), torch.tensor([1, 0, 0]))
        tensor(0.5000)
    """
    predicted, truth = _decisions("precision", prediction, target, threshold)
    return ratio((predicted & truth).sum(), predicted.sum())


def recall(prediction: Tensor, target: Tensor, *, threshold: float = 0.0) -> Tensor:
    """The share of positive targets whose prediction is above `threshold`.

    Examples:
        >>> F.recall(torch.tensor([2.0, 1.0, -1.0]), torch.tensor([1, 0, 1]))
        tensor(0.5000)
    """
    predicted, truth = _decisions("recall", prediction, target, threshold)
    return ratio((predicted & truth).sum(), truth.sum())


def sensitivity(prediction: Tensor, target: Tensor, *, threshold: float = 0.0) -> Tensor:
    """`recall`, under the name that goes with `specificity`."""
    require_same_shape("sensitivity", prediction, target)
    return recall(prediction, target, threshold=threshold)


def specificity(prediction: Tensor, target: Tensor, *, threshold: float = 0.0) -> Tensor:
    """The share of negative targets whose prediction is not above `threshold`.

    Examples:
        >>> F.specificity(torch.tensor([2.0, 1.0, -1.0]), torch.tensor([1, 0, 0]))
        tensor(0.5000)
    """
    predicted, truth = _decisions("specificity", prediction, target, threshold)
    return ratio((~predicted & ~truth).sum(), (~truth).sum())


def true_positives(prediction: Tensor, target: Tensor, *, threshold: float = 0.0) -> Tensor:
    """How many positive targets have a prediction above `threshold`."""
    predicted, truth = _decisions("true_positives", prediction, target, threshold)
    return total(predicted & truth)


def false_positives(prediction: Tensor, target: Tensor, *, threshold: float = 0.0) -> Tensor:
    """How many negative targets have a prediction above `threshold`."""
    predicted, truth = _decisions("false_positives", prediction, target, threshold)
    return total(predicted & ~truth)


def true_negatives(prediction: Tensor, target: Tensor, *, threshold: float = 0.0) -> Tensor:
    """How many negative targets have a prediction that is not above `threshold`."""
    predicted, truth = _decisions("true_negatives", prediction, target, threshold)
    return total(~predicted & ~truth)


def false_negatives(prediction: Tensor, target: Tensor, *, threshold: float = 0.0) -> Tensor:
    """How many positive targets have a prediction that is not above `threshold`."""
    predicted, truth = _decisions("false_negatives", prediction, target, threshold)
    return total(~predicted & truth)


def _decisions(
    who: str, prediction: Tensor, target: Tensor, threshold: float
) -> tuple[Tensor, Tensor]:
    require_same_shape(who, prediction, target)
    if prediction.is_floating_point():
        # Compared with a half-precision tensor, the threshold itself would be rounded.
        prediction = scores(who, prediction)
    return prediction > threshold, target > 0.5


def _classes(who: str, prediction: Tensor, target: Tensor, dim: int | None) -> tuple[int, Tensor]:
    axis = class_axis(who, prediction, dim)
    soft = holds_probabilities(who, prediction, target, axis)
    return axis, target.argmax(axis) if soft else target


def _hit_rate(hits: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    # In uint8, -100 would wrap around to class 156.
    kept = (target if target.is_floating_point() else target.long()) != ignore_index
    return ratio((hits & kept).sum(), kept.sum())
