"""Means, totals and hand-written normalizations that run along the wrong axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....ops.signature import Removal, Role
from ..axes import Axes, Axis
from ..records import Kind, Record, Suspicion
from ..source import in_one_function
from ..step import Step
from .pairing import label
from .subscriptions import check, check_pairs

_ROOTS = frozenset({"sqrt", "rsqrt", "pow"})
_STATISTICS = frozenset({"mean", "norm", "vector_norm"})
_OVER_FEATURES = "take it over each position's own features: pass dim=-1"


@dataclass(frozen=True)
class _Statistic(Suspicion):
    """It lasts through functions of one tensor, such as adding `eps` or taking a root."""

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        if len(set(operands)) == 1:
            return self
        for other in (each for each in operands if self not in each.suspicions):
            self.meets(step, other)
        return None

    def meets(self, step: Step, other: Record) -> None:
        """The statistic is combined with another tensor."""

    def on_removal(self, step: Step, record: Record, axes: Axes, removal: Removal) -> None:
        return None


@dataclass(frozen=True)
class Centered(_Statistic):
    """A smaller tensor has been subtracted: the mean along `axis`, or else one made another way."""

    axis: Axis | None


@dataclass(frozen=True)
class Spread(_Statistic):
    """A variance, or a mean of squares, along `axis` of activations that have these `axes`."""

    axis: Axis
    axes: Axes
    is_rms: bool
    rooted: bool = False

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        kept = super().on_elementwise(step, operands)
        return replace(self, rooted=True) if kept and step.op in _ROOTS else kept

    def meets(self, step: Step, other: Record) -> None:
        if step.op not in ("mul", "div") or other.axes != self.axes:
            return
        mean = next((each for each in other.suspicions if isinstance(each, Centered)), None)
        along = f"{label(other, self.axis)} of {other}"
        if mean is None:
            # With the mean removed first, this would be an instance norm.
            if self.is_rms and self.rooted and not self.axis.is_feature:
                fact = f"mean takes a root mean square along {along}, by which {step} scales it"
                step.flag("feature-axis", fact, _OVER_FEATURES, at=self.event)
        elif (
            mean.axis
            and self.axes[-1] in {mean.axis} ^ {self.axis}
            and in_one_function(mean.event.place, self.event.place)
        ):
            wrong = self if mean.axis is self.axes[-1] else mean
            fact = f"{mean.event} centers along {label(other, mean.axis)}, but {self.event} "
            step.flag("feature-axis", f"{fact}scales along {along}", _OVER_FEATURES, at=wrong.event)


@dataclass(frozen=True)
class ChosenTotal(_Statistic):
    """Each row's largest probabilities, which `topk` chose, were summed down the rows."""

    fact: str
    axes: Axes

    def meets(self, step: Step, other: Record) -> None:
        if step.op == "div" and other.axes == self.axes:
            fact = f"{self.fact}, so {step} makes the rows share their weights"
            step.flag("softmax-axis", fact, "sum each row's own: pass dim=-1", at=self.event)


@dataclass(frozen=True)
class BatchTotal(_Statistic):
    """A sum over a whole batch, which is wrong in a ratio of each sample's probabilities."""

    fact: str
    count: int

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> None:
        if step.op == "exp" and operands[0].shape == (self.count,):
            fact = f"{self.fact}, and {step} takes its ratio to each sample's own probability"
            step.flag("broadcast", fact, "keep the batch axis: pass dim=-1", at=self.event)


@dataclass(frozen=True)
class BatchPooled(Suspicion):
    """The batch was averaged away, and as many positions were left in its place."""

    fact: str
    positions: Axis

    def on_removal(
        self, step: Step, record: Record, axes: Axes, removal: Removal
    ) -> Suspicion | None:
        return None if self.positions in axes else self

    def on_loss(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if len(samples) == 1 and samples[0].size == self.positions.size:
            fact = f"{self.fact}, and {step} takes the positions for the samples"
            step.flag("feature-axis", fact, "pool over the positions: pass dim=1", at=self.event)


@check_pairs()
def _centered(step: Step, x: Record, mean: Record) -> None:
    if step.op != "sub" or math.prod(mean.shape) > math.prod(x.shape):
        return
    removed = [axis for axis in x.axes if axis not in mean.axes]
    if mean.source.op == "mean" and mean.is_reduction and removed == [mean.over]:
        step.result.suspect(Centered(mean.source, mean.over))
    elif mean.shape != x.shape:
        step.result.suspect(Centered(step.event, None))


@check("mean var std", "feature-axis")
def _spread(step: Step) -> None:
    x, is_mean = step.first, step.op == "mean"
    if len(x.axes) < 3 or not x.axes[-1].is_feature or len(step.removed) != 1:
        return
    (axis,) = step.removed
    is_ensemble = axis.born.op == "stack" and not axis.root.batch and axis is x.axes[0]
    if axis.size > 1 and not is_ensemble and (x.kind is Kind.SQUARES or not is_mean):
        is_rms = is_mean and not any(isinstance(each, Centered) for each in x.suspicions)
        step.result.suspect(Spread(step.event, axis, x.axes, is_rms))


@check("mean")
def _pooled(step: Step) -> None:
    x = step.first
    if len(step.result.axes) == 2 and step.removed == x.axes[:1] and x.shape[0] == x.shape[1] > 1:
        batch, positions, features = x.axes
        is_batch = batch.root.batch or (batch.root.apart and not positions.root.apart)
        if is_batch and batch.varies and features.is_feature and not positions.root.batch:
            fact = f"mean averages {x} over the batch, axis 0"
            step.result.suspect(BatchPooled(step.event, fact, positions))


@check("mean")
def _averaged_again(step: Step) -> None:
    """Report a mean along an axis that an earlier reduction has already left at size one."""
    x = step.first
    if len(x.axes) > 2 and len(step.removed) == 1 and step.result.shape == x.shape:
        (axis,) = step.removed
        is_left = axis.role is Role.KEPT and axis.born.op in _STATISTICS
        if is_left and math.prod(x.shape[1:]) > 1 and axis.born.before != axis.born.after:
            fact = f"mean along {label(x, axis)} of {x} does nothing, as {axis.born} has reduced it"
            step.flag("feature-axis", fact, "pass another dim to one of them", causes=[axis.born])


@check("sum", "softmax-axis broadcast")
def _total(step: Step) -> None:
    x = step.first
    if len(x.axes) < 2 or x.shape[0] == 1 or not x.learned:
        return
    chosen = x.axes[-1]
    if chosen.born.op == "topk" and chosen.size > 1 and chosen not in step.removed:
        fact = f"sum adds up the largest values in {x} along {label(x, step.removed[0])}"
        step.result.suspect(ChosenTotal(step.event, fact, x.axes))
    elif len(x.axes) == 2 and step.removed == x.axes and x.axes[0].role is Role.DATA:
        fact = f"sum adds up all of {x}, the batch included"
        step.result.suspect(BatchTotal(step.event, fact, x.shape[0]))


@check("sub")
def _log_ratio(step: Step) -> None:
    """Pass a batch's total on, when a stored value for each sample is subtracted from it."""
    if len(step.records) == 2 and not step.first.axes and not step.tensors[1].requires_grad:
        for total in (each for each in step.first.suspicions if isinstance(each, BatchTotal)):
            step.result.suspect(total)
