"""Works out, for an operation that failed, which axes are at fault and what would fix them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....ops.table import OPERATORS, call, named
from ....shapes.errors import ShapeError, format_shape, move_axis_hint
from ..axes import Axis, Event
from ..history import is_joined
from ..names import einops_call, einsum_name
from ..records import Record
from ..stack import outward
from ..step import Step, is_readable
from . import hints


class Diagnosis(NamedTuple):
    """What is wrong, the likely fix, and the axes and operations whose history to show."""

    fact: str = ""
    hint: str = ""
    axes: Sequence[Axis] = ()
    events: Sequence[Event] = ()


Diagnoser = Callable[[Step], Diagnosis | None]
_DIAGNOSERS: dict[str, Diagnoser] = {}


def diagnoses(names: str) -> Callable[[Diagnoser], Diagnoser]:
    """Register a function that explains the errors of these operators, or families."""

    def register(diagnoser: Diagnoser) -> Diagnoser:
        _DIAGNOSERS.update(dict.fromkeys(named(names), diagnoser))
        return diagnoser

    return register


def diagnose(step: Step, error: Exception) -> Diagnosis:
    diagnoser = step.operator and _DIAGNOSERS.get(step.op)
    if diagnoser and step.records and (diagnosis := diagnoser(step)):
        return diagnosis
    hint = ""
    if "Dimension out of range" in str(error) or "too many indices" in str(error):
        hint = "an axis is missing: look for a squeeze, an index or a reduction without keepdim"
    elif len({t.dtype for t in step.tensors}) > 1 and "type" in str(error):
        hint = "the dtypes differ: convert the input with .to(dtype)"
    elif step.op in ("backward", "item", "bool", "float", "int"):
        hint = "this takes one value: reduce first, with mean(), sum(), any() or all()"
    quoted = {int(number) for number in re.findall(r"\d+", str(error))} - {0, 1}
    axes = [axis for record in step.records for axis in record.axes if axis.size in quoted]
    return Diagnosis("", hint, axes[:2], [record.shaped for record in step.records])


def wrong_width(x: Record, dim: int, wanted: int, noun: str, option: str) -> Diagnosis | None:
    """Explain an input with the wrong number of features or channels for a layer."""
    axis = x.axes[dim]
    if axis.size == wanted:
        return None
    fact = f"it takes {wanted} {noun}, but axis {dim % len(x.axes)} of {x} has {axis.size}"
    born = axis.born
    reshaped_batch = len(x.axes) > 1 and x.axes[0].born is born
    if reshaped_batch and born.before and math.prod(born.before[1:]) == wanted:
        return Diagnosis(fact, changed_batch(born), [axis])
    if axis.scramble:
        return Diagnosis(fact, axis.scramble.hint, [axis])
    for each in x.axes:
        if each is not axis and is_joined(each) and wanted % axis.size == 0:
            count = each.size // each.source.size if each.source else each.size
            if count * axis.size == wanted or each.source is None or each is x.axes[0]:
                hint = f"{each.born} joined along axis {x.axes.index(each)}; use cat with dim={dim}"
                return Diagnosis(fact, hint, [each])
    if lost := hints.for_lost_width(x, axis, wanted):
        return Diagnosis(fact, lost[0], [axis], [lost[1]])
    if wanted == 1 and dim != -1 and 1 not in x.shape[1:]:
        hint = f"if {x} lacks a channel axis, use unsqueeze(1); else set {option}={axis.size}"
        return Diagnosis(fact, hint, [axis], [x.shaped])
    if dim == -1 and axis.size == 1 and math.prod(x.shape[1:]) == wanted:
        return Diagnosis(fact, "use flatten(1) first", [axis], [x.shaped])
    for at in reversed(range(len(x.axes))):
        if x.axes[at].size == wanted and (at > 0 or not axis.is_feature) and not axis.parts:
            hint = move_axis_hint(len(x.axes), at, dim)
            if dim == -1 and x.axes[at].born.op.startswith("conv"):
                hint += ", or pool over the positions and flatten"
            return Diagnosis(fact, hint, [axis], [x.shaped])
    if dim == -1:
        for start in range(len(x.axes) - 1):
            if math.prod(x.shape[start:]) == wanted:
                hint = f"use flatten({start}) first"
                if start == 0 and x.axes[0].is_feature:
                    hint = "the input has no batch axis: add one with unsqueeze(0)"
                return Diagnosis(fact, hint, [axis, x.axes[start]], [x.shaped])
        if wanted == 1:
            hint = f"for one feature per sample use unsqueeze(-1); else set {option}={axis.size}"
            return Diagnosis(fact, hint, [axis], [x.shaped])
    hint = hints.for_other_width(x, axis, wanted, option)
    return Diagnosis(fact, hint, [axis, *(part for part in axis.parts if part.source)], [x.shaped])


def changed_batch(event: Event) -> str:
    """The hint for a reshape that moved values between samples."""
    before, after = event.before or (), event.after
    return (
        f"{event} made a batch of {after[0]}, but the batch is {before[0]} "
        "here: keep it, with flatten(1) or x.size(0)"
    )


def mismatch(
    first: Record, second: Record, ours: Axis, theirs: Axis, hint: str | None = None
) -> Diagnosis:
    """Explain two axes that had to agree. By default the hint comes from their history."""
    fact = (
        f"axis {first.axes.index(ours)} of {first} is {ours.size}, "
        f"but axis {second.axes.index(theirs)} of {second} is {theirs.size}"
    )
    hint = hint or hints.for_mismatch(first, second, ours, theirs)
    resized = [part for axis in (ours, theirs) for part in axis.parts if part.source]
    return Diagnosis(fact, hint, [ours, theirs, *resized], [first.shaped, second.shaped])


def clash_of(first: Record, second: Record, skip: int = 0) -> tuple[Axis, Axis] | None:
    """The last pair of axes that do not broadcast, ignoring the final `skip` pairs."""
    pairs = list(zip(first.axes[::-1], second.axes[::-1], strict=False))[skip:]
    return next(((a, b) for a, b in pairs if a.size != b.size and 1 not in (a.size, b.size)), None)


@diagnoses("elementwise comparison broadcast_tensors expand_as copy masked_scatter")
def _broadcasting(step: Step) -> Diagnosis | None:
    for first, second in itertools.combinations(step.records, 2):
        if clash := clash_of(first, second):
            hint = _argmax_hint(step) or hints.for_broadcast(first, second)
            return mismatch(first, second, *clash, hint)
    return None


def _argmax_hint(step: Step) -> str | None:
    """Advise on class scores that are compared with labels."""
    labels, scores = sorted(step.tensors[:2], key=lambda tensor: tensor.ndim)
    is_lower = labels.ndim == scores.ndim - 1 and labels.shape[:1] == scores.shape[:1]
    if step.op in ("eq", "ne") and is_lower and scores.is_floating_point():
        return "take the argmax over the classes before comparing with the labels"
    return None


@diagnoses("setitem")
def _assigning(step: Step) -> Diagnosis | None:
    target, index, value = step.args
    items = index if isinstance(index, tuple) else (index,)
    if not isinstance(value, Tensor) or not all(isinstance(i, int | slice) for i in items):
        return None
    try:
        place = target[index]
    except IndexError:
        return None
    fact = f"the index selects {format_shape(place.shape)}, but the value is {step.of(value)}"
    fits = place.numel() == value.numel()
    hint = "squeeze, unsqueeze or transpose the value" if fits else "make the two shapes agree"
    return Diagnosis(fact, hint, (), [step.of(value).shaped])


@diagnoses("cat stack")
def _joining(step: Step) -> Diagnosis | None:
    first = step.records[0]
    for other in step.records[1:]:
        if len(other.axes) != len(first.axes):
            fact = f"{first} and {other} differ in rank"
            return Diagnosis(fact, "unsqueeze the shorter one", (), [first.shaped, other.shaped])
        differing = [i for i, size in enumerate(first.shape) if size != other.shape[i]]
        wrong = [i for i in differing if step.op == "stack" or i != step.dim()]
        if wrong:
            ours, theirs = first.axes[wrong[0]], other.axes[wrong[0]]
            resized = (ours.source or theirs.source) and not ours.is_feature
            hint = None
            if step.op == "stack":
                hint = "pad or crop every tensor to one shape, or use cat"
            elif len(differing) == 1 and not resized:
                hint = f"to join along that axis, pass dim={wrong[0]}"
            return mismatch(first, other, ours, theirs, hint)
    return None


@diagnoses("reshape")
def _reshaping(step: Step) -> Diagnosis | None:
    x = step.first
    sizes = step.arguments.get("shape")
    if not (isinstance(sizes, Sequence) and sizes and all(isinstance(n, int) for n in sizes)):
        return None
    count, wanted = math.prod(x.shape), abs(math.prod(sizes))
    if count == wanted or (-1 in sizes and wanted and count % wanted == 0):
        hint = "a transpose or permute left it non-contiguous: use reshape, or contiguous() first"
        return None if step.tensors[0].is_contiguous() else Diagnosis("", hint, (), [x.shaped])
    factors = "·".join(map(str, x.shape))
    fact = f"{x} holds {count} values ({factors}), which do not fill {format_shape(sizes)}"
    batch, each = x.shape[:1], math.prod(x.shape[1:])
    if batch and sizes[0] not in (-1, *batch) and (-1 in sizes or math.prod(sizes[1:]) == each):
        hint = f"the batch is {batch[0]} here, not {sizes[0]}: read it from x.size(0)"
    elif len(sizes) == 2:
        hint = f"each sample holds {each} values: use flatten(1)"
    elif x.axes and x.axes[-1].is_feature:
        hint = f"the sizes that split the {x.shape[-1]} features must multiply to that number"
    else:
        hint = "take the sizes from the tensor's own shape"
    return Diagnosis(fact, hint, [axis for axis in x.axes if axis.born.before is not None])


@diagnoses("matmul")
def _product(step: Step) -> Diagnosis | None:
    left, right = step.first, step.operand("other")
    if not (left.axes and right.axes):
        return None
    ours, theirs = left.axes[-1], right.axes[-min(2, len(right.axes))]
    if ours.size == theirs.size:
        clash = clash_of(left, right, skip=2)
        has_rank = {len(left.axes), len(right.axes)} == {3 if "b" in step.op else 2}  # bmm, mm
        if clash is None and "matmul" not in step.op and not has_rank:
            return Diagnosis(f"{step.op} takes one fixed rank", "use matmul, or unsqueeze")
        return clash and mismatch(left, right, *clash)
    if ours.scramble:
        return wrong_width(left, -1, theirs.size, "features", "")
    diagnosis = mismatch(left, right, ours, theirs)
    if right.shaped.op == "T" and len(right.axes) > 2:
        return diagnosis._replace(hint="T reverses every axis: use mT, or transpose(-2, -1)")
    if ours.size == right.shape[-1]:
        return diagnosis._replace(hint="use transpose(-2, -1) on the second operand")
    if left.shape[-2:-1] == (theirs.size,):
        return diagnosis._replace(hint="use transpose(-2, -1) on the first operand")
    return diagnosis


@diagnoses("einsum")
def _einsum(step: Step) -> Diagnosis | None:
    try:
        signature = call(OPERATORS["einsum"].rule, step.arguments)
        if signature:
            signature.sizes()
    except ShapeError as error:
        if not error.blame:
            shaped = [record.shaped for record in step.records]
            return Diagnosis(error.fact, "give each axis one letter", (), shaped)
        (first, at), (second, axis) = [(step.of(tensor), axis) for tensor, axis in error.blame]
        terms = [each for tensor, each in signature.operands if step.of(tensor) is second]
        labels = terms[-1]  # one tensor may be given twice
        term = "".join(label for label in labels if isinstance(label, str))
        letter = labels[axis]
        if einops_call(outward(step.frame)):
            letter = einsum_name(step, step.records.index(second), axis, letter)
            hint = f"check where {letter!r} stands in the pattern, or transpose that operand"
        else:
            hint = f"check where {letter!r} stands in {term!r}, or transpose that operand"
        return mismatch(first, second, first.axes[at], second.axes[axis], hint)
    return None


@diagnoses("getitem")
def _masking(step: Step) -> Diagnosis | None:
    index = step.args[1]
    if not (isinstance(index, Tensor) and index.dtype is torch.bool):
        return None
    x, mask = step.records
    for ours, theirs in zip(x.axes, mask.axes, strict=False):
        if ours.size != theirs.size:
            hint = "a mask indexes the leading axes: transpose or flatten it, or write x[:, mask]"
            return mismatch(x, mask, ours, theirs, hint)
    return None


@diagnoses("gather")
def _gathering(step: Step) -> Diagnosis | None:
    x, index = step.records[:2]
    if len(index.axes) != len(x.axes):
        fact = f"the index {index} needs as many axes as {x}"
        return Diagnosis(fact, "unsqueeze the index at dim", (), [index.shaped])
    return None


def out_of_range(step: Step, indices: Record, axis: Axis, noun: str) -> Diagnosis | None:
    """Explain indices that are out of range for `axis`."""
    tensor = step.tensor(indices)
    # After a device-side assert, reading a tensor on that device would fail too.
    if not (tensor.is_cpu and tensor.numel() and is_readable(tensor)):
        return None
    low, high = int(tensor.min()), int(tensor.max())
    if low >= 0 and high < axis.size:
        return None
    fact = f"the indices run from {low} to {high}, but there are {axis.size} {noun}"
    more = f", or make room for {high + 1} {noun}" * (high >= axis.size)
    return Diagnosis(
        fact,
        f"number them from 0 to {axis.size - 1}{more}",
        [axis, *indices.axes],
        [indices.source],
    )
