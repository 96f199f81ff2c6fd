"""Steps that keep running statistics of each gradient. None of them changes the sign."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ..shapes.errors import unknown_name
from .arguments import recorded
from .base import GradientTransformation
from .leafwise import (
    EmaState,
    MomentsState,
    absent,
    blend,
    blend_squares,
    corrected,
    corrected_root,
    filled,
    leafwise,
    momentum,
)
from .leaves import Scalar, root


class TraceState(NamedTuple):
    trace: Any


class ScaleByRssState(NamedTuple):
    sum_of_squares: Any


class ScaleByAdaDeltaState(NamedTuple):
    e_g: Any
    e_x: Any


@recorded
def trace(
    decay: Scalar, nesterov: bool = False, accumulator_dtype: torch.dtype | None = None
) -> GradientTransformation:
    """Heavy-ball momentum: `trace = gradient + decay * trace`.

    Examples:
        >>> tx = optimizers.trace(0.5)
        >>> _, state = tx.update(1.0, tx.init(0.0))
        >>> tx.update(1.0, state)[0]
        tensor(1.5000)
    """

    def rule(g: Tensor, total: Tensor) -> tuple[Tensor, ...]:
        total = g + decay * total
        return g + decay * total if nesterov else total, total

    return leafwise("trace", TraceState, rule, filled(dtype=accumulator_dtype))


@recorded
def ema(
    decay: Scalar, debias: bool = True, accumulator_dtype: torch.dtype | None = None
) -> GradientTransformation:
    """An exponential moving average: `ema = decay * ema + (1 - decay) * update`.

    With `debias`, the result is corrected for the average having started at zero.
    """

    def rule(g: Tensor, t: Tensor, average: Tensor) -> tuple[Tensor, ...]:
        average = blend(average, g, decay)
        return corrected(average, decay, t) if debias else average, average

    return leafwise("ema", EmaState, rule, filled(dtype=accumulator_dtype))


@recorded
def scale_by_adam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """Adam's direction, `mu / (sqrt(nu + eps_root) + eps)`, from bias-corrected moments.

    Args:
        b1: The decay of `mu`, the average gradient.
        b2: The decay of `nu`, the average squared gradient.
        eps: Added outside the square root.
        eps_root: Added inside it.
        mu_dtype: The dtype that `mu` is stored in, to save memory.
        nesterov: Whether `mu` looks one step ahead, as in NAdam.

    Examples:
        >>> tx = optimizers.scale_by_adam()
        >>> gradient = torch.tensor([-3.0, 0.0, 20.0])
        >>> tx.update(gradient, tx.init(gradient))[0]
        tensor([-1.0000,  0.0000,  1.0000])
    """

    def rule(g: Tensor, t: Tensor, mu: Tensor, nu: Tensor) -> tuple[Tensor, ...]:
        mu, nu = blend(mu, g, b1), blend_squares(nu, g, b2)
        spread = corrected_root(nu, b2, t, eps_root) + eps
        return momentum(mu, g, b1, t, nesterov) / spread, mu, nu

    return leafwise("scale_by_adam", MomentsState, rule, filled(dtype=mu_dtype), filled())


@recorded
def scale_by_belief(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """As `scale_by_adam`, but `nu` averages the squared distance of the gradient from `mu`."""

    def rule(g: Tensor, t: Tensor, mu: Tensor, nu: Tensor) -> tuple[Tensor, ...]:
        mu = blend(mu, g, b1)
        nu = blend_squares(nu, g - mu, b2) + eps_root
        return momentum(mu, g, b1, t, nesterov) / (corrected_root(nu, b2, t) + eps), mu, nu

    return leafwise("scale_by_belief", MomentsState, rule, filled(), filled())


@recorded
def scale_by_adamax(
    b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> GradientTransformation:
    """As `scale_by_adam`, but divides by a decaying maximum of the gradient's magnitude."""

    def rule(g: Tensor, t: Tensor, mu: Tensor, nu: Tensor) -> tuple[Tensor, ...]:
        mu, nu = blend(mu, g, b1), torch.maximum(b2 * nu, g.abs() + eps)
        return corrected(mu, b1, t) / nu, mu, nu

    return leafwise("scale_by_adamax", MomentsState, rule, filled(), filled())


