"""Follows reductions and matrix products."""

from ....ops.signature import Role
from ..axes import Axis
from ..records import Kind, Record
from ..step import Step
from .signature import by_signature, follows, labelled, remove_axes, result_axes, signature_of


@follows("reduction")
def _reduction(step: Step) -> None:
    by_signature(step)
    for result in step.made.values():
        result.shaped, result.over = step.event, step.removed[-1] if step.removed else None
    if step.op == "mean" and step.first.kind is Kind.PROBABILITIES:
        step.result.stay_probabilities([step.first], step.first.over)


@follows("diag")
def _diagonal(step: Step) -> None:
    by_signature(step)
    if len(axes := step.first.axes) == 2:
        step.pairs.append((axes[0], axes[1]))


@follows("matmul einsum tensordot")
def product(step: Step) -> None:
    operands = [step.of(tensor) for tensor, _ in signature_of(step).operands]
    (axes,) = result_axes(step)
    # A parameter on the right makes features. One on the left is more often a set of queries.
    made = [axis for axis in axes if axis.role is Role.WEIGHT and axis in operands[-1].axes]
    new = [step.new(axis.size, Role.FEATURE) if axis in made else axis for axis in axes]
    result = step.computed(new, remove_axes(step))
    if len(operands) == 2:
        step.pairs += [(axes[0], axes[1]) for axes in labelled(step).values() if len(axes) == 2]
    inner = [pair for pair in step.pairs if pair[0] in step.removed]
    if made:
        result.kind, result.arranged = Kind.LOGITS, False
    elif len(inner) == 1 and _are_queries_and_keys(step, operands, *inner[0]):
        result.kind = Kind.SCORES
    result.arranged |= step.op == "einsum"


def _are_queries_and_keys(step: Step, operands: list[Record], ours: Axis, theirs: Axis) -> bool:
    """Whether a product takes the dot product of each vector on the left with each on the right."""
    left, right = operands
    was_last = theirs is right.axes[-1] if step.op == "einsum" else right.arranged
    plain = ours is left.axes[-1] and was_last and not (left.learned or right.learned)
    return left.kind is not Kind.PROBABILITIES and (
        plain or (ours.is_feature and theirs.is_feature)
    )
