"""The learning rate and weight decay, each of which may be a number or a schedule."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from .arguments import recorded
from .base import GradientTransformation, run
from .leaves import Scalar, zero_count
from .masking import Mask, masked
from .schedules import Schedule
from .stateless import each_pair, each_update, identity

Rate = Scalar | Schedule


class ScheduleState(NamedTuple):
    count: Any


@recorded
def scale_by_schedule(step_size_fn: Schedule) -> GradientTransformation:
    """Multiply the updates by `step_size_fn(step)`, where the first step is 0."""
    if not callable(step_size_fn):
        raise TypeError(f"scale_by_schedule: expected a schedule, got {step_size_fn!r}; use scale")
    return _at_rate(step_size_fn, lambda size: each_update(lambda update: update * size))


@recorded
def scale_by_learning_rate(
    learning_rate: Rate | None = None, *, flip_sign: bool = True
) -> GradientTransformation:
    """Multiply by minus a number or schedule, so that adding the updates lowers the loss.

    With `None`, the updates and their sign are left as they are.

    Examples:
        >>> optimizers.scale_by_learning_rate(0.5).update(3.0, None)[0]
        tensor(-1.5000)
    """
    if learning_rate is None:
        return identity()

    def at(rate: Scalar) -> GradientTransformation:
        factor = -rate if flip_sign else rate
        return each_update(lambda update: update * factor)

    return _at_rate(learning_rate, at)


@recorded
def add_decayed_weights(
    weight_decay: Rate = 0.0, mask: Mask | None = None
) -> GradientTransformation:
    """Add `weight_decay * param` to each update, or to those that `mask` selects.

    Before an adaptive step this is L2 regularization, and after one it is decoupled decay.

    Examples:
        >>> optimizers.add_decayed_weights(0.1).update(1.0, None, 5.0)[0]
        tensor(1.5000)
    """

    def at(rate: Scalar) -> GradientTransformation:
        return each_pair("add_decayed_weights", lambda update, param: update + rate * param)

    step = _at_rate(weight_decay, at)
    return step if mask is None else masked(step, mask)


def _at_rate(rate: Rate, at: Callable[[Scalar], GradientTransformation]) -> GradientTransformation:
    """Return `at(rate)`. If `rate` is a schedule, count the steps and use its current value."""
    if not callable(rate):
        return at(rate)

    def update(updates: Any, state: ScheduleState, params: Any = None) -> tuple[Any, Any]:
        updates, _ = run(at(rate(state.count)), updates, None, params, {})
        return updates, ScheduleState(state.count + 1)

    return GradientTransformation(lambda params: ScheduleState(zero_count()), update)
