"""Follows layers and losses."""

from ....ops.signature import Removal, Role
from ....ops.table import OPERATORS
from ..axes import distinct
from ..records import Kind, Record
from ..step import Step
from .elementwise import lined_up
from .reductions import product
from .signature import by_signature, follows, labelled, remove_axes, result_axes, signature_of


def _made_by_layer(step: Step, kind: Kind | None = None) -> None:
    for record in step.made.values():
        record.learned, record.arranged, record.kind = True, False, kind


@follows("linear")
def _linear(step: Step) -> None:
    signature_of(step)
    if step.operand("weight").axes[1].is_feature:  # not a weight, but a second set of activations
        step.operator = OPERATORS["matmul"]
        product(step)
        return
    features = step.new(step.event.after[-1], Role.FEATURE)
    step.computed([*step.first.axes[:-1], features], remove_axes(step))
    _made_by_layer(step, Kind.LOGITS)


@follows("cell recurrent")
def _recurrent(step: Step) -> None:
    by_signature(step)
    _made_by_layer(step)
    for state in [*step.made.values()][1:]:
        if len(state.axes) == 3:  # layers and directions belong beside the features, as heads do
            state.axes[0].piece = (0, 2)


@follows("embedding one_hot")
def _lookup(step: Step) -> None:
    step.computed(result_axes(step)[0], ()).arranged = False


@follows("convolution")
def _convolution(step: Step) -> None:
    by_signature(step)
    _made_by_layer(step, Kind.LOGITS)
    kernel = step.operand("weight").shape[2:]
    step.result.axes[0].root.apart |= len(step.result.axes) == len(kernel) + 2
    for axis, size in zip(step.result.axes[::-1], kernel[::-1], strict=False):
        if size > 1:
            axis.root.ordered = step.event


@follows("pool")
def _pool(step: Step) -> None:
    x, axes = step.first, result_axes(step)[0]
    step.removed = tuple(axis for axis in x.axes if axis not in axes)
    removal = Removal.REDUCED if step.event.after[-1] == 1 else Removal.SELECTED
    for i in range(len(step.results)):
        result = step.computed(axes, step.surviving(x, step.removed, removal), i)
        if step.op == "interpolate" or ("avg" in step.op and x.kind is Kind.PROBABILITIES):
            result.stay_probabilities([x], x.over)


@follows("normalization")
def _normalization(step: Step) -> None:
    step.computed(result_axes(step)[0])


@follows("pad_sequence")
def _pad_sequence(step: Step) -> None:
    by_signature(step)
    step.result.axes[bool(step.arguments.get("batch_first"))].ordered = step.event


@follows("multi_head_attention")
def _multi_head_attention(step: Step) -> None:
    step.computed(result_axes(step)[0])
    _made_by_layer(step)
    if len(step.first.axes) == 3:
        step.pairs.append((step.first.axes[1], step.operand("key").axes[1]))


@follows("attention")
def _attention(step: Step) -> None:
    query, key, value = map(step.operand, ("query", "key", "value"))
    axes = result_axes(step)[0][:-2]
    step.computed(distinct([*axes, query.axes[-2], value.axes[-1]]))
    for other in (key, value):
        step.pairs += zip(query.axes[-3::-1], other.axes[-3::-1], strict=False)
    if mask := step.optional("attn_mask"):
        step.pairs += lined_up(attention_scores(step), mask)


def attention_scores(step: Step) -> Record:
    """The scores that `scaled_dot_product_attention` computes internally."""
    columns = labelled(step)
    axes = distinct([*step.result.axes[:-2], columns["q"][0], columns["k"][0]])
    return Record(axes, step.event, step.event)


@follows("class_loss")
def _class_loss(step: Step) -> None:
    prediction, target = step.first, step.operand("target")
    step.computed(result_axes(step)[0], ())
    step.removed = prediction.axes[1:2] or prediction.axes  # the classes
    soft = len(target.axes) == len(prediction.axes)
    axes = [axis for axis in prediction.axes if soft or axis not in step.removed]
    step.pairs += zip(axes, target.axes, strict=False)


@follows("elementwise_loss")
def _elementwise_loss(step: Step) -> None:
    step.computed(result_axes(step)[0], ())
    step.pairs += lined_up(step.first, step.operand("target"))
