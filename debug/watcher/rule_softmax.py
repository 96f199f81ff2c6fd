"""Softmax along the wrong axis or over one unit, and probabilities where logits belong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from . import rule_layout, rule_reshape
from .axes import Axes, Axis, Role, Use
from .records import Fate, Kind, Record, Suspicion
from .rule_alignment import label
from .step import Step

_NORMALIZED = (Kind.PROBABILITIES, Kind.LOG_PROBABILITIES)
_THRESHOLDS = frozenset({"gt", "ge", "lt", "le", "round"})
_ONE_LOGIT = "for one logit use sigmoid, or binary_cross_entropy_with_logits as the loss"


@dataclass(frozen=True)
class Across(Suspicion):
    """A softmax over an axis of data. Attention and pooling go on to sum over that axis."""

    fact: str
    axis: Axis
    classes: Axis | None  # the features that it might have been meant for
    scores: bool  # of attention, whose keys are the last axis

    def consumed(self, step: Step, record: Record, axes: Axes, fate: Fate) -> Suspicion | None:
        if self.axis.among(axes):
            return None
        if self.event.op == "log_softmax" and fate is Fate.SUMMED and self.classes in axes:
            self.confirm(step, "sums over the classes")
            return None
        return self

    def judged(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        # Targets that were normalized the same way make a loss over one list.
        listwise = target is not prediction and target.kind in _NORMALIZED
        listwise = listwise and target.over is not None and target.over.size == self.axis.size
        direct = prediction.source is self.event
        if self.axis.among(samples) and not (
            listwise and not target.axes[-1].same(target.over or self.axis)
        ):
            if self.classes or not direct:
                self.confirm(step, "takes that axis for the batch")

    def confirm(self, step: Step, why: str) -> None:
        hint = "normalize each sample over its own classes or positions, not across the batch"
        step.flag("softmax-axis", f"{self.fact}, but {step} {why}", hint, at=self.event)


@dataclass(frozen=True)
class Constant(Suspicion):
    """A softmax or argmax over a layer's one unit. A gate with one expert does that rightly."""

    fact: str
    unit: Axis
    weighting: bool = False  # has been multiplied into something else

    def combined(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        if self.weighting:
            return None
        if self.event.op.startswith("arg") or self.event.op == "max":
            if step.op in ("eq", "ne") and len(operands) == 2:
                self.confirm(step, "threshold the logit instead, or apply sigmoid to it")
            return None
        if len(operands) == 1:
            if step.op in _THRESHOLDS and len(operands[0].axes) <= 2 and step.arg(1) != 0:
                self.confirm(step, _ONE_LOGIT)
            return self
        if step.op == "sub" and operands[0].shape == operands[1].shape:
            return self
        return replace(self, weighting=True) if step.op == "mul" else None

    def consumed(self, step: Step, record: Record, axes: Axes, fate: Fate) -> Suspicion | None:
        pools = fate is Fate.CONTRACTED and step.op != "linear" and not self.weighting
        pools |= step.op == "sum" and self.weighting and len(axes) == 1
        if pools and all(axis.size > 1 and axis.role is Role.DATA for axis in axes) and axes:
            self.confirm(step, "to pool, take the softmax over the positions; to gate, use sigmoid")
        return None

    def judged(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if not self.weighting:
            self.confirm(step, _ONE_LOGIT)

    def confirm(self, step: Step, hint: str) -> None:
        step.flag("one-unit", f"{self.fact}, and {step} relies on it", hint, at=self.event)


def check_softmax(step: Step, scores: Record, axis: Axis, result: Record) -> None:
    if scores.kind is Kind.PROBABILITIES and scores.over is axis and axis.size > 1:
        _report_probabilities(step, scores)
    if axis.size == 1:
        if axis.is_feature and axis.source is None:
            fact = f"{step.op} over the one unit of {scores} gives the same value for every input"
            result.suspect(Constant(step.event, fact, axis))
        return
    if rule_reshape.check_used(step, (axis,), Use.POSITIONS):
        return
    is_scores = scores.kind is Kind.SCORES
    if is_scores and axis is scores.axes[-1]:
        rule_layout.check_keys(step, scores, axis)
        return
    others = [each for each in scores.axes if each is not axis and each.size > 1]
    if not others or (axis.is_feature and not is_scores):
        return
    classes = next((each for each in others if each.is_feature and not each.is_heads), None)
    # In a table of similarities, either axis may be normalized.
    if len(others) == 1 and not classes and (is_scores or others[0].size == axis.size):
        return
    fact = f"{step.op} normalizes {scores} over {label(scores, axis)}"
    if axis.root.batch and not axis.among(others):
        step.flag("softmax-axis", f"{fact}, so samples are mixed", "pass the axis of the classes")
    elif axis is not scores.axes[-1] or classes:
        result.suspect(Across(step.event, fact, axis, classes, is_scores))


def check_weights(step: Step, weights: Record, summed: Axis) -> None:
    """Report attention weights that are summed along another axis than they were normalized."""
    if (
        weights.kind is not Kind.PROBABILITIES
        or summed is weights.over
        or weights.arranged
        and weights.shaped.time > weights.source.time
    ):
        return
    for across in weights.suspicions:
        if isinstance(across, Across) and across.scores and across.event is weights.source:
            step.flag(
                "softmax-axis",
                f"{across.fact}, but {step} sums over the keys, which are {label(weights, summed)}",
                "normalize over the keys, not the queries, heads or batch: pass dim=-1",
                at=across.event,
            )


def check_reduced(step: Step, record: Record, axis: Axis, result: Record) -> None:
    if step.op == "logsumexp" and record.kind is Kind.PROBABILITIES and record.over is axis:
        _report_probabilities(step, record)
    if step.op in ("argmax", "argmin", "max"):
        check_classes(step, record, axis)
        if axis.size == 1 and axis.is_feature and axis.source is None and record.over is not axis:
            fact = f"{step.op} over the one unit of {record} always gives index 0"
            result.suspect(Constant(step.event, fact, axis))


def check_classes(step: Step, record: Record, classes: Axis) -> None:
    """Report a choice among classes whose probabilities were normalized across the samples."""
    if record.kind in _NORMALIZED and len(record.axes) == 2:
        for across in record.suspicions:
            if isinstance(across, Across) and across.classes is classes:
                across.confirm(step, "chooses among the classes")


def check_loss_input(step: Step, prediction: Record, classes: Axis | None) -> None:
    """Check that a loss gets what it takes: logits, probabilities or their logarithms."""
    op, kind, over = step.op, prediction.kind, prediction.over
    if classes and classes.size == 1 and classes.is_feature and op == "cross_entropy":
        fact = f"{op} takes a softmax over the one class of {prediction}, so it is always zero"
        step.flag("one-unit", fact, _ONE_LOGIT, causes=[classes.born])
    elif op in ("cross_entropy", "binary_cross_entropy_with_logits"):
        if kind in (Kind.PROBABILITIES, Kind.SIGMOID):
            _report_probabilities(step, prediction)
    elif op in ("nll_loss", "kl_div", "ctc_loss"):
        if kind in (Kind.PROBABILITIES, Kind.SIGMOID, Kind.LOGITS):
            what = "raw logits" if kind is Kind.LOGITS else "probabilities"
            source = prediction.source
            step.flag(
                "logits",
                f"{op} takes log-probabilities, but gets {what} from {source.op} at {source.place}",
                "apply log_softmax to the logits" + ", or use cross_entropy" * (op == "nll_loss"),
                causes=[source],
            )
    if classes and kind is Kind.LOG_PROBABILITIES and over and over.is_feature:
        if not over.among([classes]) and over.among(prediction.axes) and not classes.is_feature:
            step.flag(
                "class-axis",
                f"{op} reads the classes from {label(prediction, classes)} of {prediction}, but "
                f"{prediction.source.op} at {prediction.source.place} normalized another axis",
                "move the class axis with transpose or permute",
                causes=[prediction.source],
            )


def _report_probabilities(step: Step, record: Record) -> None:
    source = record.source
    step.flag(
        "logits",
        f"{step.op} takes logits, but gets probabilities from {source.op} at {source.place}",
        f"remove that {source.op} and pass the logits",
        causes=[source],
    )
