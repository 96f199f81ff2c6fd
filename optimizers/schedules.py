"""Values that change with the step number, which starts at 0.

A schedule gives a float for an `int`, and float64 values for a tensor or an array of steps.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .arguments import recorded
from .base import Recipe

Schedule = Callable[[Any], Any]


class _Formula:
    """A built-in schedule. Its formula is written once for numbers and tensors."""

    _recipe: Recipe | None = None

    def __init__(self, formula: Schedule) -> None:
        self._formula = formula

    def __call__(self, count: Any) -> Any:
        if isinstance(count, np.ndarray):
            return np.asarray(self(torch.from_numpy(count.copy())))
        return self._formula(count.double() if isinstance(count, Tensor) else count)

    def __repr__(self) -> str:
        return repr(self._recipe)

    def __reduce__(self) -> Any:
        return self._recipe and self._recipe.reduce()


def value_at(schedule: Schedule, count: int | Tensor) -> Any:
    """Evaluate a schedule. One written by the user always gets a tensor."""
    if isinstance(count, Tensor) or isinstance(schedule, _Formula):
        return schedule(count)
    return schedule(torch.tensor(count, device="cpu"))


@recorded
def constant_schedule(value: float) -> Schedule:
    """The same value at every step."""
    return _Formula(lambda count: value + 0.0 * count)


@recorded
def linear_schedule(
    init_value: float, end_value: float, transition_steps: int, transition_begin: int = 0
) -> Schedule:
    """A straight line to `end_value` over `transition_steps`, starting at `transition_begin`.

    Examples:
        >>> schedule = optimizers.linear_schedule(1.0, 0.0, 4)
        >>> [schedule(step) for step in range(6)]
        [1.0, 0.75, 0.5, 0.25, 0.0, 0.0]
    """
    return polynomial_schedule(init_value, end_value, 1, transition_steps, transition_begin)


@recorded
def polynomial_schedule(
    init_value: float,
    end_value: float,
    power: float,
    transition_steps: int,
    transition_begin: int = 0,
) -> Schedule:
    """As `linear_schedule`, with the remaining fraction of the way raised to `power`.

    With no `transition_steps`, the value stays at `init_value`.
    """
    if transition_steps == 0:
        return constant_schedule(init_value)

    def formula(count: Any) -> Any:
        remaining = 1 - _progress(count - transition_begin, transition_steps)
        return end_value + (init_value - end_value) * remaining**power

    return _Formula(formula)


@recorded
def exponential_decay(
    init_value: float,
    transition_steps: int,
    decay_rate: float,
    transition_begin: int = 0,
    staircase: bool = False,
    end_value: float | None = None,
) -> Schedule:
    """Multiply by `decay_rate` over each `transition_steps`, from `transition_begin` on.

    Args:
        init_value: The first value.
        transition_steps: The length of a period. With 0, the value stays at `init_value`.
        decay_rate: The factor for each period. With 0, the value stays at `init_value`.
        transition_begin: The step at which the first period begins.
        staircase: Whether the value changes only at the end of each period.
        end_value: The value at which decay, or growth, stops.
    """
    if transition_steps == 0 or decay_rate == 0:
        return constant_schedule(init_value)

    def formula(count: Any) -> Any:
        elapsed = _clamp(count - transition_begin, 0, math.inf)
        periods = elapsed // transition_steps if staircase else elapsed / transition_steps
        if decay_rate > 1:  # Python's power raises an error where torch's would overflow.
            periods = _clamp(periods, 0, 700 / math.log(decay_rate))
        value = init_value * float(decay_rate) ** periods
        if end_value is None:
            return value
        low, high = (end_value, math.inf) if decay_rate < 1 else (-math.inf, end_value)
        return _clamp(value, low, high)

    return _Formula(formula)


@recorded
def cosine_decay_schedule(
    init_value: float, decay_steps: int, alpha: float = 0.0, exponent: float = 1.0
) -> Schedule:
    """Half a cosine wave, raised to `exponent`, from `init_value` to `alpha * init_value`."""
    return _Formula(
        lambda count: _cosine(init_value, alpha * init_value, count, decay_steps, exponent)
    )


@recorded
def warmup_cosine_decay_schedule(
    init_value: float,
    peak_value: float,
    warmup_steps: int,
    decay_steps: int,
    end_value: float = 0.0,
    exponent: float = 1.0,
) -> Schedule:
    """A straight line to `peak_value`, then a cosine. `decay_steps` includes the warm-up.

    Examples:
        >>> schedule = optimizers.warmup_cosine_decay_schedule(0.0, 1.0, 2, 4)
        >>> [schedule(step) for step in range(5)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """
    length = decay_steps - warmup_steps
    if length <= 0:
        raise ValueError(
            f"warmup_cosine_decay_schedule: decay_steps ({decay_steps}) includes the warm-up, "
            f"so it must be above warmup_steps ({warmup_steps})"
        )
    decay = _Formula(lambda count: _cosine(peak_value, end_value, count, length, exponent))
    warmup = linear_schedule(init_value, peak_value, warmup_steps)
    return join_schedules([warmup, decay], [warmup_steps])


@recorded
def cosine_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """One cycle in two cosines: up to `peak_value` after `pct_start` of the steps, then down.

    It starts at `peak_value / div_factor`, and ends `final_div_factor` times lower than that.
    """
    start, peak = peak_value / div_factor, int(pct_start * transition_steps)
    knots = [(0, start), (peak, peak_value), (transition_steps, start / final_div_factor)]
    return _piecewise("cosine_onecycle_schedule", knots, _cosine)


@recorded
def linear_onecycle_schedule(
    transition_steps: int,
    peak_value: float,
    pct_start: float = 0.3,
    pct_final: float = 0.85,
    div_factor: float = 25.0,
    final_div_factor: float = 1e4,
) -> Schedule:
    """As `cosine_onecycle_schedule` in straight lines, back at the start value at `pct_final`."""
    start = peak_value / div_factor
    knots = [
        (0, start),
        (int(pct_start * transition_steps), peak_value),
        (int(pct_final * transition_steps), start),
        (transition_steps, start / final_div_factor),
    ]
    return _piecewise("linear_onecycle_schedule", knots, _line)


@recorded
def piecewise_constant_schedule(
    init_value: float, boundaries_and_scales: Mapping[int, float] | None = None
) -> Schedule:
    """Multiply the value by each scale when its step is reached.

    Examples:
        >>> schedule = optimizers.piecewise_constant_schedule(8.0, {1: 0.5, 3: 0.25})
        >>> [schedule(step) for step in range(4)]
        [8.0, 4.0, 4.0, 1.0]
    """
    drops = sorted((boundaries_and_scales or {}).items())
    if any(scale < 0 for _, scale in drops):
        raise ValueError(
            f"piecewise_constant_schedule: scales must be at least 0, got {dict(drops)}"
        )

    def formula(count: Any) -> Any:
        value = init_value + 0.0 * count
        for boundary, scale in drops:
            value = _where(count < boundary, value, value * scale)
        return value

    return _Formula(formula)


@recorded
def join_schedules(schedules: Sequence[Schedule], boundaries: Sequence[int]) -> Schedule:
    """Switch to the next schedule at each boundary. Each counts its steps from 0."""
    for schedule in schedules:
        if not callable(schedule):
            raise TypeError(
                f"join_schedules: expected schedules, got {schedule!r}; use constant_schedule"
            )
    if len(schedules) != len(boundaries) + 1 or list(boundaries) != sorted(boundaries):
        raise ValueError(
            f"join_schedules: {len(schedules)} schedules need {len(schedules) - 1} boundaries in "
            f"rising order, got {list(boundaries)}"
        )

    def formula(count: Any) -> Any:
        value = value_at(schedules[0], count)
        for boundary, schedule in zip(boundaries, schedules[1:], strict=True):
            later = value_at(schedule, _clamp(count - boundary, 0, math.inf))
            value = _where(count < boundary, value, later)
        return value

    return _Formula(formula)


def _piecewise(who: str, knots: list[tuple[int, float]], curve: Callable[..., Any]) -> Schedule:
    """The schedule that follows `curve` from each `(step, value)` to the next."""
    steps = [step for step, _ in knots]
    if steps[-1] <= 0 or steps != sorted(steps):
        raise ValueError(f"{who}: the phases must follow each other, but begin at steps {steps}")

    def formula(count: Any) -> Any:
        value = knots[-1][1] + 0.0 * count
        for (begin, start), (end, stop) in reversed(list(pairwise(knots))):
            value = _where(count < end, curve(start, stop, count - begin, end - begin or 1), value)
        return value

    return _Formula(formula)


def _line(start: float, stop: float, count: Any, length: int) -> Any:
    return start + (stop - start) * _progress(count, length)


def _cosine(start: float, stop: float, count: Any, length: int, exponent: float = 1.0) -> Any:
    angle = math.pi * _progress(count, length)
    cosine = angle.cos() if isinstance(angle, Tensor) else math.cos(angle)
    return stop + (start - stop) * ((1 + cosine) / 2) ** exponent


def _progress(count: Any, length: int) -> Any:
    return _clamp(count / length, 0.0, 1.0)


def _clamp(x: Any, low: float, high: float) -> Any:
    return x.clamp(min=low).clamp(max=high) if isinstance(x, Tensor) else min(max(x, low), high)


def _where(condition: Any, this: Any, otherwise: Any) -> Any:
    if isinstance(condition, Tensor):
        this = torch.as_tensor(this, dtype=torch.float64, device=condition.device)
        return torch.where(condition, this, otherwise)
    return this if condition else otherwise
