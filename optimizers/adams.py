"""Adam and its variants, each a chain of public steps. See `scale_by_adam` for the arguments."""

from __future__ import annotations

import torch

from .arguments import recorded
from .base import GradientTransformationExtraArgs
from .chains import chain
from .leaves import Scalar
from .masking import Mask
from .moments import scale_by_adam, scale_by_adamax, scale_by_belief, scale_by_radam, scale_by_yogi
from .rates import Rate, add_decayed_weights, scale_by_learning_rate
from .stateless import identity, scale_by_trust_ratio


@recorded
def adam(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """Adam (Kingma and Ba, 2014). `scale_by_adam` describes the arguments.

    Examples:
        >>> tx, params = optimizers.adam(0.1), {"w": torch.tensor([1.0, -1.0])}
        >>> updates, state = tx.update({"w": 2 * params["w"]}, tx.init(params))
        >>> optimizers.apply_updates(params, updates)
        {'w': tensor([ 0.9000, -0.9000])}
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@recorded
def adamw(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    weight_decay: Rate = 1e-4,
    mask: Mask | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2017), where `mask` is true.

    The default decay is Optax's, a hundredth of `torch.optim.AdamW`'s.

    Examples:
        >>> def matrices(params):
        ...     return F.deep_new(params, lambda param: param.ndim > 1)
        >>> tx = optimizers.adamw(1e-3, weight_decay=0.1, mask=matrices)
        >>> optimizer = optimizers.as_optimizer(tx, nn.Linear(4, 2))
    """
    return chain(
        scale_by_adam(b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov),
        add_decayed_weights(weight_decay, mask),
        scale_by_learning_rate(learning_rate),
    )


@recorded
def nadam(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    mu_dtype: torch.dtype | None = None,
    *,
    nesterov: bool = True,
) -> GradientTransformationExtraArgs:
    """Adam with Nesterov momentum (Dozat, 2016). Unlike torch's, it keeps `b1` constant."""
    return adam(learning_rate, b1, b2, eps, eps_root, mu_dtype, nesterov=nesterov)


@recorded
def adamax(
    learning_rate: Rate, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-8
) -> GradientTransformationExtraArgs:
    """Adam with the infinity norm (Kingma and Ba, 2014)."""
    return chain(scale_by_adamax(b1, b2, eps), scale_by_learning_rate(learning_rate))


@recorded
def adabelief(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-16,
    eps_root: Scalar = 1e-16,
    weight_decay: Rate | None = None,
    weight_decay_mask: Mask | None = None,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """AdaBelief (Zhuang et al., 2020): takes larger steps where the gradient varies less."""
    return chain(
        scale_by_belief(b1, b2, eps, eps_root, nesterov=nesterov),
        identity()
        if weight_decay is None
        else add_decayed_weights(weight_decay, weight_decay_mask),
        scale_by_learning_rate(learning_rate),
    )


@recorded
def radam(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-8,
    eps_root: Scalar = 0.0,
    threshold: Scalar = 5.0,
    *,
    nesterov: bool = False,
) -> GradientTransformationExtraArgs:
    """Rectified Adam (Liu et al., 2019), which needs no learning rate warm-up."""
    return chain(
        scale_by_radam(b1, b2, eps, eps_root, threshold, nesterov=nesterov),
        scale_by_learning_rate(learning_rate),
    )


@recorded
def yogi(
    learning_rate: Rate, b1: Scalar = 0.9, b2: Scalar = 0.999, eps: Scalar = 1e-3
) -> GradientTransformationExtraArgs:
    """Yogi (Zaheer et al., 2018): Adam whose step size cannot grow suddenly."""
    return chain(scale_by_yogi(b1, b2, eps), scale_by_learning_rate(learning_rate))


@recorded
def lamb(
    learning_rate: Rate,
    b1: Scalar = 0.9,
    b2: Scalar = 0.999,
    eps: Scalar = 1e-6,
    eps_root: Scalar = 0.0,
    weight_decay: Rate = 0.0,
    mask: Mask | None = None,
) -> GradientTransformationExtraArgs:
    """LAMB (You et al., 2019): AdamW with each step scaled to its parameter's norm."""
    return chain(
        scale_by_adam(b1, b2, eps, eps_root),
        add_decayed_weights(weight_decay, mask),
        scale_by_trust_ratio(),
        scale_by_learning_rate(learning_rate),
    )
