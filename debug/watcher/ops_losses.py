"""Losses, which say which axes hold samples and so decide what was only suspected."""

from __future__ import annotations

from . import (
    rule_alignment,
    rule_broadcast,
    rule_layout,
    rule_logits,
    rule_one_unit,
    rule_pairing,
    rule_reshape,
    rule_softmax,
)
from .axes import Axes, Use, broadcast, unify
from .records import Record
from .step import Step, family


@family("cross_entropy nll_loss multi_margin_loss")
def classification(step: Step) -> None:
    prediction, target = step.first, step.of(step.arg(1, "target"))
    if not prediction.axes:
        return
    dim = min(1, len(prediction.axes) - 1)
    classes = prediction.axes[dim]
    samples = prediction.axes[:dim] + prediction.axes[dim + 1 :]
    soft = len(target.axes) == len(prediction.axes)
    pairs = list(zip(prediction.axes if soft else samples, target.axes, strict=False))

    unlogged = rule_logits.check_loss(step, prediction)
    if not (
        rule_reshape.check_used(step, (classes,), Use.FEATURES)
        or rule_layout.check_class_axis(step, prediction, target, dim)
        or rule_softmax.check_likelihood(step, prediction, classes)
        or rule_one_unit.check_one_class(step, prediction, classes)
        or rule_pairing.check_targets(step, prediction, target, pairs)
    ):
        for pair in pairs:
            unify(*pair)
    _judge(step, prediction, target, samples)
    step.computed(samples if step.event.after else (), [unlogged])


@family(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div soft_margin_loss
    binary_cross_entropy_with_logits poisson_nll_loss gaussian_nll_loss hinge_embedding_loss
    multilabel_soft_margin_loss"""
)
def elementwise_loss(step: Step) -> None:
    prediction, target = step.first, step.of(step.arg(1, "target"))
    rule_logits.check_loss(step, prediction)
    if not rule_broadcast.check_loss(step, prediction, target):
        pairs = list(zip(prediction.axes[::-1], target.axes[::-1], strict=False))
        if not rule_pairing.check_targets(step, prediction, target, pairs):
            rule_alignment.line_up(step, prediction, target)
        _judge(step, prediction, target, prediction.axes[:1])
    axes = broadcast([prediction.axes, target.axes])
    if step.event.after in ((), tuple(axis.size for axis in axes)):
        step.computed(axes if step.event.after else (), ())


@family("ctc_loss")
def alignment_loss(step: Step) -> None:
    rule_logits.check_loss(step, step.first)
    rule_softmax.check_likelihood(step, step.first, step.first.axes[-1])


def _judge(step: Step, prediction: Record, target: Record, samples: Axes) -> None:
    reshaped_alike = prediction.shaped.before == target.shaped.before
    if not (reshaped_alike or any(axis.scramble for axis in target.axes)):
        rule_reshape.check_used(step, prediction.axes, Use.SAMPLES)
    for suspicion in prediction.suspicions:
        suspicion.judged(step, prediction, target, samples)
