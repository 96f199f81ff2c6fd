"""The loss for a sequence whose alignment with its labels is unknown."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nnf

from ...shapes.errors import ShapeError, format_dtype, format_shape
from ...shapes.requirements import agree
from ...shapes.spec import Spec
from ..nonfinite import detached_at, is_known_finite
from ..operation import operation
from .targets import require_tensors, scores
from .totals import Reduction, reduce


def _ctc_shape(prediction: Any, target: Any, *, reduction: str = "mean", **options: Any) -> Spec:
    if not isinstance(prediction, Spec):
        require_tensors("ctc", prediction=prediction, target=target)
    ranked = (prediction.ndim, target.ndim) == (3, 2)
    if not ranked or not agree(prediction.shape[0], target.shape[0]):
        time_first = ranked and prediction.shape[1] == target.shape[0]
        raise ShapeError(
            "expected prediction (batch, time, classes) and target (batch, labels), "
            f"got {format_shape(prediction.shape)} and {format_shape(target.shape)}",
            hint="the batch comes first: use prediction.transpose(0, 1)" if time_first else None,
        )
    if target.dtype.is_floating_point:
        fact = f"expected integer class indices, got {format_dtype(target.dtype)}"
        raise ShapeError(fact, hint="use target.long()")
    shape = prediction.shape[:1] if reduction == "none" else ()
    return Spec(shape, torch.promote_types(prediction.dtype, torch.float32))


@operation(_ctc_shape)
def ctc(
    prediction: Tensor,
    target: Tensor,
    *,
    prediction_lengths: Tensor | Sequence[int] | None = None,
    target_lengths: Tensor | Sequence[int] | None = None,
    blank: int = 0,
    zero_infinity: bool = False,
    reduction: Reduction = "mean",
) -> Tensor:
    """Connectionist temporal classification, one value per sequence.

    Unlike torch's `ctc_loss`, it takes logits, with the batch first. As there, the mean first
    divides each sequence's loss by its number of labels.

    Args:
        prediction: Logits or log-probabilities, `(batch, time, classes)`.
        target: Class indices, `(batch, labels)`, padded at the end.
        prediction_lengths: The number of frames in each sequence. By default, all of them.
        target_lengths: The number of labels in each. By default, those before the first that is
            `blank` or negative.
        blank: The class that stands for no label.
        zero_infinity: Count a sequence that is too short for its labels as 0, and not as infinity.

    Examples:
        >>> F.ctc(torch.zeros(1, 2, 2), torch.tensor([[1, 0]]))  # Three of the four paths spell 1.
        tensor(0.2877)
    """
    logits = scores("ctc", prediction)
    batch, time, classes = logits.shape
    if not 0 <= blank < classes:
        raise ValueError(f"ctc: blank must be a class from 0 to {classes - 1}, got {blank}")

    target = target.long()
    if prediction_lengths is None:
        prediction_lengths = torch.full((batch,), time)
    if target_lengths is None:
        target_lengths = ((target != blank) & (target >= 0)).cumprod(1).sum(1)
    frames = _lengths("prediction_lengths", prediction_lengths, batch)
    labels = _lengths("target_lengths", target_lengths, batch)

    # Torch's kernel silently reads out of bounds for a label that is not a class. It already
    # synchronizes with the device to read the lengths, so checking the labels adds no wait.
    used = torch.arange(target.shape[1], device=target.device) < labels.to(target.device)[:, None]
    if (used & ((target < 0) | (target >= classes) | (target == blank))).any():
        raise ValueError(f"ctc: a label must be a class below {classes}, other than blank={blank}")

    log_probabilities = _log_softmax(logits, frames).transpose(0, 1)
    losses = nnf.ctc_loss(log_probabilities, target, frames, labels, blank, "none", zero_infinity)
    if reduction == "mean":
        losses = losses / labels.to(losses.device).clamp(min=1)
    return reduce(losses, reduction)


def _log_softmax(logits: Tensor, frames: Tensor) -> Tensor:
    """`log_softmax`, without torch's NaN gradients at padded frames and at masked classes."""
    if is_known_finite(logits):
        return logits.log_softmax(2)
    steps = torch.arange(logits.shape[1], device=logits.device)
    padding = steps >= frames.to(logits.device)[:, None]
    log_probabilities = detached_at(padding[..., None], logits).log_softmax(2)
    return detached_at(log_probabilities == -torch.inf, log_probabilities)


def _lengths(name: str, lengths: Tensor | Sequence[int], batch: int) -> Tensor:
    lengths = torch.as_tensor(lengths)
    if lengths.shape != (batch,) or lengths.is_floating_point():
        raise ShapeError(
            f"expected {name} to be integers of shape ({batch},), "
            f"got {format_dtype(lengths.dtype)} {format_shape(lengths.shape)}",
            who="ctc",
        )
    return lengths