@recorded
def scale_by_radam(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformation:
    """As `scale_by_adam`, but plain momentum until `nu` holds `threshold` effective samples."""
    limit = 2 / (1 - b2) - 1

    def rule(g: Tensor, t: Tensor, mu: Tensor, nu: Tensor) -> tuple[Tensor, ...]:
        mu, nu = blend(mu, g, b1), blend_squares(nu, g, b2)
        samples = limit - 2 * t * b2**t / (1 - b2**t)
        ready = samples >= threshold
        ratio = (samples - 4) * (samples - 2) * limit / ((limit - 4) * (limit - 2) * samples)
        rectifier = root(torch.where(ready, ratio, 1.0)).to(g.dtype)
        plain = momentum(mu, g, b1, t, nesterov)
        adaptive = rectifier * plain / (corrected_root(nu, b2, t, eps_root) + eps)
        return torch.where(ready, adaptive, plain), mu, nu

    return leafwise("scale_by_radam", MomentsState, rule, filled(), filled())


@recorded
def scale_by_yogi(
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-3,
    eps_root: Scalar = 0.0,
    initial_accumulator_value: Scalar = 1e-6,
) -> GradientTransformation:
    """As `scale_by_adam`, but `nu` moves towards the squared gradient by additive steps."""

    def rule(g: Tensor, t: Tensor, mu: Tensor, nu: Tensor) -> tuple[Tensor, ...]:
        mu, nu = blend(mu, g, b1), nu + (1 - b2) * torch.sign(g * g - nu) * g * g
        return corrected(mu, b1, t) / (corrected_root(nu, b2, t, eps_root) + eps), mu, nu

    start = filled(initial_accumulator_value)
    return leafwise("scale_by_yogi", MomentsState, rule, filled(), start)


@recorded
def scale_by_lion(
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: torch.dtype | None = None,
    *,
    mode: Literal["hard", "smooth", "refined"] = "hard",
    smooth_beta: Scalar = 1.0,
) -> GradientTransformation:
    """The sign of `b1 * mu + (1 - b1) * gradient`, where `mu` is an average with decay `b2`.

    In place of the sign, "smooth" takes `tanh(smooth_beta * x)` and "refined" clips to [-1, 1].
    """
    modes: dict[str, Callable[[Tensor], Tensor]] = {
        "hard": lambda x: torch.where(x.isnan(), x, x.sign()),  # The sign of NaN would be 0.
        "smooth": lambda x: torch.tanh(smooth_beta * x),
        "refined": lambda x: x.clamp(-1, 1),
    }
    if mode not in modes:
        raise unknown_name("Lion mode", mode, modes)

    def rule(g: Tensor, t: Tensor, mu: Tensor, nu: None) -> tuple[Tensor | None, ...]:
        return modes[mode](blend(mu, g, b1)), blend(mu, g, b2), None

    return leafwise("scale_by_lion", MomentsState, rule, filled(dtype=mu_dtype), absent)


@recorded
def scale_by_rms(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """Divide by the root of a moving average of squared gradients.

    `torch.optim.RMSprop` corresponds to `eps_in_sqrt=False`.
    """
    rule = _rms_rule(decay, eps, eps_in_sqrt, bias_correction)
    return leafwise("scale_by_rms", MomentsState, rule, absent, filled(initial_scale))


@recorded
def scale_by_stddev(
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    bias_correction: bool = False,
) -> GradientTransformation:
    """As `scale_by_rms`, but divides by a moving standard deviation."""
    rule = _rms_rule(decay, eps, eps_in_sqrt, bias_correction)
    return leafwise("scale_by_stddev", MomentsState, rule, filled(), filled(initial_scale))


def _rms_rule(
    decay: Scalar, eps: Scalar, eps_in_sqrt: bool, bias_correction: bool
) -> Callable[..., tuple[Tensor | None, ...]]:
    def rule(g: Tensor, t: Tensor, mu: Tensor | None, nu: Tensor) -> tuple[Tensor | None, ...]:
        nu = blend_squares(nu, g, decay)
        variance = corrected(nu, decay, t) if bias_correction else nu
        if mu is not None:
            mu = blend(mu, g, decay)
            mean = corrected(mu, decay, t) if bias_correction else mu
            variance = (variance - mean * mean).clamp(min=0)  # Rounding can take it below zero.
        return g / (root(variance + eps) if eps_in_sqrt else root(variance) + eps), mu, nu

    return rule


@recorded
def scale_by_rss(
    initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> GradientTransformation:
    """Divide by the root of the sum of all squared gradients so far."""

    def rule(g: Tensor, total: Tensor) -> tuple[Tensor, ...]:
        total = total + g * g
        return g / root(total + eps), total

    return leafwise("scale_by_rss", ScaleByRssState, rule, filled(initial_accumulator_value))


@recorded
def scale_by_adadelta(rho: Scalar = 0.9, eps: Scalar = 1e-6) -> GradientTransformation:
    """Scale by the ratio of recent updates to recent gradients, each as a root mean square."""

    def rule(g: Tensor, e_g: Tensor, e_x: Tensor) -> tuple[Tensor, ...]:
        e_g = blend_squares(e_g, g, rho)
        update = g / root(e_g + eps) * root(e_x + eps)
        return update, e_g, blend_squares(e_x, update, rho)

    return leafwise("scale_by_adadelta", ScaleByAdaDeltaState, rule, filled(), filled())
