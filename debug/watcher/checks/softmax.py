"""Softmax and argmax along the wrong axis."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from ....ops.signature import Removal, Role
from ..axes import Axes, Axis, Use, leaves
from ..causes import MOVES
from ..records import Kind, Record, Suspicion
from ..stack import module_name
from ..step import Step
from . import layout, reshape
from .pairing import label
from .subscriptions import check

_HINT = "pass the dim of each sample's own classes or positions, not that of the batch"
_ROUTES = ("argmax", "max", "topk")


@dataclass(frozen=True)
class OverData(Suspicion):
    """A softmax over samples or positions. It is correct if a sum over that axis follows."""

    fact: str
    axis: Axis
    classes: Axis | None  # the features that it might have been meant for
    scores: bool  # whether it was of attention scores, whose keys are the last axis
    leading: bool  # whether `axis` came first
    table: bool  # whether it is a similarity matrix, which may be normalized either way
    poolable: Axes = ()  # the other axes, if a layer of one unit made the scores
    logged: bool = False
    pooled_by: set[str] = field(default_factory=set)
    totalled: set[Axis] = field(default_factory=set)  # other axes, along which it was summed

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        ours = next((each for each in operands if each.source is self.event), None)
        summing = self._labels_sum_along(step, ours) if ours and step.op == "mul" else []
        if self.axis in summing:
            return None
        if self.classes in summing:
            self.confirm(step, "holds it against labels that sum to one over the classes")
            return None
        return replace(self, logged=True) if ours and step.op == "log" else self

    def _labels_sum_along(self, step: Step, ours: Record) -> list[Axis]:
        """The axes along which the labels of a hand-written likelihood or overlap sum to one."""
        labels = next((each for each in step.records if not each.learned), None)
        is_loss = ours.kind is Kind.LOG_PROBABILITIES or len(ours.axes) > 3
        if not (is_loss and labels and labels.shape == ours.shape and self.axis in ours.axes):
            return []
        return [a for i, a in enumerate(ours.axes) if layout.sums_to_one(step, labels, i)]

    def on_removal(
        self, step: Step, record: Record, axes: Axes, removal: Removal
    ) -> Suspicion | None:
        if self.axis.among(axes):
            if step.event.after:
                self.pooled_by.add(step.op)
            return None
        if step.op == "sum" and record.source is self.event and len(axes) == 1:
            self.totalled.add(axes[0])
        pools = step.op == "sum" and len(axes) == 1 and axes[0].among(self.poolable)
        if pools and layout.layer_features(record.axes):
            fact = f"{self.fact}, but {step} pools over {label(record, axes[0])}"
            step.flag("softmax-axis", fact, _HINT, at=self.event, unless=self.is_pooled)
        if self.table and len(record.axes) > 2:
            return replace(self, table=False)  # it has weighted some values
        logged = self.logged or self.event.op == "log_softmax"
        is_likelihood = logged or "distributions" in module_name(step.frame)
        count = self.classes.size if self.classes else 1
        over_classes = count > 1 and any(axis.is_feature and axis.size == count for axis in axes)
        if is_likelihood and removal is Removal.SUMMED and over_classes:
            self.confirm(step, "sums over the classes")
            return None
        return self

    def on_loss(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if prediction.source is self.event:
            wrong = bool(self.classes) and self.axis.among(samples)
            wrong = wrong and not self._is_listwise(step, prediction, target)
        else:
            # Positions, or samples with one weight each, may be reweighted and never summed.
            one_each = len(self.event.after) == 2 and 1 in self.event.after
            wrong = (
                self.leading
                and self.axis.among(leaves(samples)[:1])
                and not (one_each or self.table)
            )
        if wrong:
            self.confirm(step, "takes that axis for the batch")

    def _is_listwise(self, step: Step, prediction: Record, target: Record) -> bool:
        """Whether the targets sum to one along the same axis, which makes the batch one list."""
        if target.shape != prediction.shape or self.axis not in prediction.axes:
            return False
        names_the_batch = self.leading and step.kwargs.get("reduction") == "batchmean"
        if names_the_batch and prediction.shape[-1] > 1:
            return False
        return layout.sums_to_one(step, target, prediction.axes.index(self.axis))

    def is_pooled(self) -> bool:
        return bool(self.pooled_by)

    def is_totalled(self, axis: Axis) -> bool:
        """Whether the weights' own sum was taken along `axis`, to make a weighted mean."""
        return axis in self.totalled

    def confirm(self, step: Step, why: str) -> None:
        step.flag("softmax-axis", f"{self.fact}, but {step} {why}", _HINT, at=self.event)


