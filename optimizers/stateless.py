"""Steps that keep no state, and the tools for writing one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..functional.trees.paths import leaves_by_path
from .arguments import recorded
from .base import EmptyState, GradientTransformation
from .leaves import Scalar, as_tensor, floored, map_updates, map_with_params, require_params, widen
from .norms import clipping_divisors, joint_norm, magnitude, norm, root_mean_square


@recorded
def stateless(f: Callable[[Any, Any], Any]) -> GradientTransformation:
    """Make a transformation of `f(updates, params)`, where `params` may be `None`.

    Examples:
        >>> @optimizers.stateless
        ... def signs(updates, params):
        ...     return F.deep_new(updates, torch.sign)
        >>> signs.update({"w": torch.tensor(-3.0)}, signs.init(None))
        ({'w': tensor(-1.)}, EmptyState())
    """

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, EmptyState]:
        return f(updates, params), EmptyState()

    return GradientTransformation(lambda params: EmptyState(), update)


@recorded
def stateless_with_tree_map(f: Callable[[Tensor, Any], Any]) -> GradientTransformation:
    """Make a transformation of `f(update, param)` on each leaf, where `param` may be `None`.

    Examples:
        >>> decay = optimizers.stateless_with_tree_map(lambda update, param: update + 0.1 * param)
        >>> decay.update([1.0], decay.init(None), [5.0])[0]
        [tensor(1.5000)]
    """
    who = "stateless_with_tree_map"
    return stateless(lambda updates, params: map_with_params(who, f, updates, params))


def each_update(fn: Callable[[Tensor], Tensor]) -> GradientTransformation:
    """Make the step that applies `fn` to each update."""
    return stateless(lambda updates, params: map_updates(fn, updates))


def each_pair(who: str, fn: Callable[[Tensor, Tensor], Tensor]) -> GradientTransformation:
    """Make the step that applies `fn` to each update and its parameter, which it requires."""

    def apply(updates: Any, params: Any) -> Any:
        require_params(who, params)
        return map_with_params(who, fn, updates, params)

    return stateless(apply)


@recorded
def identity() -> GradientTransformation:
    """Leave the updates as they are."""
    return stateless(lambda updates, params: updates)


@recorded
def set_to_zero() -> GradientTransformation:
    """Replace each update with zeros, even where it is not finite."""
    return each_update(torch.zeros_like)


@recorded
def scale(step_size: Scalar) -> GradientTransformation:
    """Multiply the updates by `step_size`."""
    return each_update(lambda update: update * step_size)


@recorded
def scale_by_trust_ratio(
    min_norm: Scalar = 0.0, trust_coefficient: Scalar = 1.0, eps: Scalar = 0.0
) -> GradientTransformation:
    """Scale each update by `trust_coefficient * norm(param) / (norm(update) + eps)`.

    Both norms are at least `min_norm`. If either is zero, the update is left as it is.
    """

    def rescale(update: Tensor, param: Tensor) -> Tensor:
        scale = magnitude(update).clamp(min=1)  # The norm itself may be too large for the dtype.
        scaled = update / scale
        update_norm = floored(norm(scaled), min_norm / scale)
        param_norm = floored(norm(param), min_norm)
        zero = (update_norm == 0) | (param_norm == 0)
        direction = scaled / torch.where(zero, 1.0, update_norm + eps / scale)
        return torch.where(zero, update, direction * (trust_coefficient * param_norm))

    return each_pair("scale_by_trust_ratio", rescale)


@recorded
def scale_by_param_block_rms(min_scale: Scalar = 1e-3) -> GradientTransformation:
    """Scale each update by its parameter's root mean square, or by `min_scale` if that is more."""
    return each_pair(
        "scale_by_param_block_rms",
        lambda update, param: update * floored(root_mean_square(param), min_scale),
    )


@recorded
def centralize() -> GradientTransformation:
    """Subtract from each `(out, in, ...)` gradient the mean of each output's slice.

    Vectors and scalars are left as they are.

    Examples:
        >>> optimizers.centralize().update(torch.tensor([[1.0, 3.0], [5.0, 5.0]]), None)[0]
        tensor([[-1.,  1.],
                [ 0.,  0.]])
    """
    return each_update(
        lambda g: g - g.mean(tuple(range(1, g.ndim)), keepdim=True) if g.ndim > 1 else g
    )


@recorded
def clip(max_delta: Scalar) -> GradientTransformation:
    """Clip each element to `[-max_delta, max_delta]`."""
    if isinstance(max_delta, Tensor):
        return each_update(lambda update: update.maximum(-max_delta).minimum(max_delta))
    return each_update(lambda update: update.clamp(-max_delta, max_delta))


@recorded
def clip_by_block_rms(threshold: Scalar) -> GradientTransformation:
    """Shrink each leaf whose root mean square is above `threshold` down to that."""

    def shrink(update: Tensor) -> Tensor:
        scale = magnitude(update)
        first, second = clipping_divisors(scale, root_mean_square(update / scale), threshold)
        return update / first / second

    return each_update(shrink)


@recorded
def clip_by_global_norm(max_norm: Scalar) -> GradientTransformation:
    """Shrink all the updates by one factor, so that their joint norm is at most `max_norm`.

    Examples:
        >>> optimizers.clip_by_global_norm(1.0).update([300.0, 400.0], None)[0]
        [tensor(0.6000), tensor(0.8000)]
    """

    def apply(updates: Any, params: Any) -> Any:
        leaves = [widen(as_tensor(leaf)) for leaf in leaves_by_path(updates).values()]
        if not leaves:
            return updates
        first, second = clipping_divisors(*joint_norm(leaves), max_norm)
        return map_updates(lambda x: x / first.to(x.device) / second.to(x.device), updates)

    return stateless(apply)
