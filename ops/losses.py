"""Torch's losses."""

from typing import Any

from .signature import Signature, broadcasting, unary
from .table import operators


@operators("cross_entropy nll_loss multi_margin_loss", "input target")
def class_loss(input: Any, reduction: str = "mean") -> Signature:
    samples = [axis for axis in range(input.ndim) if axis != min(1, input.ndim - 1)]
    return unary(input, samples if reduction == "none" else ())


@operators(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div soft_margin_loss
    binary_cross_entropy_with_logits poisson_nll_loss gaussian_nll_loss hinge_embedding_loss""",
    "input target",
)
@operators("multilabel_soft_margin_loss", "input target per_sample=True")
def elementwise_loss(
    input: Any, target: Any, reduction: str = "mean", per_sample: bool = False
) -> Signature:
    both = broadcasting(input, target)
    kept = both.result[:-1] if per_sample else both.result
    return both._replace(result=kept if reduction == "none" else ())


@operators("ctc_loss", "input|log_probs target|targets")
def ctc_loss(input: Any, reduction: str = "mean") -> Signature:
    return unary(input, range(1, input.ndim - 1) if reduction == "none" else ())