@dataclass(frozen=True)
class OverPiece(Suspicion):
    """A softmax over one of the axes that a layer's units were split into, such as the actions."""

    fact: str
    axis: Axis
    valued: Axis | None = None  # another of them, along which it was multiplied by a range

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        ours, *others = sorted(operands, key=lambda each: each.source is not self.event)
        if step.op != "mul" or len(others) != 1 or ours.kind is not Kind.PROBABILITIES:
            return None
        pairs = zip(ours.axes[::-1], others[0].axes[::-1], strict=False)
        met = [(axis, values) for axis, values in pairs if values.varies]
        is_range = len(met) == 1 and others[0].kind is Kind.RANGE
        is_sibling = is_range and met[0][0] is not self.axis and met[0][0].whole is self.axis.whole
        return replace(self, valued=met[0][0]) if is_sibling else None

    def on_removal(self, step: Step, record: Record, axes: Axes, removal: Removal) -> None:
        if step.op == "sum" and axes == (self.valued,):
            fact = f"{self.fact}, but {step} takes an expectation over axis {step.dim()}"
            step.flag("softmax-axis", fact, f"pass dim={step.dim()}", at=self.event)


@dataclass(frozen=True)
class WrongArgmax(Suspicion):
    """An argmax picked a sample or a position for each class, of which there are as many."""

    fact: str

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> None:
        labels = [each for each in operands if not each.learned and each.kind is not Kind.RANGE]
        if step.op in ("eq", "ne") and labels:
            fact = f"{self.fact}, but {step} holds the result against each sample's label"
            step.flag("class-axis", fact, "pass the class axis as dim", at=self.event)

    def on_removal(self, step: Step, record: Record, axes: Axes, removal: Removal) -> None:
        return None


@check("softmax", "softmax-axis")
def _softmax(step: Step) -> None:
    """Suspect a softmax over anything but a layer's units or the keys of attention."""
    scores, (axis,), result = step.first, step.removed, step.result
    if axis.size == 1 or reshape.check_used(step, (axis,), Use.POSITIONS):
        return
    is_scores = scores.kind is Kind.SCORES
    if is_scores and axis is scores.axes[-1]:
        layout.check_keys(step, scores, axis)
        return
    others = [e for e in scores.axes if e is not axis and (e.size > 1 or e.is_feature)]
    fact = f"{step.op} normalizes {scores} over {label(scores, axis)}"
    if axis.is_feature and axis.whole and not is_scores:
        plainly = f"{step.op} normalizes {scores} over axis {scores.axes.index(axis)}"
        result.suspect(OverPiece(step.event, plainly, axis))
    if not others or (axis.is_feature and not is_scores):
        return
    classes = next((each for each in others if each.is_feature and not each.is_heads), None)
    is_table = len(others) == 1 and not classes and (is_scores or others[0].size == axis.size)
    is_scorer = scores.source.op == "linear" and scores.source.after[-1] == 1
    leading, poolable = axis is scores.axes[0], tuple(others) * is_scorer
    softmax = OverData(step.event, fact, axis, classes, is_scores, leading, is_table, poolable)
    if axis is not scores.axes[-1] or classes or is_scorer:
        result.suspect(softmax)
    mixes = not (is_table or axis.among(others)) and any(each.size > 1 for each in others)
    if axis.root.batch and mixes:
        fact += ", so samples are mixed"
        step.flag("softmax-axis", fact, _HINT, unless=softmax.is_pooled)
    elif _are_chosen_units(scores) and axis.role is Role.DATA:
        fact += f", and not over the units that {scores.axes[-1].born} chose for each"
        step.flag(
            "softmax-axis",
            fact,
            "pass dim=-1",
            unless=lambda: bool(softmax.pooled_by - {"getitem"}),
        )


def _are_chosen_units(record: Record) -> bool:
    """Whether each row holds the largest few of a layer's units, as a router's experts."""
    chosen = record.axes[-1]
    by_topk = (each for each in record.changes if each.event is chosen.born)
    return (
        chosen.born.op == "topk"
        and chosen.size > 1
        and any(c.before[-1].is_feature for c in by_topk)
    )


