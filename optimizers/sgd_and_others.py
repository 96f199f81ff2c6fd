"""The named optimizers outside Adam's family, as chains of public steps."""

from __future__ import annotations

from typing import Any

import torch

from ..functional.trees.paths import map_with_paths
from .adams import adamw
from .arguments import recorded
from .base import GradientTransformationExtraArgs
from .chains import chain
from .leaves import Scalar, as_tensor
from .masking import Mask, masked, partition
from .matrices import (
    STANDARD,
    Coefficients,
    Preconditioning,
    scale_by_factored_rms,
    scale_by_muon,
    scale_by_shape,
)
from .moments import (
    ema,
    scale_by_adadelta,
    scale_by_lion,
    scale_by_rms,
    scale_by_rss,
    scale_by_stddev,
    trace,
)
from .noise import add_noise
from .rates import Rate, add_decayed_weights, scale_by_learning_rate
from .stateless import (
    clip_by_block_rms,
    identity,
    scale,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)


@recorded
def sgd(
    learning_rate: Rate,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    accumulator_dtype: torch.dtype | None = None,
) -> GradientTransformationExtraArgs:
    """Gradient descent, with heavy-ball or Nesterov momentum if `momentum` is given.

    Examples:
        >>> tx = optimizers.sgd(0.1, momentum=0.9)
        >>> tx.update({"w": 2.0}, tx.init({"w": 0.0}))[0]
        {'w': tensor(-0.2000)}
    """
    return chain(
        identity() if momentum is None else trace(momentum, nesterov, accumulator_dtype),
        scale_by_learning_rate(learning_rate),
    )


@recorded
def noisy_sgd(
    learning_rate: Rate,
    eta: Scalar = 0.01,
    gamma: Scalar = 0.55,
    key: int | None = None,
    *,
    seed: int | None = None,
) -> GradientTransformationExtraArgs:
    """Gradient descent with fading noise (Neelakantan et al., 2015). See `add_noise`."""
    return chain(add_noise(eta, gamma, key, seed=seed), scale_by_learning_rate(learning_rate))


@recorded
def adagrad(
    learning_rate: Rate, initial_accumulator_value: Scalar = 0.1, eps: Scalar = 1e-7
) -> GradientTransformationExtraArgs:
    """Adagrad (Duchi et al., 2011). Unlike torch's, it adds `eps` inside the square root."""
    return chain(
        scale_by_rss(initial_accumulator_value, eps), scale_by_learning_rate(learning_rate)
    )


@recorded
def adadelta(
    learning_rate: Rate | None = 1.0,
    rho: Scalar = 0.9,
    eps: Scalar = 1e-6,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask | None = None,
) -> GradientTransformationExtraArgs:
    """Adadelta (Zeiler, 2012), with L2 decay.

    The default rate is the paper's and torch's. Optax's, `None`, leaves the sign unflipped.
    """
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_adadelta(rho, eps),
        scale_by_learning_rate(learning_rate),
    )


@recorded
def rmsprop(
    learning_rate: Rate,
    decay: Scalar = 0.9,
    eps: Scalar = 1e-8,
    initial_scale: Scalar = 0.0,
    eps_in_sqrt: bool = True,
    centered: bool = False,
    momentum: Scalar | None = None,
    nesterov: bool = False,
    bias_correction: bool = False,
) -> GradientTransformationExtraArgs:
    """RMSProp (Tieleman and Hinton, 2012). For torch's, pass `decay=0.99, eps_in_sqrt=False`."""
    normalize = scale_by_stddev if centered else scale_by_rms
    return chain(
        normalize(decay, eps, initial_scale, eps_in_sqrt, bias_correction),
        scale_by_learning_rate(learning_rate),
        identity() if momentum is None else trace(momentum, nesterov),
    )


