"""Pooling, normalizing or comparing along one axis where the features, on another, were meant."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ....ops.signature import Removal, Role
from ..axes import Axes, Axis
from ..records import Record, Suspicion
from ..step import Step
from .layout import layer_features
from .pairing import label
from .subscriptions import check


@dataclass(frozen=True)
class Pooled(Suspicion):
    """Pooling removed the features and left equally many positions, as a spatial gate may."""

    fact: str
    positions: Axis
    taken: bool = False  # a layer has taken the positions for its features

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        return self if len(operands) == 1 else None

    def on_removal(
        self, step: Step, record: Record, axes: Axes, removal: Removal
    ) -> Suspicion | None:
        if step.op == "linear" and (self.taken or axes == (self.positions,)):
            return replace(self, taken=True)
        return None

    def on_loss(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if self.taken:
            fact = f"{self.fact}, and a layer then takes the positions for features"
            hint = "pool over the positions: pass their dim, or transpose first"
            step.flag("feature-axis", fact, hint, at=self.event)


@dataclass(frozen=True)
class Normalized(Suspicion):
    """Unit length along an axis of data, which is right if a product then sums over that axis."""

    fact: str
    features: Axis

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        return self if len(operands) == 1 else None

    def on_removal(self, step: Step, record: Record, axes: Axes, removal: Removal) -> None:
        by_product = removal is Removal.CONTRACTED and not step.op.startswith(("linear", "conv"))
        both = all(each.source.op == "normalize" for each in step.records)
        if by_product and both and axes == (self.features,):
            fact = f"{self.fact}, but {step} takes dot products along the features"
            hint = "normalize each vector, not across the batch or the positions: pass dim=-1"
            step.flag("feature-axis", fact, hint, at=self.event)


@check("mean max amax pool")
def _pooled(step: Step) -> None:
    x, gone = step.first, step.removed
    if step.op not in ("mean", "max", "amax") and step.event.after[-1] > 1:  # positions are left
        return
    if len(x.axes) != 3 or x.shape[1] != x.shape[2] or len(gone) != 1 or not layer_features(gone):
        return
    (features,) = gone
    is_last = features is x.axes[2]
    positions = x.axes[1 if is_last else 2]
    # On axis 1, units may be a mixer's positions, unless the last axis is known to be a sequence.
    is_certain = is_last or positions.root.ordered
    if positions.role is Role.DATA and is_certain and features.born.op != "one_hot":
        fact = f"{step.op} pools {x} over {label(x, features)}"
        for result in step.made.values():
            result.suspect(Pooled(step.event, fact, positions))


@check("normalize")
def _normalized(step: Step) -> None:
    x, result = step.first, step.result
    if not (x.axes and isinstance(step.arguments["dim"], int)):
        return
    axis = x.axes[step.dim()]
    if axis.role is Role.DATA and axis.size > 1:
        for features in layer_features(result.axes[-1:]):
            fact = f"{step.op} scales {x} along {label(x, axis)}"
            result.suspect(Normalized(step.event, fact, features))


@check("comparison")
def _compared(step: Step) -> None:
    """Report a similarity along an axis that was inserted to pair each vector with every other."""
    (first, second), dim = step.records, step.arguments.get("dim", -1)
    if not 0 < len(first.axes) == len(second.axes) or first.shape[dim] == second.shape[dim]:
        return
    if Role.INSERTED in (first.axes[dim].role, second.axes[dim].role):
        step.flag(
            "feature-axis",
            f"{step.op} compares {first} with {second} along axis {dim}, "
            "where one of them is only repeated",
            "pass the axis of the features as dim",
        )
