"""Steps that treat a weight as a matrix: Adafactor's and Muon's."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from ..shapes.errors import ShapeError, format_shape, unknown_name
from .arguments import recorded
from .base import GradientTransformation
from .leafwise import FactoredState, MomentsState, absent, blend, filled, leafwise, momentum
from .leaves import Scalar, floored, root
from .norms import magnitude, norm
from .stateless import each_update

Coefficients = Sequence[float] | Sequence[Sequence[float]] | Literal["standard", "dion"]
Preconditioning = Literal["frobenius", "spectral", "aol", "schatten"]

# Jordan et al., 2024, and Ahn et al., 2025.
STANDARD = (3.4445, -4.775, 2.0315)
_PRESETS = {
    "standard": STANDARD,
    "dion": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
}

# Each scales a wide matrix's singular values to at most 1, so that Newton-Schulz converges. The
# matrix and `eps` have already been divided by `scale`, so that no square overflows.
_PRECONDITIONERS: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "frobenius": lambda x, eps, scale: x / (norm(x) + eps),
    "spectral": lambda x, eps, scale: x / (torch.linalg.matrix_norm(x, 2) + eps),
    "aol": lambda x, eps, scale: x / root(floored((x @ x.T).abs().sum(1, True), eps / scale)),
    "schatten": lambda x, eps, scale: x / root(floored(norm(x @ x.T), eps / scale)),
}


def _power_decay(step: Tensor, exponent: Scalar) -> Tensor:
    decay: Tensor = 1 - (step + 1) ** -exponent
    return decay


@recorded
def scale_by_factored_rms(
    factored: bool = True,
    decay_rate: Scalar = 0.8,
    step_offset: int = 0,
    min_dim_size_to_factor: int = 128,
    epsilon: Scalar = 1e-30,
    decay_rate_fn: Callable[[Tensor, Scalar], Scalar] = _power_decay,
) -> GradientTransformation:
    """As `scale_by_rms`, but a large matrix keeps only the averages of its rows and columns.

    Args:
        factored: Whether to factor any leaf at all.
        decay_rate: At step `t`, from 1, the averages decay by `1 - t ** -decay_rate`.
        step_offset: Subtracted from the step number.
        min_dim_size_to_factor: A leaf is factored if its two longest axes are this long.
        epsilon: Added to each squared gradient.
        decay_rate_fn: Another decay, as a function of the step (from 0) and `decay_rate`.
    """

    def factor_dims(x: Tensor) -> list[int]:
        """The longest axis and then the next longest, or nothing if `x` is not factored."""
        if not factored or x.ndim < 2:
            return []
        longest, second = 0, -1
        for dim in range(1, x.ndim):  # torch.compile cannot sort dynamic sizes.
            if x.shape[dim] >= x.shape[longest]:
                longest, second = dim, longest
            elif second < 0 or x.shape[dim] >= x.shape[second]:
                second = dim
        return [longest, second] if x.shape[second] >= min_dim_size_to_factor else []

    def start_factor(param: Tensor, which: int) -> Tensor | None:
        dims = factor_dims(param)
        if not dims:
            return None
        return param.new_zeros([1 if d == dims[which] else n for d, n in enumerate(param.shape)])

    def rule(g: Tensor, t: Tensor, row: Any, column: Any, whole: Any) -> tuple[Tensor | None, ...]:
        decay = decay_rate_fn((t - 1 - step_offset).clamp(min=0), decay_rate)
        square = g * g + epsilon
        if whole is not None:
            whole = blend(whole, square, decay)
            return g / root(whole), None, None, whole
        longest, second = factor_dims(g)
        row, column = (
            blend(row, _mean(square, longest), decay),
            blend(column, _mean(square, second), decay),
        )
        return g / root(column) * (root(_mean(row, second)) / root(row)), row, column, None

    return leafwise(
        "scale_by_factored_rms",
        FactoredState,
        rule,
        lambda param: start_factor(param, 0),
        lambda param: start_factor(param, 1),
        lambda param: None if factor_dims(param) else torch.zeros_like(param),
    )


@recorded
def scale_by_muon(
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
) -> GradientTransformation:
    """Momentum whose singular values are brought near 1. Every leaf must be a matrix.

    Args:
        ns_coeffs: The three coefficients of the Newton-Schulz polynomial, three for each
            iteration, or the name of a published set.
        ns_steps: The number of iterations.
        beta: The decay of the momentum.
        eps: Keeps a zero matrix from being divided by zero.
        mu_dtype: The dtype that the momentum is stored in.
        nesterov: Whether the momentum looks one step ahead.
        adaptive: Whether to scale the result by its inner product with the momentum.
        preconditioning: The norm that the matrix is divided by first.
    """
    iterations = _iterations(ns_coeffs, ns_steps)
    if preconditioning not in _PRECONDITIONERS:
        raise unknown_name("preconditioning", preconditioning, _PRECONDITIONERS)

    def rule(g: Tensor, t: Tensor, mu: Tensor, nu: None) -> tuple[Tensor | None, ...]:
        outputs, inputs = _matrix_shape("scale_by_muon", g)
        mu = blend(mu, g, beta)
        direction = momentum(mu, g, beta, t, nesterov)
        # The Gram matrix is taken over the shorter side, where it is cheaper.
        x = direction if outputs < inputs else direction.T
        scale = floored(magnitude(x), eps)
        x = _PRECONDITIONERS[preconditioning](x / scale, eps / scale, scale)
        for a, b, c in iterations:
            gram = x @ x.T
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        x = x if outputs < inputs else x.T
        return (direction * x).sum() * x if adaptive else x, mu, None

    return leafwise("scale_by_muon", MomentsState, rule, filled(dtype=mu_dtype), absent)


@recorded
def scale_by_shape(*, consistent_rms: Scalar | None = None) -> GradientTransformation:
    """Scale each `(out, in)` matrix by `sqrt(max(1, out / in))`, as Muon does.

    With `consistent_rms`, an orthogonal matrix is scaled to that root mean square instead.
    """

    def rescale(update: Tensor) -> Tensor:
        outputs, inputs = _matrix_shape("scale_by_shape", update)
        if consistent_rms is None:
            return update * float(max(1, outputs / max(1, inputs)) ** 0.5)
        return update * (float(max(outputs, inputs) ** 0.5) * consistent_rms)

    return each_update(rescale)


def _mean(squares: Tensor, dim: int) -> Tensor:
    """Divides before it adds, since the sum of large squares may overflow."""
    return (squares / squares.shape[dim]).sum(dim, keepdim=True)


def _iterations(coefficients: Any, steps: int) -> list[Sequence[float]]:
    if isinstance(coefficients, str):
        if coefficients not in _PRESETS:
            raise unknown_name("ns_coeffs preset", coefficients, _PRESETS)
        coefficients = _PRESETS[coefficients]
    each = isinstance(coefficients[0], Sequence)
    rows = list(coefficients) if each else [coefficients] * steps
    if len(rows) > steps or any(len(row) != 3 for row in rows):
        raise ValueError(
            f"ns_coeffs must be three numbers, or at most ns_steps={steps} rows of three, "
            f"got {coefficients}"
        )
    return rows


def _matrix_shape(who: str, x: Tensor) -> tuple[int, int]:
    if x.ndim != 2:
        raise ShapeError(
            f"expected a matrix (out, in), got shape {format_shape(x.shape)}",
            who=who,
            hint="send the other leaves to another optimizer with partition, as muon does",
        )
    return x.shape[0], x.shape[1]