@check("matmul einsum tensordot")
def _weighted_sum(step: Step) -> None:
    batch = [ours for ours, _ in step.pairs if ours not in step.removed]
    for summed in (ours for ours, _ in step.pairs if ours in step.removed):
        _check_weights(step, step.first, summed, batch)


def _check_weights(step: Step, weights: Record, summed: Axis, batch: Sequence[Axis]) -> None:
    """Report attention weights that are summed along another axis than they were normalized."""
    if weights.kind is not Kind.PROBABILITIES or summed is weights.over:
        return
    since = (each.event for each in weights.changes if each.event.time > weights.source.time)
    as_they_were = not any(event.op in MOVES for event in since)
    for softmax in weights.suspicions:
        if not isinstance(softmax, OverData) or softmax.event is not weights.source:
            continue
        over_batch = softmax.leading and softmax.axis in batch and not summed.is_feature
        is_attention = softmax.scores and (not softmax.table or summed.same(softmax.axis))
        if over_batch or (is_attention and as_they_were):
            keys = label(weights, summed)
            step.flag(
                "softmax-axis",
                f"{softmax.fact}, but {step} sums over the keys, which are {keys}",
                "normalize over the keys, not the queries, heads or batch: pass dim=-1",
                at=softmax.event,
                unless=partial(softmax.is_totalled, summed),
            )


@check("argmax argmin max")
def _argmax(step: Step) -> None:
    if len(step.removed) != 1:
        return
    record, (axis,), result = step.first, step.removed, step.made[len(step.results) - 1]
    if axis.role is not Role.DATA or axis.size == 1:
        return
    for units in layout.layer_features(record.axes):
        if units.size == axis.size:
            fact = f"{step.op} runs along {label(record, axis)} of {record}"
            fact += f", not along the classes on axis {record.axes.index(units)}"
            result.suspect(WrongArgmax(step.event, fact))


@check("argmax argmin max topk gather multinomial getitem")
def _chosen_class(step: Step) -> None:
    """Report a choice among classes whose probabilities were normalized across the samples."""
    if len(step.removed) != (2 if step.op == "getitem" else 1):
        return
    record, classes = step.first, step.removed[-1]
    if len(record.axes) == 3 and classes is record.axes[-1] and step.op in _ROUTES:
        _check_routing(step, record, classes)
    # At a higher rank these may be heat maps or heads' weights, unless labels pick from them.
    is_flat = record.kind in (Kind.PROBABILITIES, Kind.LOG_PROBABILITIES) and len(record.axes) == 2
    if is_flat or (record.kind is Kind.LOG_PROBABILITIES and step.op == "gather"):
        for softmax in record.suspicions:
            if isinstance(softmax, OverData) and softmax.classes is classes:
                softmax.confirm(step, "chooses among the classes")


def _check_routing(step: Step, record: Record, experts: Axis) -> None:
    """Report a choice for each position, by weights that were normalized across positions."""
    if record.kind is not Kind.PROBABILITIES or experts.whole or experts.size == 1:
        return
    for softmax in record.suspicions:
        if isinstance(softmax, OverData) and softmax.classes is experts:
            fact = f"{softmax.fact}, but {step} chooses among the units on the last axis"
            step.flag("softmax-axis", fact, _HINT, at=softmax.event, unless=softmax.is_pooled)
            for chosen in step.made.values():  # only a sum of the weights themselves excuses it
                chosen.suspicions = ()


@check("ctc_loss")
def _alignment_loss(step: Step) -> None:
    check_likelihood(step, step.first, step.first.axes[-1])


def check_likelihood(step: Step, prediction: Record, classes: Axis) -> bool:
    """Report log-probabilities that were normalized along another axis than a loss's classes."""
    over, source = prediction.over, prediction.source
    if prediction.kind is not Kind.LOG_PROBABILITIES or over is None or over.among([classes]):
        return False
    if over.is_feature and over.among(prediction.axes) and not classes.is_feature:
        fact = f"{step.op} reads the classes from {label(prediction, classes)} of {prediction}"
        hint = "move the class axis with transpose or permute"
        step.flag("class-axis", f"{fact}, but {source} normalized another", hint, causes=[source])
        return True
    # Of a square table, a contrastive loss reads only the diagonal.
    if prediction.axes == (over, classes) and over.size not in (1, classes.size):
        fact = f"{source.op} normalizes {prediction} over axis 0"
        step.flag("softmax-axis", f"{fact}, but {step} takes that for the batch", _HINT, at=source)
        return True
    return False
