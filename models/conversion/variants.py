"""Traces a module again with one thing changed, and marks in the first trace what that affects."""

from __future__ import annotations

import math
from typing import Any

import torch

from ... import functional as F
from ...functional.trees.containers import deep_flatten
from ...graph import Layer
from ...graph.constants import MODEL_DTYPE
from ...ops.table import operation_name
from .errors import KEEP_AS_LAYER, ConversionError
from .operations import AUTOCAST, LIMITS, after, assign, without_autocast
from .tracing.recorder import LOOP_HINT
from .tracing.trace import (
    Call,
    Limit,
    Trace,
    Value,
    are_alike,
    identity,
    pair_calls,
    shape_and_dtype,
)
from .tracing.tracer import FailedTrace, Tracer

# These take a tensor with no axes wherever they take a number.
_TAKE_TENSORS = """
    where masked_fill add sub mul clamp clip clamp_min clamp_max full full_like new_full updated
""".split()  # noqa: SIM905


def in_other_precision(tracer: Tracer, training: bool, examples: dict[str, int]) -> Trace:
    """The trace under autocast, and in another dtype if the module can run in one."""
    other = _other_dtype(tracer.members.dtype)
    try:
        return tracer.trace(training, examples, dtype=other, autocast=True)
    except FailedTrace:
        return tracer.trace(training, examples, autocast=True)


def _other_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float64 else torch.float64


def _as_limit(ours: float, theirs: float, dtype: torch.dtype) -> Limit | float:
    """The multiple of one of `torch.finfo`'s numbers that gives both, or else `ours`."""
    for name in LIMITS:
        factor = ours / getattr(torch.finfo(dtype), name)
        other = factor * getattr(torch.finfo(_other_dtype(dtype)), name)
        if factor > 0 and math.isclose(other, theirs):
            return Limit(name, factor)
    return ours


def mark_precision(trace: Trace, other: Trace, dtype: torch.dtype) -> None:
    """Make the calls follow `model.to(dtype)` and autocast as the module's do.

    Code that wrote `x.dtype` and code that wrote `torch.float32` differ only in the `other` trace.
    """

    def followed(name: str, ours: Any, theirs: Any) -> Any:
        if ours is dtype and isinstance(theirs, torch.dtype) and theirs is not dtype:
            return MODEL_DTYPE
        if type(ours) is type(theirs) is float and ours != theirs and name in _TAKE_TENSORS:
            return _as_limit(ours, theirs, dtype)
        return ours

    pairs = pair_calls(trace, other, lambda a, b: len(a.args) == len(b.args))
    for call, twin in pairs.items():
        name = operation_name(call.target)
        call.args = tuple(followed(name, a, b) for a, b in zip(call.args, twin.args, strict=True))
        call.kwargs = {k: followed(name, v, twin.kwargs.get(k)) for k, v in call.kwargs.items()}
        if name in AUTOCAST and not twin.autocast:
            call.target, call.args = without_autocast, (name, *call.args)


def mark_random_branches(tracer: Tracer, trace: Trace, training: bool, examples: Any) -> None:
    """Fill in `trace.skipped`. Each branch, as in layer drop, must only skip some calls."""
    for position, condition in enumerate(trace.random_branches):
        other = tracer.trace(training, examples, unlikely=[position])
        if not _mark_skipped(trace, other, condition):
            assert isinstance(condition.source, Call)
            raise ConversionError(
                "it branches on a random draw, and does more than skip layers that keep no state",
                f"set that rate to 0, choose with torch.where, or {KEEP_AS_LAYER}",
                condition.source.site,
            )


def _mark_skipped(trace: Trace, other: Trace, condition: Value) -> bool:
    """Note what `other` uses in place of the calls that it skips. False if it does more."""
    pairs = pair_calls(other, trace, lambda a, b: a.target is not identity and are_alike(a, b))
    kept = set(pairs.values())
    if any(call not in pairs and call.target not in (identity, after) for call in other.calls):
        return False
    # The model makes every call whatever the draw, which is harmless unless one keeps statistics.
    if any(_updates_statistics(call) for call in trace.calls if call not in kept):
        return False
    outputs = [deep_flatten(each.outputs)[0] for each in (other, trace)]
    if list(outputs[0]) != list(outputs[1]):
        return False

    order: dict[Any, int] = {call: position for position, call in enumerate(trace.calls)}
    ours = {a: b for x, y in pairs.items() for a, b in zip(x.results, y.results, strict=True)}
    uses = [use for x, y in pairs.items() for use in zip(x.inputs, y.inputs, strict=True)]
    uses += zip(outputs[0].values(), outputs[1].values(), strict=True)
    for theirs, used in uses:
        value, instead = _origin(used), ours.get(_origin(theirs), _origin(theirs))
        if instead is value or (instead.key == value.key and not isinstance(value.source, Call)):
            continue
        if value.source in kept or order.get(instead.source, -1) >= order.get(value.source, -1):
            return False
        branch, earlier = trace.skipped.setdefault(value, (condition, instead))
        if branch is not condition or earlier.key != instead.key:
            return False
    return all(shape_and_dtype(a) == shape_and_dtype(b) for a, (_, b) in trace.skipped.items())


def _origin(value: Value) -> Value:
    while isinstance(value.source, Call) and value.source.target in (identity, after):
        value = value.source.args[0]
    return value


def check_index_loops(tracer: Tracer, trace: Trace, training: bool, examples: Any) -> None:
    """Refuse a loop over nonzero entries in which one iteration affects others, as by a counter."""
    if not trace.index_loops:
        return
    other = tracer.trace(training, examples, skips_first_index=True)
    pairs = pair_calls(other, trace, are_alike)
    faults = [call for call in other.calls if call not in pairs]
    faults += [c for c in trace.calls if _updates_statistics(c) and c.results[0].iteration]
    if faults:
        fact = "this call depends on how often a loop over nonzero entries has run"
        raise ConversionError(fact, LOOP_HINT, faults[0].site)


def _updates_statistics(call: Call) -> bool:
    has_buffers = isinstance(call.target, Layer) and any(True for _ in call.target.buffers())
    return call.has_effect and (has_buffers or call.target in (F.batch_norm, assign))
