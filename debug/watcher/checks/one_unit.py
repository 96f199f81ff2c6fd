"""Softmax and argmax over one unit, whose result does not depend on their input.

That is correct in a gate with one expert, so it is reported only when the result is taken for a
probability, a class or pooling weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....ops.signature import Removal, Role
from ..axes import Axes, Axis
from ..records import Kind, Record, Suspicion
from ..step import Step
from .subscriptions import check

_THRESHOLDS = frozenset({"gt", "ge", "lt", "le", "round"})
_ONE_LOGIT = "for one logit use sigmoid, or binary_cross_entropy_with_logits as the loss"
_POOLING = "to pool, take the softmax over the positions; to gate, use sigmoid"


@dataclass(frozen=True)
class _Constant(Suspicion):
    fact: str

    def confirm(self, step: Step, hint: str) -> None:
        step.flag("one-unit", f"{self.fact}, and {step} relies on it", hint, at=self.event)


@dataclass(frozen=True)
class AllOnes(_Constant):
    """The result of a softmax over one unit."""

    unit: Axis
    weighting: bool = False  # has been multiplied into something else
    picked: bool = False  # has been indexed, as in a loop over experts

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        if self.weighting:
            return None
        if len(operands) == 1:
            if step.op in _THRESHOLDS and len(operands[0].axes) <= 2 and step.args[1:2] != (0,):
                self.confirm(step, _ONE_LOGIT)
            return self
        labels = [each for each in operands if not each.learned]
        if step.op == "mul" and labels and Kind.LOG_PROBABILITIES in (r.kind for r in operands):
            self.confirm(step, _ONE_LOGIT)
        if step.op == "sub" and operands[0].shape == operands[1].shape:
            return self
        return replace(self, weighting=True) if step.op == "mul" and not self.picked else None

    def on_removal(
        self, step: Step, record: Record, axes: Axes, removal: Removal
    ) -> Suspicion | None:
        if removal is Removal.PICKED and axes == (self.unit,):
            return replace(self, picked=True)
        by_product = removal is Removal.CONTRACTED and step.op != "linear"
        pools = step.op == "sum" if self.weighting else by_product
        by_kernel = by_product and self.unit.role is Role.INSERTED and self.unit is record.axes[-1]
        if (
            pools
            and len(axes) == 1
            and axes[0].size > 1
            and (axes[0].role is Role.DATA or by_kernel)
        ):
            self.confirm(step, _POOLING)
        return None

    def on_loss(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if not self.weighting:
            self.confirm(step, _ONE_LOGIT)


@dataclass(frozen=True)
class AllZeros(_Constant):
    """The result of an argmax over one unit."""

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> None:
        is_index = not step.tensors[0].is_floating_point()
        if step.op in ("eq", "ne") and len(operands) == 2 and is_index:
            self.confirm(step, "threshold the logit instead, or apply sigmoid to it")

    def on_removal(self, step: Step, record: Record, axes: Axes, removal: Removal) -> None:
        return None


@check("softmax", "one-unit")
def _softmax(step: Step) -> None:
    scores, (unit,), result = step.first, step.removed, step.result
    if unit.size == 1 and unit.role in (Role.FEATURE, Role.INSERTED) and unit.source is None:
        fact = (
            f"{step.op} over axis {scores.axes.index(unit)} of {scores}, which has size 1, "
            "gives the same value for every input"
        )
        result.suspect(AllOnes(step.event, fact, unit))


@check("argmax argmin max")
def _argmax(step: Step) -> None:
    if len(step.removed) != 1:
        return
    record, (unit,) = step.first, step.removed
    if unit.size == 1 and unit.is_feature and unit.source is None and record.over is not unit:
        fact = f"{step.op} over the one unit of {record} always gives index 0"
        step.made[len(step.results) - 1].suspect(AllZeros(step.event, fact))


def check_one_class(step: Step, logits: Record, classes: Axis) -> bool:
    if step.op != "cross_entropy" or classes.size > 1 or not classes.is_feature:
        return False
    fact = f"{step.op} takes a softmax over the one class of {logits}, so it is always zero"
    step.flag("one-unit", fact, _ONE_LOGIT, causes=[classes.born])
    return True
