"""A loss shows which axes hold samples, which confirms or clears earlier suspicions.

One mistake shows in several ways, so the first check here that reports it ends the search.
"""

from ..axes import Axes, Use
from ..records import Kind
from ..step import Step
from . import alignment, broadcast, layout, one_unit, pairing, reshape, softmax
from .subscriptions import check


@check("class_loss", "class-axis")
def _class_loss(step: Step) -> None:
    prediction, target = step.first, step.operand("target")
    for classes in step.removed:
        _ = (
            reshape.check_used(step, (classes,), Use.FEATURES)
            or layout.check_class_axis(step, prediction, target, prediction.axes.index(classes))
            or softmax.check_likelihood(step, prediction, classes)
            or one_unit.check_one_class(step, prediction, classes)
            or pairing.check_targets(step, prediction, target, step.pairs)
        )
        _decide_suspicions(step, tuple(axis for axis in prediction.axes if axis is not classes))


@check("elementwise_loss")
def _elementwise_loss(step: Step) -> None:
    prediction, target = step.first, step.operand("target")
    if not broadcast.check_loss(step, prediction, target):
        pairs = list(zip(prediction.axes[::-1], target.axes[::-1], strict=False))
        if not pairing.check_targets(step, prediction, target, pairs):
            alignment.check_alignment(step, prediction, target)
        _decide_suspicions(step, prediction.axes[:1])


def _decide_suspicions(step: Step, samples: Axes) -> None:
    prediction, target = step.first, step.operand("target")
    reshaped_alike = prediction.shaped.before == target.shaped.before
    if not (reshaped_alike or any(axis.scramble for axis in target.axes)):
        reshape.check_used(step, prediction.axes, Use.SAMPLES)
    for suspicion in prediction.suspicions:
        suspicion.on_loss(step, prediction, target, samples)


@check("sum mean nansum nanmean")
def _hand_written_loss(step: Step) -> None:
    errors = step.first
    if errors.kind is Kind.ERROR:
        reshape.check_used(step, errors.axes, Use.SAMPLES)
        for suspicion in errors.suspicions:
            suspicion.on_loss(step, errors, errors, errors.axes[:1])
