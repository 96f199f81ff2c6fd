"""Softmax along the wrong axis or over one unit, and probabilities where logits belong."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from . import rule_layout, rule_reshape
from .axes import Axes, Axis, Event, Role, Use
from .records import Fate, Kind, Record, Suspicion
from .rule_alignment import label
from .rule_layout import sums_to_one
from .stack import module_name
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
        scored = self.event.op == "log_softmax" or "distributions" in module_name(step.frame)
        if scored and fate is Fate.SUMMED and self.classes in axes and self.classes.size > 1:
            self.confirm(step, "sums over the classes")
            return None
        return self

    def judged(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if not self.axis.among(samples):
            return
        if prediction.source is self.event:
            # Targets that sum to one along the same axis make this a loss over one list.
            listwise = target.shape == prediction.shape and self.axis in prediction.axes
            listwise = listwise and sums_to_one(step, target, prediction.axes.index(self.axis))
            if listwise or not self.classes:
                return
        elif self.classes and self.classes.size == 1 and len(self.event.after) == 2:
            return  # one weight per sample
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
    picked: bool = False  # has been indexed, as in a loop over experts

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
        return replace(self, weighting=True) if step.op == "mul" and not self.picked else None

    def consumed(self, step: Step, record: Record, axes: Axes, fate: Fate) -> Suspicion | None:
        if fate is Fate.PICKED and axes == (self.unit,):
            return replace(self, picked=True)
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


@dataclass(frozen=True)
class Chosen(Suspicion):
    """An argmax picked a sample for each class, out of as many classes as samples."""

    fact: str

    def combined(self, step: Step, operands: Sequence[Record]) -> None:
        labels = [each for each in operands if not each.learned and each.kind is not Kind.RULER]
        if step.op in ("eq", "ne") and labels:
            fact = f"{self.fact}, but {step} holds the result against each sample's label"
            step.flag("class-axis", fact, "pass the class axis as dim", at=self.event)

    def consumed(self, step: Step, record: Record, axes: Axes, fate: Fate) -> None:
        return None


@dataclass(frozen=True)
class Twice(Suspicion):
    """A sigmoid of what were probabilities already."""

    first: Event

    def judged(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if prediction.source is self.event:
            step.flag(
                "logits",
                f"sigmoid takes logits, but gets probabilities from {self.first.op} at {self.first.place}",
                "remove one of the two",
                at=self.event,
                causes=[self.first],
            )


def check_sigmoid(step: Step, given: Record, result: Record) -> None:
    if given.kind in (Kind.SIGMOID, Kind.PROBABILITIES):
        result.suspect(Twice(step.event, given.source))


def check_softmax(step: Step, scores: Record, axis: Axis, result: Record) -> None:
    if scores.kind is Kind.PROBABILITIES and scores.over is axis and axis.size > 1:
        _report_probabilities(step, scores)
    if axis.size == 1:
        if (axis.is_feature or axis.role is Role.INSERTED) and axis.source is None:
            fact = f"{step.op} over axis {scores.axes.index(axis)} of {scores}, which has size 1, gives the same value for every input"
            result.suspect(Constant(step.event, fact, axis))
        return
    if rule_reshape.check_used(step, (axis,), Use.POSITIONS):
        return
    is_scores = scores.kind is Kind.SCORES
    if is_scores and axis is scores.axes[-1]:
        rule_layout.check_keys(step, scores, axis)
        return
    others = [e for e in scores.axes if e is not axis and (e.size > 1 or e.is_feature)]
    if not others or (axis.is_feature and not is_scores):
        return
    classes = next((each for each in others if each.is_feature and not each.is_heads), None)
    # In a table of similarities, either axis may be normalized.
    if len(others) == 1 and not classes and (is_scores or others[0].size == axis.size):
        return
    fact = f"{step.op} normalizes {scores} over {label(scores, axis)}"
    if axis.root.batch and not axis.among(others) and any(each.size > 1 for each in others):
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
        if record.shape == (axis.size,) * 2 and axis.varies and not axis.is_feature:
            if record.axes[1].is_feature:
                fact = f"{step.op} runs along the batch of {record}"
                result.suspect(Chosen(step.event, fact))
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
    if op == "nll_loss" and kind is Kind.LOG_PROBABILITIES and over in prediction.axes[:1]:
        if (
            len(prediction.axes) == 2
            and prediction.shape[0] not in (1, prediction.shape[1])
            and not over.is_feature
        ):
            fact = f"{prediction.source.op} normalizes {prediction} over axis 0"
            Across(prediction.source, fact, over, classes, False).confirm(
                step, "takes that axis for the batch"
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
