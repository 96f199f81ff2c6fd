"""Follows what keeps every axis: creation, casts, elementwise functions and softmax."""

import itertools
import math

import torch

from ....ops.signature import Removal, Role
from ..axes import Axis, broadcast, fresh
from ..records import Kind, Record, pooled
from ..step import Step
from .signature import follows, result_axes

_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg"})
_MASKING = frozenset({"masked_fill", "where"})


@follows("factory")
def _factory(step: Step) -> None:
    step.computed(fresh(step.event.after, step.event), ())


@follows("counted eye")
def _counted(step: Step) -> None:
    step.computed(fresh(step.event.after, step.event, Role.RANGE), ()).kind = Kind.RANGE


@follows("like")
def _like(step: Step) -> None:
    step.computed(step.first.axes, ()).learned = False


@follows("cast convert")
def _cast(step: Step) -> None:
    step.viewed(step.first.axes)


@follows("shuffle write_at")
def _shuffle(step: Step) -> None:
    """The values move or are overwritten, so suspicions and merged axes are forgotten."""
    result_axes(step)
    axes = [step.new(a.size, a.role) if a.parts or a.scramble else a for a in step.first.axes]
    for i in range(len(step.results)):
        step.computed(axes, (), i)


@follows("elementwise")
def _elementwise(step: Step) -> None:
    if not step.records:
        return
    operands = [record for record in step.records if record.axes] or step.records
    suspicions = [each.on_elementwise(step, operands) for r in operands for each in r.suspicions]
    if len(operands) == 1:
        result = step.viewed(operands[0].axes) if operands[0] is step.first else None
        result = result or step.computed(operands[0].axes)
        result.learned = any(record.learned for record in step.records)
        result.suspicions = pooled(suspicions)
    else:
        result = step.computed(broadcast([record.axes for record in operands]), suspicions)
        result.shaped = max(operands, key=lambda record: math.prod(record.shape)).shaped
        for first, second in itertools.combinations(operands, 2):
            step.pairs += lined_up(first, second) if first.axes != second.axes else ()
    result.kind = _kind(step, operands)
    result.squashed = step.op in ("sigmoid", "hardsigmoid") or (
        result.squashed and step.op == "clamp"
    )
    if result.kind is Kind.PROBABILITIES and step.op == "div":
        result.over = None  # a temperature: still no logits, though no longer summing to one
    if result.kind is Kind.SIGMOID:
        result.source = step.event


def by_size(first: Record, second: Record) -> list[Record]:
    """The two, with the one that broadcasting stretches first."""
    return sorted((second, first), key=lambda record: (len(record.axes), math.prod(record.shape)))


def lined_up(first: Record, second: Record) -> list[tuple[Axis, Axis]]:
    """The axes that broadcasting shows to be the same."""
    small, large = by_size(first, second)
    varying = [axis for axis in small.axes if axis.varies]
    # A table that is shared by the whole batch may serve another axis next time.
    per_sample = len(small.axes) == len(large.axes) and small.axes[:1] == tuple(varying[:1])
    if per_sample and (len(varying) > 1 or small.shape == large.shape):
        return list(zip(small.axes[::-1], large.axes[::-1], strict=True))
    return []


def _kind(step: Step, operands: list[Record]) -> Kind | None:
    op, kinds = step.op, [record.kind for record in operands]
    if step.results[0].dtype is torch.bool:
        return Kind.MASK
    if op == "sigmoid":
        return Kind.SIGMOID
    if Kind.SCORES in kinds and (op in _ARITHMETIC or op in _MASKING or op == "tanh"):
        return Kind.SCORES
    if op in _MASKING and not any(record.learned for record in operands):
        return Kind.MASK
    if op in ("pow", "square", "abs", "mul") and set(kinds) == {Kind.RESIDUAL}:
        return Kind.ERROR
    is_own_product = op == "mul" and len(operands) == 2 and operands[0] is operands[1]
    exponent = step.args[1] if op == "pow" and len(step.tensors) == 1 < len(step.args) else None
    if op == "square" or is_own_product or (isinstance(exponent, int | float) and exponent == 2):
        return Kind.SQUARES
    if len(operands) > 1:
        first, second = operands[:2]
        against_target = first.learned != second.learned and first.shape == second.shape
        return Kind.RESIDUAL if op == "sub" and against_target else None
    kind = kinds[0]
    if kind is Kind.PROBABILITIES:
        if op == "log":
            return Kind.LOG_PROBABILITIES
        small = op == "add" and any(isinstance(v, float) and abs(v) < 1e-3 for v in step.args)
        return kind if small or op == "div" or op.startswith("clamp") else None
    if kind is Kind.LOG_PROBABILITIES and op == "exp":
        return Kind.PROBABILITIES
    if kind in (Kind.MASK, Kind.RANGE, Kind.ERROR) and (op in _ARITHMETIC or op in _MASKING):
        return kind
    return None


@follows("softmax")
def _softmax(step: Step) -> None:
    scores = step.first
    if scores.axes:
        axis = scores.axes[step.dim(default=len(scores.axes) not in (1, 3))]  # torch's choice
        result = step.computed(scores.axes, step.surviving(scores, (axis,), Removal.NORMALIZED))
        result.kind = Kind.LOG_PROBABILITIES if step.op == "log_softmax" else Kind.PROBABILITIES
        result.over, result.squashed = axis, step.op != "log_softmax"
        step.removed = (axis,)
