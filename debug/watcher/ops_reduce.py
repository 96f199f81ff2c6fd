"""Operations that remove or shorten axes by combining their values."""

from __future__ import annotations

from torch import Tensor

from . import rule_features, rule_logits, rule_one_unit, rule_reshape, rule_softmax
from .axes import Role, Use, broadcast, unify
from .ops_pointwise import elementwise
from .records import Fate, Kind
from .step import Step, family

# Where `dim` stands among the arguments, when it is not the second.
_DIM_AT = {"norm": 2, "vector_norm": 2, "quantile": 2, "nanquantile": 2, "kthvalue": 2}
_LAST_BY_DEFAULT = frozenset({"mode", "kthvalue"})
_SUMS = ("sum", "mean", "nansum", "nanmean")


@family(
    """sum mean nansum nanmean prod max min amax amin aminmax argmax argmin std var std_mean
    var_mean logsumexp any all median nanmedian mode kthvalue norm vector_norm quantile
    nanquantile count_nonzero"""
)
def reduction(step: Step) -> None:
    record, shape = step.first, step.event.after
    dim = step.arg(_DIM_AT.get(step.op, 1), "dim", "axis")
    if len(step.records) > 1 or isinstance(dim, Tensor):
        if step.op in ("max", "min") and len(step.results) == 1:
            elementwise(step)
        return
    if dim is None and step.op in _LAST_BY_DEFAULT:
        dim = -1
    everything = dim is None or isinstance(dim, bool) or dim in ((), [])
    dims = range(len(record.axes)) if everything else step.dims(dim)
    gone = tuple(axis for i, axis in enumerate(record.axes) if i in dims)
    if len(shape) == len(record.axes):
        axes = [step.new(1, Role.KEPT) if axis in gone else axis for axis in record.axes]
    else:
        axes = [axis for axis in record.axes if axis not in gone]

    if any(axis.scramble for axis in axes):
        rule_reshape.check_used(step, gone, Use.STATISTICS)
    if record.kind is Kind.ERROR and step.op in _SUMS:
        rule_reshape.check_used(step, record.axes, Use.SAMPLES)
        for suspicion in record.suspicions:
            suspicion.judged(step, record, record, record.axes[:1])
    suspicions = step.surviving(record, gone, Fate.SUMMED if step.op in _SUMS else Fate.REDUCED)
    for i in range(len(step.results)):
        result = step.computed(axes, suspicions, i)
        result.shaped, result.over = step.event, gone[-1] if gone else None
        if step.op in ("mean", "max", "amax"):
            rule_features.suspect_pooled(step, gone, result)
    if step.op == "mean" and record.kind is Kind.PROBABILITIES:
        result.stay_probabilities([record], record.over)
    if len(gone) == 1 and step.op == "logsumexp":
        rule_logits.check_normalized(step, record, gone[0])
    elif len(gone) == 1 and step.op in ("argmax", "argmin", "max"):
        rule_softmax.check_argmax(step, record, gone[0], result)
        rule_one_unit.suspect_argmax(step, record, gone[0], result)


@family("topk")
def top(step: Step) -> None:
    record = step.first
    if record.axes:
        dim = step.dim(step.arg(2, "dim", default=-1))
        axes = list(record.axes)
        axes[dim] = step.new(step.event.after[dim], Role.KEPT)
        for i in range(len(step.results)):
            step.computed(axes, step.surviving(record, (record.axes[dim],), Fate.REDUCED), i)


@family("multinomial")
def sampling(step: Step) -> None:
    record = step.first
    rule_softmax.check_classes(step, record, record.axes[-1])
    step.computed([*record.axes[:-1], step.new(step.event.after[-1], Role.KEPT)], ())


@family("cosine_similarity pairwise_distance")
def compared_along(step: Step) -> None:
    axes = list(broadcast([record.axes for record in step.records]))
    if len(axes) == len(step.event.after) + 1:
        dim = step.arg(2, "dim", default=1) if step.op == "cosine_similarity" else -1
        rule_features.check_compared(step, dim)
        del axes[dim]
        step.computed(axes, ())


@family("diag diagonal diag_embed")
def diagonal(step: Step) -> None:
    axes, shape = step.first.axes, step.event.after
    if len(step.args) + len(step.kwargs) > 1:
        return
    if len(shape) > len(axes):
        step.computed((*axes, axes[-1].twin()), ())
    elif len(axes) == 2 and axes[0].size == axes[1].size:
        unify(*axes)
        step.computed(axes[:1], ())
