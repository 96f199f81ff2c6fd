"""Explains why one of torch's losses raised."""

from __future__ import annotations

import math

from ....shapes.errors import format_shape
from ..checks.sequence import Along
from ..history import RECURRENT
from ..records import Record
from ..step import Step
from .operators import Diagnosis, changed_batch, clash_of, diagnoses, mismatch, out_of_range


@diagnoses("cross_entropy nll_loss")
def _classification(step: Step) -> Diagnosis | None:
    prediction, target = step.records[:2]
    events = [target.shaped, prediction.shaped]
    if target.learned and not prediction.learned:
        return Diagnosis("", "swap the arguments: the order is prediction, then target")
    if len(prediction.axes) < 2:
        hint = "the prediction needs a batch axis and a class axis; for one logit use a binary loss"
        return Diagnosis("", hint, (), events)
    wanted = prediction.shape[:1] + prediction.shape[2:]
    fact = f"for a prediction of {prediction}, class indices have shape {format_shape(wanted)}"
    if target.shape == wanted:
        if step.tensors[1].is_floating_point():
            return Diagnosis("class indices are integers", "convert the target with long()")
        return out_of_range(step, target, prediction.axes[1], "classes")
    fact += f", not {target}"
    if target.shape == prediction.shape:
        return Diagnosis(fact, "turn one-hot targets to indices with argmax(1), or use float()")
    if [n for n in target.shape if n > 1] == [n for n in wanted if n > 1]:
        return Diagnosis(fact, "squeeze the axis of size one out of the target", (), events)
    if target.shape == prediction.shape[:-1]:
        move = "transpose(1, -1)" if len(prediction.axes) == 3 else "movedim(-1, 1)"
        hint = f"the class axis must come second: use {move}, or flatten both"
        return Diagnosis(fact, hint, prediction.axes[-1:], events)
    if len(target.axes) == len(wanted) > 1 and target.shape[0] == wanted[0]:
        pairs = zip(prediction.axes[2:], target.axes[1:], strict=True)
        clash = next((ours, theirs) for ours, theirs in pairs if ours.size != theirs.size)
        return mismatch(prediction, target, *clash)._replace(fact=fact)
    return _samples(prediction, target)._replace(fact=fact)


def _samples(prediction: Record, target: Record) -> Diagnosis:
    """Explain a prediction and a target whose batch sizes may differ."""
    events = [prediction.shaped, target.shaped]
    if not (prediction.axes and target.axes):
        return Diagnosis("", "give the prediction and the target one shape", (), events)
    ours, theirs = prediction.axes[0], target.axes[0]
    sizes = {ours.size, theirs.size}
    for along in prediction.suspicions:
        if isinstance(along, Along) and {along.time.size, along.batch.size} == sizes != {ours.size}:
            events = [along.event, *filter(None, [along.dropped])]
            return Diagnosis("", f"{along.fact} at {along.event.place}: {along.hint}", (), events)
    if ours.size == theirs.size:
        clash = clash_of(prediction, target)
        if clash and len(prediction.axes) == len(target.axes):
            return mismatch(prediction, target, *clash)
        hint = "give the prediction and the target one shape"
        if len(prediction.axes) > 2 and math.prod(target.shape) == ours.size:
            hint = "there is a prediction for each position: take the last, or pool, or flatten"
        return Diagnosis("", hint, clash or (), events)
    if ours.parts and theirs.parts and ours.parts[0].size == theirs.parts[0].size:
        return mismatch(prediction, target, ours, theirs)
    born = ours.born
    if (ours.parts or ours.whole) and (born.before or ())[:1] == (theirs.size,):
        hint = f"{changed_batch(born)}, or flatten the target as well"
    elif ours.is_heads and born.op in RECURRENT:
        hint = "the state has an axis for layers and directions: take [-1], or cat the directions"
    elif theirs.size in prediction.shape[1:-1]:
        hint = "the batch is not the prediction's first axis: transpose, squeeze or index it"
    else:
        hint = f"the prediction has a batch of {ours.size}, and the target of {theirs.size}"
    return Diagnosis("", hint, [ours, theirs], events)


@diagnoses("elementwise_loss")
def _elementwise_loss(step: Step) -> Diagnosis | None:
    prediction, target = step.records[:2]
    events = [prediction.shaped, target.shaped]
    if prediction.shape == target.shape:
        if not step.tensors[1].is_floating_point():
            return Diagnosis("", "convert the target with float()")
        hint = "it takes probabilities: for logits use binary_cross_entropy_with_logits"
        return Diagnosis("", hint, (), [prediction.source]) if "entropy" in step.op else None
    fact = f"the prediction is {prediction}, but the target is {target}"
    if [n for n in prediction.shape if n > 1] == [n for n in target.shape if n > 1]:
        return Diagnosis(fact, "squeeze or unsqueeze one axis, by its number", (), events)
    if prediction.shape[:-1] == target.shape:
        hint = "give the last layer one unit and squeeze it, or use cross_entropy for class indices"
        return Diagnosis(fact, hint, prediction.axes[-1:])
    return _samples(prediction, target)._replace(fact=fact)
