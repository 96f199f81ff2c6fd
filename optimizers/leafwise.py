"""Builds a transformation from a function that updates one gradient and its moments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.creation.conversion import as_dtype
from ..functional.trees.containers import deep_new
from ..functional.trees.nodes import Path, format_path
from ..functional.trees.paths import leaves_by_path, map_with_paths, with_leaves
from .base import GradientTransformation
from .leaves import Scalar, as_tensor, check_shape, root, widen, zero_count

Start = Callable[[Tensor], Tensor | None]


class MomentsState(NamedTuple):
    count: Any
    mu: Any
    nu: Any


class EmaState(NamedTuple):
    count: Any
    ema: Any


class FactoredState(NamedTuple):
    count: Any
    v_row: Any
    v_col: Any
    v: Any


# In these states `count` may also be a container with a count for each leaf. `as_optimizer` uses
# that to correct the bias of a parameter that has missed some steps.
COUNTED = (MomentsState, EmaState, FactoredState)


def leafwise(
    who: str, state_type: Any, rule: Callable[..., Sequence[Any]], *starts: Start
) -> GradientTransformation:
    """Make the transformation that applies `rule` to each leaf.

    Args:
        who: The name to use in errors.
        state_type: A named tuple of `count`, if it is one of `COUNTED`, and then the moments.
        rule: Maps `(gradient, t, *moments)` to `(update, *moments)`. The step number `t` starts
            at 1, is float64, and is left out if the state has no count.
        starts: For each moment, a function from a parameter to its first value, or to `None`.
    """
    counted = state_type._fields[0] == "count"

    def init(params: Any) -> Any:
        moments = [_start(start, params) for start in starts]
        return state_type(zero_count(), *moments) if counted else state_type(*moments)

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        if not isinstance(state, state_type):
            raise TypeError(f"{who}: expected the state from its init, got {type(state).__name__}")
        counts = leaves_by_path(state[0] if counted else None)
        counts = {path: count + 1 for path, count in counts.items()}
        columns = [leaves_by_path(moment) for moment in state[int(counted) :]]

        def advance(path: Path, leaf: Any) -> Any:
            gradient = as_tensor(leaf)
            moments = [widen(column[path]) if path in column else None for column in columns]
            kept = [moment for moment in moments if moment is not None]
            if not kept:
                at = format_path(path)
                raise ValueError(f"{who}: the update at {at} was not among init's params")
            if state_type is not FactoredState or len(kept) == 1:
                check_shape(who, path, gradient, kept[0], "state")
            t = [counts[path if path in counts else ()].double()] if counted else []
            result, *moved = rule(widen(gradient), *t, *moments)
            for column, moment in zip(columns, moved, strict=True):
                if moment is not None:
                    column[path] = moment.to(column[path].dtype)
            return result.to(gradient.dtype)

        results = map_with_paths(advance, updates)
        fields = zip(state, [counts, *columns] if counted else columns, strict=True)
        return results, state_type(*[with_leaves(old, new) for old, new in fields])

    return GradientTransformation(init, update)


def _start(start: Start, params: Any) -> Any:
    return deep_new(params, lambda param: start(widen(as_tensor(param))))


def filled(value: Scalar = 0.0, dtype: torch.dtype | None = None) -> Start:
    """Start a moment at `value`, stored as `dtype` if that is given."""
    return lambda param: torch.zeros_like(param, dtype=as_dtype(dtype)).add_(value)


def absent(param: Tensor) -> None:
    """The initial value, `None`, of a moment that the transformation does not use."""


def blend(average: Tensor, sample: Tensor, decay: Scalar) -> Tensor:
    """One step of an exponential moving average."""
    return decay * average + (1 - decay) * sample


def blend_squares(average: Tensor, sample: Tensor, decay: Scalar) -> Tensor:
    """`blend` with `sample ** 2`, scaled before it is squared so that it overflows later."""
    return decay * average + (1 - decay) * sample * sample


def corrected_root(squares: Tensor, decay: Scalar, t: Tensor, eps: Scalar = 0.0) -> Tensor:
    """`sqrt(corrected(squares) + eps)`, with the root taken first so that nothing overflows."""
    weight = (1 - decay**t).to(squares.dtype)
    return root(squares + eps * weight) / weight.sqrt()


def corrected(average: Tensor, decay: Scalar, t: Tensor) -> Tensor:
    """Adam's bias correction, for a moving average of `t` samples that started at zero."""
    result: Tensor = average / (1 - decay**t).to(average.dtype)
    return result


def momentum(mu: Tensor, gradient: Tensor, decay: Scalar, t: Tensor, nesterov: bool) -> Tensor:
    """The bias-corrected first moment. With `nesterov`, it looks one step ahead (Dozat, 2016)."""
    if nesterov:
        return blend(corrected(mu, decay, t + 1), corrected(gradient, decay, t), decay)
    return corrected(mu, decay, t)