@recorded
def adafactor(
    learning_rate: Rate | None = None,
    min_dim_size_to_factor: int = 128,
    decay_rate: Scalar = 0.8,
    decay_offset: int = 0,
    multiply_by_parameter_scale: bool = True,
    clipping_threshold: Scalar | None = 1.0,
    momentum: Scalar | None = None,
    dtype_momentum: torch.dtype | None = None,
    weight_decay_rate: Scalar | None = None,
    eps: Scalar = 1e-30,
    factored: bool = True,
    weight_decay_mask: Mask | None = None,
) -> GradientTransformationExtraArgs:
    """Adafactor (Shazeer and Stern, 2018), whose state for a matrix is a row and a column.

    See `scale_by_factored_rms`. `weight_decay_rate` is not multiplied by the learning rate.
    """
    decay = weight_decay_rate
    return chain(
        scale_by_factored_rms(factored, decay_rate, decay_offset, min_dim_size_to_factor, eps),
        identity() if clipping_threshold is None else clip_by_block_rms(clipping_threshold),
        scale_by_learning_rate(learning_rate, flip_sign=False),
        scale_by_param_block_rms() if multiply_by_parameter_scale else identity(),
        identity() if momentum is None else ema(momentum, False, dtype_momentum),
        identity() if decay is None else add_decayed_weights(decay, weight_decay_mask),
        scale(-1.0),
    )


@recorded
def lars(
    learning_rate: Rate,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask = True,
    trust_coefficient: Scalar = 0.001,
    eps: Scalar = 0.0,
    trust_ratio_mask: Mask = True,
    momentum: Scalar = 0.9,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """LARS (You et al., 2017): momentum, with each gradient scaled to its parameter's norm."""
    return chain(
        add_decayed_weights(weight_decay, weight_decay_mask),
        masked(scale_by_trust_ratio(0.0, trust_coefficient, eps), trust_ratio_mask),
        scale_by_learning_rate(learning_rate),
        trace(momentum, nesterov),
    )


@recorded
def lion(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.99,
    mu_dtype: torch.dtype | None = None,
    weight_decay: Rate = 1e-3,
    mask: Mask | None = None,
) -> GradientTransformationExtraArgs:
    """Lion (Chen et al., 2023): steps by the sign of the momentum, with decoupled decay."""
    return chain(
        scale_by_lion(b1, b2, mu_dtype),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@recorded
def muon(
    learning_rate: Rate,
    ns_coeffs: Coefficients = STANDARD,
    ns_steps: int = 5,
    beta: Scalar = 0.95,
    eps: Scalar = 1e-8,
    weight_decay: Rate = 0.0,
    weight_decay_mask: Mask | None = None,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = True,
    adaptive: bool = False,
    preconditioning: Preconditioning = "frobenius",
    adam_b1: Scalar = 0.9,
    adam_b2: Scalar = 0.999,
    adam_eps_root: Scalar = 0.0,
    adam_weight_decay: Rate = 0.0,
    adam_learning_rate: Rate | None = None,
    consistent_rms: Scalar | None = None,
) -> GradientTransformationExtraArgs:
    """Muon (Jordan et al., 2024) for `(out, in)` matrices, and AdamW for every other parameter.

    `scale_by_muon` and `scale_by_shape` describe the arguments; those named `adam_` go to AdamW.
    """
    orthogonal = chain(
        scale_by_muon(
            ns_coeffs,
            ns_steps,
            beta,
            eps,
            mu_dtype,
            nesterov=nesterov,
            adaptive=adaptive,
            preconditioning=preconditioning,
        ),
        scale_by_shape(consistent_rms=consistent_rms),
        add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )
    rate = learning_rate if adam_learning_rate is None else adam_learning_rate
    rest = adamw(
        rate, adam_b1, adam_b2, eps, adam_eps_root, mu_dtype, adam_weight_decay, nesterov=nesterov
    )
    return partition({"muon": orthogonal, "adam": rest}, _matrix_or_not)


def _matrix_or_not(params: Any) -> Any:
    return map_with_paths(lambda _, x: "muon" if as_tensor(x).ndim == 2 else "adam", params)
