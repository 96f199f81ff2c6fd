"""Operations that keep every axis: creation, casts, elementwise functions and softmax."""

from __future__ import annotations

import math

import torch

from . import (
    rule_alignment,
    rule_broadcast,
    rule_features,
    rule_layout,
    rule_logits,
    rule_masks,
    rule_one_unit,
    rule_reshape,
    rule_sequence,
    rule_softmax,
)
from .axes import Axis, Role, broadcast, fresh
from .records import Fate, Kind, Record, pooled
from .step import Step, family

_ARITHMETIC = frozenset({"add", "sub", "mul", "div", "neg"})
_MASKING = frozenset({"masked_fill", "where"})


@family("arange linspace logspace eye hann_window hamming_window tril_indices triu_indices")
def ruler(step: Step) -> None:
    step.computed(fresh(step.event.after, step.event, Role.RULER), ()).kind = Kind.RULER


@family("zeros_like ones_like empty_like full_like rand_like randn_like randint_like")
def alike(step: Step) -> None:
    step.computed(step.first.axes, ()).learned = False


@family(
    """to type type_as float double half bfloat16 long int short byte char bool cpu cuda clone
    contiguous detach data requires_grad pin_memory share_memory to_dense dropout dropout1d
    dropout2d dropout3d alpha_dropout feature_alpha_dropout nan_to_num"""
)
def cast(step: Step) -> None:
    step.viewed(step.first.axes)


@family("setitem copy fill zero fill_diagonal normal uniform random exponential bernoulli")
def overwritten(step: Step) -> None:
    if step.tensors and step.event.before == step.event.after:
        step.computed(_unmerged(step), ())


@family(
    """cumsum cumprod cummax cummin logcumsumexp flip fliplr flipud roll tril triu sort
    argsort scatter scatter_add scatter_reduce index_add index_copy index_fill index_put
    masked_scatter renorm local_response_norm prelu"""
)
def mixed_in_place(step: Step) -> None:
    """Values move or mix along some axis, so nothing that was suspected of them still holds."""
    for i in range(len(step.results)):
        step.computed(_unmerged(step), (), i)


@family("normalize")
def unit_length(step: Step) -> None:
    result = step.computed(_unmerged(step), ())
    if result.axes and isinstance(dim := step.arg(2, "dim", default=1), int):
        rule_features.suspect_normalized(step, step.first.axes[dim], result)


def _unmerged(step: Step) -> list[Axis]:
    """The first operand's axes, less what is known of the order within a flattened one."""
    axes = step.first.axes
    return [
        step.new(axis.size, axis.role) if axis.parts or axis.scramble else axis for axis in axes
    ]


@family(
    """add sub mul div pow floordiv floor_divide mod remainder fmod float_power maximum minimum
    fmax fmin atan2 hypot copysign logaddexp xlogy xlog1py lerp addcmul addcdiv where masked_fill
    eq ne lt le gt ge greater less greater_equal less_equal not_equal isclose and or xor invert
    logical_and logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not
    lshift rshift neg negative pos positive abs absolute sign sgn square sqrt rsqrt reciprocal exp
    exp2 expm1 log log2 log10 log1p logit sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh erf erfc erfinv lgamma digamma floor ceil round trunc frac clamp clip clamp_min clamp_max
    isnan isinf isfinite isneginf isposinf real imag conj angle polar complex sigmoid expit relu
    relu6 leaky_relu rrelu elu selu celu gelu silu mish softplus softsign hardtanh hardswish
    hardsigmoid hardshrink softshrink tanhshrink threshold log_sigmoid"""
)
def elementwise(step: Step) -> None:
    if not step.records or (step.op == "where" and len(step.args) + len(step.kwargs) == 1):
        return
    operands = [record for record in step.records if record.axes] or step.records
    suspicions = [each.combined(step, operands) for r in operands for each in r.suspicions]
    if len(operands) == 1:
        result = step.viewed(operands[0].axes) if operands[0] is step.first else None
        result = result or step.computed(operands[0].axes)
        result.learned = any(record.learned for record in step.records)
        result.suspicions = pooled(suspicions)
    else:
        result = step.computed(broadcast([record.axes for record in operands]), suspicions)
        result.shaped = max(operands, key=lambda record: math.prod(record.shape)).shaped
        for i, first in enumerate(operands):
            for second in operands[i + 1 :]:
                if first.axes != second.axes:
                    _compare(step, first, second, result)
    result.kind = _kind(step, operands)
    if result.kind is Kind.PROBABILITIES and step.op == "div":
        result.over = None  # a temperature: still no logits, though no longer summing to one
    if result.kind is Kind.SIGMOID and step.op in ("sigmoid", "expit"):
        result.source = step.event
        rule_logits.suspect_sigmoid(step, operands[0], result)
    elif step.op == "log_sigmoid":
        rule_logits.check_logits(step, operands[0])


def _compare(step: Step, first: Record, second: Record, result: Record) -> None:
    rule_reshape.check_met(step, first, second)
    rule_layout.check_one_hot(step, first, second)
    rule_masks.check_zeroing(step, first, second)
    rule_masks.note_mask(step, first, second, result)
    rule_sequence.note_positions(step, first, second, result)
    if not rule_broadcast.suspect_outer(step, first, second, result):
        rule_alignment.line_up(step, first, second)


def _kind(step: Step, operands: list[Record]) -> Kind | None:
    op, kinds = step.op, [record.kind for record in operands]
    if step.results[0].dtype is torch.bool:
        return Kind.MASK
    if op in ("sigmoid", "expit"):
        return Kind.SIGMOID
    if Kind.SCORES in kinds and (op in _ARITHMETIC or op in _MASKING or op == "tanh"):
        return Kind.SCORES
    if op in _MASKING and not any(record.learned for record in operands):
        return Kind.MASK
    if op in ("pow", "square", "abs", "mul") and set(kinds) == {Kind.RESIDUAL}:
        return Kind.ERROR
    if len(operands) > 1:
        first, second = operands[:2]
        against_target = first.learned != second.learned and first.shape == second.shape
        return Kind.RESIDUAL if op == "sub" and against_target else None
    kind = kinds[0]
    if kind is Kind.PROBABILITIES:
        if op == "log":
            return Kind.LOG_PROBABILITIES
        small = op == "add" and isinstance(step.arg(1), float) and abs(step.arg(1)) < 1e-3
        return kind if small or op == "div" or op.startswith(("clamp", "clip")) else None
    if kind is Kind.LOG_PROBABILITIES and op == "exp":
        return Kind.PROBABILITIES
    if kind in (Kind.MASK, Kind.RULER, Kind.ERROR) and (op in _ARITHMETIC or op in _MASKING):
        return kind
    return None


@family("softmax log_softmax softmin gumbel_softmax")
def softmax(step: Step) -> None:
    scores = step.first
    if not scores.axes:
        return
    dim = step.arg(4, "dim", default=-1) if step.op == "gumbel_softmax" else step.arg(1, "dim")
    if dim is None:
        dim = 0 if len(scores.axes) in (1, 3) else 1  # torch's choice
    axis = scores.axes[step.dim(dim)]
    result = step.computed(scores.axes, step.surviving(scores, (axis,), Fate.NORMALIZED))
    result.kind = Kind.LOG_PROBABILITIES if step.op == "log_softmax" else Kind.PROBABILITIES
    result.over = axis
    rule_logits.check_normalized(step, scores, axis)
    if axis.size == 1:
        rule_one_unit.suspect_softmax(step, scores, axis, result)
    else:
        rule_softmax.check_softmax(step, scores, axis, result)
