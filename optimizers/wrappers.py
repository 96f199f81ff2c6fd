"""Wrappers that skip some steps: gradient accumulation, and skipping non-finite gradients."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.creation.conversion import as_dtype, plain
from ..functional.trees.containers import deep_map, deep_new
from ..functional.trees.paths import leaves_by_path, map_with_paths
from .arguments import recorded
from .base import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    Recipe,
    check_transformation,
    run,
    with_own_cache,
)
from .leaves import as_tensor, cast_like, map_updates, map_with_params, widen, zero_count
from .schedules import Schedule


class ApplyIfFiniteState(NamedTuple):
    notfinite_count: Any
    last_finite: Any
    total_notfinite: Any
    inner_state: Any


class MultiStepsState(NamedTuple):
    mini_step: Any
    gradient_step: Any
    inner_opt_state: Any
    acc_grads: Any
    skip_state: Any


@recorded
def apply_if_finite(
    inner: GradientTransformation, max_consecutive_errors: int
) -> GradientTransformationExtraArgs:
    """If a gradient has a NaN or an infinity, give zero updates and leave `inner`'s state alone.

    After `max_consecutive_errors` skips in a row, such gradients are let through, so that the
    failure shows. The state has `last_finite`, `notfinite_count` (in a row) and `total_notfinite`.

    Examples:
        >>> tx = optimizers.apply_if_finite(optimizers.sgd(0.1), 3)
        >>> updates, state = tx.update([1.0, float("nan")], tx.init([0.0, 0.0]))
        >>> updates, state.total_notfinite
        ([tensor(0.), tensor(0.)], tensor(1))
    """
    check_transformation("apply_if_finite", inner)

    def init(params: Any) -> ApplyIfFiniteState:
        count = zero_count()
        return ApplyIfFiniteState(count, count == 0, zero_count(), inner.init(params))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        finite = zero_count() == 0
        for leaf in leaves_by_path(updates).values():
            finite = finite & as_tensor(leaf).isfinite().all()
        in_a_row = (state.notfinite_count + 1) * ~finite
        updates, inner_state = _choose(
            finite | (in_a_row > max_consecutive_errors),
            lambda: run(inner, updates, state.inner_state, params, extra_args),
            lambda: (map_updates(torch.zeros_like, updates), state.inner_state),
        )
        total = state.total_notfinite + ~finite
        return updates, ApplyIfFiniteState(in_a_row, finite, total, inner_state)

    return GradientTransformationExtraArgs(init, update)


class MultiSteps(GradientTransformationExtraArgs):
    """Accumulate gradients over several calls, and step as if they came from one large batch.

    The calls in between give zero updates, and do not advance `opt` or its schedules.

    Args:
        opt: The transformation that takes the accumulated gradient.
        every_k_schedule: How many calls make one step, or a function of the steps taken so far.
        use_grad_mean: Whether to average the gradients, or else to sum them.
        should_skip_update_fn: Maps `(updates, steps_taken, params)` to `(skip, skip_state)`.
            A skipped call does not count.
        accumulator_dtype: The dtype of the sum. The default is the parameter's, and at least
            float32.

    Examples:
        >>> tx = optimizers.MultiSteps(optimizers.sgd(1.0), 2)
        >>> first, state = tx.update(1.0, tx.init(0.0))
        >>> second, state = tx.update(3.0, state)
        >>> first, second, tx.has_updated(state)
        (tensor(0.), tensor(-2.), tensor(True))
    """

    def __new__(
        cls,
        opt: GradientTransformation,
        every_k_schedule: int | Schedule,
        use_grad_mean: bool = True,
        should_skip_update_fn: Callable[[Any, Tensor, Any], tuple[Any, Any]] | None = None,
        accumulator_dtype: torch.dtype | None = None,
    ) -> MultiSteps:
        check_transformation("MultiSteps", opt)
        every, stored = plain(every_k_schedule), as_dtype(accumulator_dtype)
        if not (callable(every) or (isinstance(every, int) and every >= 1)):
            raise ValueError(f"MultiSteps: every_k_schedule must be 1 or more, got {every!r}")
        should_skip = should_skip_update_fn or (lambda updates, step, params: (False, ()))

        def init(params: Any) -> MultiStepsState:
            zeros = deep_new(params, lambda p: torch.zeros_like(widen(as_tensor(p))))
            sums = deep_new(zeros, lambda zero: zero.to(stored or zero.dtype))
            skip_state = should_skip(zeros, zero_count(), params)[1]
            return MultiStepsState(zero_count(), zero_count(), opt.init(params), sums, skip_state)

        def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            skip, skip_state = should_skip(updates, state.gradient_step, params)
            counts = ~_tensor(skip)
            sums = _choose(counts, lambda: _sum(state.acc_grads, updates), lambda: state.acc_grads)
            calls = state.mini_step + counts
            due = counts & (calls >= (every(state.gradient_step) if callable(every) else every))

            def step() -> tuple[Any, ...]:
                divisor = calls.clamp(min=1) if use_grad_mean else 1
                gradients = map_with_paths(lambda _, total: widen(total) / divisor, sums)
                results, inner_state = run(opt, gradients, state.inner_opt_state, params, extra)
                return results, inner_state, map_updates(torch.zeros_like, sums)

            def wait() -> tuple[Any, ...]:
                return map_updates(torch.zeros_like, sums), state.inner_opt_state, sums

            results, inner_state, left = _choose(due, step, wait)
            results = cast_like(results, leaves_by_path(updates))
            taken = state.gradient_step + due
            return results, MultiStepsState(calls * ~due, taken, inner_state, left, skip_state)

        self = super().__new__(cls, init, with_own_cache(update))
        given = {
            "opt": opt,
            "every_k_schedule": every,
            "use_grad_mean": use_grad_mean,
            "should_skip_update_fn": should_skip_update_fn,
            "accumulator_dtype": accumulator_dtype,
        }
        self._recipe = Recipe(cls, given)
        return self

    def has_updated(self, state: MultiStepsState) -> Tensor:
        """True if the call that returned `state` ran `opt`."""
        stepped: Tensor = (state.mini_step == 0) & (state.gradient_step > 0)
        return stepped

    def gradient_transformation(self) -> GradientTransformationExtraArgs:
        """Return this object, which unlike Optax's is a transformation already."""
        return self


def _sum(sums: Any, updates: Any) -> Any:
    """Add the updates to the sums. One that is `None` adds nothing."""
    wide = map_with_paths(lambda _, update: widen(as_tensor(update)), updates)
    added = leaves_by_path(map_with_params("MultiSteps", torch.add, wide, sums))
    return map_with_paths(lambda path, total: added.get(path, total).to(total.dtype), sums)


def _tensor(value: Any) -> Tensor:
    """Unlike `torch.as_tensor`, this moves nothing to the default device."""
    return value if isinstance(value, Tensor) else torch.tensor(value, device="cpu")


def _choose(flag: Tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """Run one branch in eager mode on the CPU. Otherwise run both, and use `torch.where`."""
    known = None
    if flag.device.type == "cpu" and not torch.compiler.is_compiling():
        with suppress(RuntimeError):  # Under vmap, it has no single value.
            known = bool(flag)
    if known is not None:
        return if_true() if known else if_false()

    def select(this: Any, other: Any) -> Any:
        return this if this is other else torch.where(flag, _tensor(this), _tensor(other))

    return deep_map(select, if_true(), if_false())
