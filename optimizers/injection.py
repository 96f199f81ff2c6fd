"""Keeping a transformation's hyperparameters in its state."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, NamedTuple, ParamSpec

import torch
from torch import Tensor

from ..functional.creation.conversion import plain
from ..shapes.errors import unknown_name
from ..shapes.signatures import signature_of
from .base import GradientTransformation, GradientTransformationExtraArgs, run, with_own_cache
from .leaves import zero_count

P = ParamSpec("P")

# These set the structure of the state or the computation, or are functions but not schedules.
_ALWAYS_STATIC = frozenset(
    {"key", "seed", "ns_steps", "min_dim_size_to_factor", "mask", "weight_decay_mask"}
    | {"trust_ratio_mask", "decay_rate_fn", "step_size_fn", "param_labels"}
)


class InjectHyperparamsState(NamedTuple):
    count: Any
    hyperparams: dict[str, Tensor]
    inner_state: Any


class Injected(GradientTransformationExtraArgs):
    """Closures cannot be pickled, so this is pickled as the two calls that made it."""

    made_by: tuple[tuple[Any, ...], tuple[Any, ...], dict[str, Any]]
    first: Callable[[], GradientTransformation]  # makes the inner one, as it is at step 0

    def __repr__(self) -> str:
        (factory, *_), args, kwargs = self.made_by
        listed = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        return f"inject_hyperparams({getattr(factory, '__name__', factory)})({', '.join(listed)})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _remade, self.made_by


def _remade(options: Any, args: Any, kwargs: Any) -> GradientTransformationExtraArgs:
    return inject_hyperparams(*options)(*args, **kwargs)


def inject_hyperparams(
    inner_factory: Callable[P, GradientTransformation],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: torch.dtype | None = None,
) -> Callable[..., GradientTransformationExtraArgs]:
    """Wrap a factory so that any of its numeric arguments can be scheduled, read or changed.

    They are stored as tensors in `state.hyperparams`. For a schedule, that is its latest value.

    Args:
        inner_factory: A function that returns a transformation, such as `adamw`.
        static_args: The names of arguments to pass on untouched. Bools, masks and the sizes that
            built-in factories take always are.
        hyperparam_dtype: The dtype of floating hyperparameters. The default, float64, keeps their
            values exact, and as scalars they do not widen the updates.

    Examples:
        >>> tx = optimizers.inject_hyperparams(optimizers.sgd)(learning_rate=1.0)
        >>> state = tx.init(0.0)
        >>> state.hyperparams["learning_rate"] *= 0.5
        >>> tx.update(1.0, state)[0]
        tensor(-0.5000)
    """
    signature = signature_of(inner_factory)
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    if unknown := static.difference(signature.parameters):
        raise unknown_name("static argument", min(unknown), signature.parameters)
    factory: Callable[..., GradientTransformation] = inner_factory

    def as_hyperparam(value: Any) -> Tensor:
        if isinstance(value, Tensor):
            return value.to(hyperparam_dtype or value.dtype) if value.is_floating_point() else value
        return torch.tensor(value, dtype=hyperparam_dtype or torch.float64, device="cpu")

    @wraps(inner_factory)
    def make(*args: Any, **kwargs: Any) -> GradientTransformationExtraArgs:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        fixed: dict[str, Any] = {}
        for name, value in bound.arguments.items():
            spread = signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD
            fixed.update(value if spread else {name: value})
        fixed = {name: plain(value) for name, value in fixed.items()}
        injected = {
            name: fixed.pop(name)
            for name in list(fixed)
            if name not in static | _ALWAYS_STATIC and _is_injectable(fixed[name])
        }
        schedules = {name: value for name, value in injected.items() if callable(value)}

        def at(count: Tensor, values: dict[str, Any]) -> dict[str, Tensor]:
            values = {**values, **{name: schedule(count) for name, schedule in schedules.items()}}
            return {name: as_hyperparam(value) for name, value in values.items()}

        def init(params: Any) -> InjectHyperparamsState:
            values = at(zero_count(), injected)
            inner_state = factory(**fixed, **values).init(params)
            return InjectHyperparamsState(zero_count(), values, inner_state)

        def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            values = at(state.count, state.hyperparams)
            inner = factory(**fixed, **values)
            updates, inner_state = run(inner, updates, state.inner_state, params, extra)
            return updates, InjectHyperparamsState(state.count + 1, values, inner_state)

        tx = Injected(init, with_own_cache(update))
        tx.made_by = (inner_factory, static, hyperparam_dtype), args, kwargs
        tx.first = lambda: factory(**fixed, **at(zero_count(), injected))
        return tx

    return make


def _is_injectable(value: Any) -> bool:
    return not isinstance(value, bool) and (
        isinstance(value, int | float | Tensor) or callable(value)
    )
