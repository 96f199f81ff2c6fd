"""Pooling, normalizing or comparing along one axis where the features, on another, were meant."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .axes import Axes, Axis, Role
from .records import Fate, Record, Suspicion
from .rule_layout import layer_features
from .rule_pairing import label
from .step import Step


@dataclass(frozen=True)
class Pooled(Suspicion):
    """The features were pooled away, leaving as many positions. A gate over positions does that."""

    fact: str
    positions: Axis
    taken: bool = False  # a layer has taken the positions for its features

    def combined(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        return self if len(operands) == 1 else None

    def consumed(self, step: Step, record: Record, axes: Axes, fate: Fate) -> Suspicion | None:
        if step.op == "linear" and (self.taken or axes == (self.positions,)):
            return replace(self, taken=True)
        return None

    def judged(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if self.taken:
            fact = f"{self.fact}, and a layer then takes the positions for features"
            hint = "pool over the positions: pass their dim, or transpose first"
            step.flag("feature-axis", fact, hint, at=self.event)


@dataclass(frozen=True)
class Normalized(Suspicion):
    """Unit length along an axis of data, which is right if a product then sums over that axis."""

    fact: str
    features: Axis

    def combined(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        return self if len(operands) == 1 else None

    def consumed(self, step: Step, record: Record, axes: Axes, fate: Fate) -> None:
        by_product = fate is Fate.CONTRACTED and not step.op.startswith(("linear", "conv"))
        both = all(each.source.op == "normalize" for each in step.records)
        if by_product and both and axes == (self.features,):
            fact = f"{self.fact}, but {step} takes dot products along the features"
            hint = "normalize each vector, not across the batch or the positions: pass dim=-1"
            step.flag("feature-axis", fact, hint, at=self.event)


def suspect_pooled(step: Step, gone: Axes, result: Record) -> None:
    x = step.first
    if len(x.axes) != 3 or x.shape[1] != x.shape[2] or len(gone) != 1 or not layer_features(gone):
        return
    (features,) = gone
    is_last = features is x.axes[2]
    positions = x.axes[1 if is_last else 2]
    # On axis 1, units may be a mixer's positions, unless the last axis is known to be a sequence.
    is_certain = is_last or positions.root.ordered
    if positions.role is Role.DATA and is_certain and features.born.op != "one_hot":
        fact = f"{step.op} pools {x} over {label(x, features)}"
        result.suspect(Pooled(step.event, fact, positions))


def suspect_normalized(step: Step, axis: Axis, result: Record) -> None:
    x = step.first
    if axis.role is Role.DATA and axis.size > 1:
        for features in layer_features(result.axes[-1:]):
            fact = f"{step.op} scales {x} along {label(x, axis)}"
            result.suspect(Normalized(step.event, fact, features))


def check_compared(step: Step, dim: int) -> None:
    """Report a similarity along an axis that was inserted to pair each vector with every other."""
    first, second = step.records
    if len(first.axes) != len(second.axes) or first.shape[dim] == second.shape[dim]:
        return
    if Role.INSERTED in (first.axes[dim].role, second.axes[dim].role):
        step.flag(
            "feature-axis",
            f"{step.op} compares {first} with {second} along axis {dim}, "
            "where one of them is only repeated",
            "pass the axis of the features as dim",
        )
