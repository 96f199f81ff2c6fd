"""Follows reductions."""

from __future__ import annotations

from ..records import Kind
from ..step import Step
from .signature import by_signature, follows


@follows("reduction")
def _reduction(step: Step) -> None:
    by_signature(step)
    for result in step.made.values():
        result.shaped, result.over = step.event, step.removed[-1] if step.removed else None
    if step.op == "mean" and step.first.kind is Kind.PROBABILITIES:
        step.result.stay_probabilities([step.first], step.first.over)


@follows("diag diagonal")
def _diagonal(step: Step) -> None:
    by_signature(step)
    if len(axes := step.first.axes) == 2:
        step.pairs.append((axes[0], axes[1]))
