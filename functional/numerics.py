"""Small numerical functions that stay exact, in value and gradient, where the obvious code fails.

They take tensors, arrays, lists and numbers. Integers give torch's default float. Half precision is
computed in float32 and returned in its own dtype, except by `mean_and_variance`.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..shapes.broadcasting import broadcast
from ..shapes.eager import is_constant, is_eager, is_eager_on_cpu
from ..shapes.errors import ShapeError, format_shape
from ..shapes.spec import Spec
from .block_sums import sum_of
from .creation.conversion import (
    as_tensor,
    common_device,
    common_dtype,
    floating,
    is_number,
    is_tensor_like,
)
from .nonfinite import is_known_finite
from .operation import operation
from .options import Dims, reduced_axes, reduced_shape

_LOG2_E = math.log2(math.e)

# Numbers of elements. Call overhead dominates up to the first, and memory traffic from the second.
_SMALL, _LARGE = 2**11, 2**18

# Below this, `exp(x)` and the powers of it in its derivatives are far from overflowing float32.
_MODERATE = 20
_SAMPLE = 8  # how many values to read, to guess whether all are below `_MODERATE`

# The mean's rounding error adds its square to a two-pass variance. That is below the variance's
# own rounding error if the variance is at least this fraction of the squared mean.
_LEAST_SPREAD = 2.0**-16


def _reduction_shape(x: Any, dim: Dims = None, keepdim: bool = False) -> Spec:
    x = as_tensor(x)
    return Spec(reduced_shape(x.shape, dim, keepdim), floating(x.dtype))


@operation(_reduction_shape)
def logsumexp(x: Any, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Compute `log(sum(exp(x)))` without overflow.

    Unlike torch's, a slice that is all `-inf` has gradient 0, and terms of `+inf` share all of
    their slice's gradient. Neither gives NaN.

    Args:
        x: The values.
        dim: The axes to reduce: `None` for all, `()` for none.
        keepdim: Whether reduced axes stay, with size 1.

    Examples:
        >>> F.logsumexp(torch.tensor([1000.0, 1000.0]))
        tensor(1000.6932)
    """
    values, dtype = _widened(x)
    axes = reduced_axes(dim, values.shape)
    if not axes:
        return values.to(dtype, copy=True)
    size, eager = values.numel(), is_eager(values)
    # torch's own gives the right values. It is its derivatives that fail.
    if size == 0 or values.is_complex() or (eager and size <= _SMALL and is_constant(values)):
        return _cast(torch.logsumexp(values, axes, keepdim), dtype)

    # Subtracting the maximum costs two passes, and is not needed if the result is moderate, which
    # is free to check only on the CPU. Below 1, the sum's rounding would show in its logarithm.
    worth_trying = eager and size >= _LARGE and values.is_cpu and values.is_contiguous()
    if worth_trying and _seems_moderate(values, axes):
        result = sum_of(_exp, axes, keepdim, values).log()
        least, most = result.detach().aminmax()
        if least.item() > 1 and most.item() < _MODERATE:
            return _cast(result, dtype)

    def powers(x: Tensor, shift: Tensor, **out: Any) -> Tensor:
        shifted = torch.sub(x, shift, **out)
        return shifted.mul_(_LOG2_E).exp2_() if eager and size > _SMALL else shifted.exp_()

    # The result does not depend on the shift, so no gradient need flow through it.
    peak = values.detach().amax(axes, keepdim=True)
    shift = peak.nan_to_num()
    if not ((eager and is_constant(values)) or is_known_finite(peak)):
        # Where the peak is +inf it is the result, and has the result's derivatives too.
        infinite = peak == math.inf
        peak = torch.where(infinite, values.amax(axes, keepdim=True), peak)
        values = torch.where(infinite, 0, values)
        peak = peak.masked_fill(peak == -math.inf, -math.inf)  # `make_fx` may drop the `detach`.
    # The total is at least 1, unless the peak is -inf. Then the floor keeps the gradient finite.
    result = sum_of(powers, axes, True, values, shift).clamp(min=0.5).log() + peak
    return _cast(result if keepdim else result.squeeze(axes), dtype)


def _exp(x: Tensor, **out: Any) -> Tensor:
    """`exp` by way of `exp2`, which is faster on the CPU."""
    return torch.mul(x, _LOG2_E, **out).exp2_()


def _seems_moderate(x: Tensor, axes: list[int]) -> bool:
    """Guess from a few values if the result is moderate. An odd stride varies their columns."""
    sample: list[float] = x.as_strided([_SAMPLE], [(x.numel() // _SAMPLE - 1) | 1]).tolist()
    typical = sum(sample) / _SAMPLE + math.log(math.prod([x.shape[axis] for axis in axes]))
    return 2 < typical < _MODERATE and max(sample) < _MODERATE


def _moments_shape(x: Any, dim: Dims = None, keepdim: bool = True) -> tuple[Spec, Spec]:
    reduced = _reduction_shape(x, dim, keepdim)
    dtype = torch.promote_types(reduced.dtype, torch.float32)
    real = dtype.to_real() if dtype.is_complex else dtype
    return Spec(reduced.shape, dtype), Spec(reduced.shape, real)


@operation(_moments_shape)
def mean_and_variance(x: Any, dim: Dims = None, keepdim: bool = True) -> tuple[Tensor, Tensor]:
    """Compute the mean and the population variance (over `n`, where torch's is over `n - 1`).

    The variance is never negative, and survives a mean far larger than the spread. `dim` and
    `keepdim` are as in `logsumexp`, but reduced axes stay by default, ready for `normalize`. Half
    precision gives float32, since it can hold neither result well enough to normalize with.

    Examples:
        >>> F.mean_and_variance(torch.tensor([10000.0, 10001.0, 10002.0]))
        (tensor([10001.]), tensor([0.6667]))
    """
    values, _ = _widened(x)
    axes = reduced_axes(dim, values.shape)
    if not axes:  # torch would reduce every axis, so give it one of size 1.
        values, axes, keepdim = values.unsqueeze(0), [0], False
    if is_eager_on_cpu(values) and values.numel() > _SMALL and not values.is_complex():
        # On the CPU two passes are several times faster than `torch.var_mean`, and as exact
        # unless the values are nearly constant. Both sum in float64.
        mean = values.mean(axes, keepdim=True)
        count = values.numel() // mean.numel()
        squares = sum_of(_squared_distance, axes, True, values, mean, dtype=torch.float64)
        variance = _cast(squares / count, values.dtype)
        if _is_exact(mean.detach(), variance.detach()):
            return (mean, variance) if keepdim else (mean.squeeze(axes), variance.squeeze(axes))
    variance, mean = torch.var_mean(values, axes, correction=0, keepdim=keepdim)
    if not is_known_finite(mean):  # `var_mean` turns an infinite mean into NaN.
        mean = torch.where(mean.isfinite(), mean, values.mean(axes, keepdim))
    return mean, variance


def _is_exact(mean: Tensor, variance: Tensor) -> bool:
    """Whether two passes lost nothing to the rounding of the mean, or to overflow."""
    return bool(((variance >= _LEAST_SPREAD * mean.square()) & (variance < math.inf)).all())


def _squared_distance(x: Tensor, mean: Tensor, **out: Any) -> Tensor:
    return torch.sub(x, mean, **out).pow_(2)


def _normalize_shape(
    x: Any,
    mean: Any = None,
    variance: Any = None,
    gamma: Any = None,
    bias: Any = None,
    *,
    eps: float = 1e-6,
    **torch_options: Any,
) -> Spec:
    x = as_tensor(x)
    if mean is None or variance is None or torch_options or _like_p_and_dim(mean, variance, x.ndim):
        raise TypeError(
            "normalize: expected (x, mean, variance, gamma, bias, eps=), with a variance that is a "
            "tensor or a float; for torch's normalize(x, p, dim), use l2_normalize(x, dim)"
        )
    for name, value in (("mean", mean), ("variance", variance), ("gamma", gamma), ("bias", bias)):
        if value is None or is_number(value):
            continue
        value = as_tensor(value)
        if broadcast(x, value) != tuple(x.shape):
            shapes = f"{format_shape(value.shape)} would enlarge x, {format_shape(x.shape)}"
            raise ShapeError(f"{name} of shape {shapes}")
    return Spec(x.shape, floating(x.dtype))


def _like_p_and_dim(p: Any, dim: Any, rank: int) -> bool:
    if not isinstance(p, (int, float)):
        return False
    if isinstance(dim, int):
        return dim < 0 or (dim < rank and p in (1, 2, math.inf))
    return isinstance(dim, tuple) and p in (1, 2, math.inf)


@operation(_normalize_shape)
def normalize(
    x: Any, mean: Any, variance: Any, gamma: Any = None, bias: Any = None, *, eps: float = 1e-6
) -> Tensor:
    """Compute `(x - mean) / sqrt(variance + eps) * gamma + bias`, in the shape and dtype of `x`.

    This is not `torch.nn.functional.normalize`: that one is `l2_normalize`.

    Examples:
        >>> x = torch.tensor([1.0, 3.0])
        >>> F.normalize(x, *F.mean_and_variance(x), gamma=2.0)
        tensor([-2.0000,  2.0000])
    """
    values, dtype = _widened(x)

    def cast(value: Any) -> Tensor:
        return as_tensor(value, dtype=values.dtype, device=values.device)

    scale = (cast(variance) + eps).rsqrt()
    result = (values - cast(mean)) * (scale if gamma is None else scale * cast(gamma))
    return (result if bias is None else result + cast(bias)).to(dtype)


def _l2_normalize_shape(x: Any, dim: Dims = -1, *, eps: float = 1e-12) -> Spec:
    x = as_tensor(x)
    reduced_axes(dim, x.shape)
    return Spec(x.shape, floating(x.dtype))


@operation(_l2_normalize_shape)
def l2_normalize(x: Any, dim: Dims = -1, *, eps: float = 1e-12) -> Tensor:
    """Divide by the Euclidean norm along `dim`, or by `eps` if that is larger.

    Large values do not overflow, and zeros stay zeros with a finite gradient. The default axis is
    the last, where torch's is 1.

    Examples:
        >>> F.l2_normalize(torch.tensor([[3e30, 4e30], [0.0, 0.0]]))
        tensor([[0.6000, 0.8000],
                [0.0000, 0.0000]])
    """
    values, dtype = _widened(x)
    shape, axes = values.shape, reduced_axes(dim, values.shape)
    if values.numel() == 0:
        return values.to(dtype, copy=True)
    if not axes:
        values, axes = values.unsqueeze(0), [0]
    peak = _zeros_to_ones(values.detach().abs().amax(axes, keepdim=True))
    scaled = values / peak
    squares = (scaled * scaled.conj()).real.sum(axes, keepdim=True)
    norm = torch.maximum(_zeros_to_ones(squares).sqrt(), torch.full_like(peak, eps) / peak)
    return (scaled / norm).reshape(shape).to(dtype)


def _pointwise_shape(*args: Any, **kwargs: Any) -> Spec:
    values = [*args, *kwargs.values()]
    shape = broadcast(*[as_tensor(value) for value in values if not is_number(value)])
    return Spec(shape, floating(common_dtype(*values)))


@operation(_pointwise_shape)
def xlogy(x: Any, y: Any) -> Tensor:
    """Compute `x * log(y)`, which is 0 wherever `x` is, with finite gradients there.

    Examples:
        >>> F.xlogy(torch.tensor([0.0, 2.0]), torch.tensor([0.0, 10.0]))
        tensor([0.0000, 4.6052])
    """
    dtype, device = floating(common_dtype(x, y)), common_device(x, y)
    wide = torch.promote_types(dtype, torch.float32)
    x, y = as_tensor(x, dtype=wide, device=device), as_tensor(y, dtype=wide, device=device)
    # Replace y only where it must be, so that at x = 0 the derivative in x is still log(y).
    undefined = (x == 0) & ((y <= 0) | (y == math.inf))
    return _cast(torch.xlogy(x, torch.where(undefined, 1.0, y)), dtype)


@operation(_pointwise_shape)
def reciprocal(x: Any) -> Tensor:
    """Compute `1 / x`.

    Examples:
        >>> F.reciprocal(torch.tensor([2, 4]))
        tensor([0.5000, 0.2500])
    """
    return as_tensor(x).reciprocal()


def _predicate_shape(value: Any) -> Spec:
    if _is_array(value):
        shape = as_tensor(value).shape
        if any(size != 1 for size in shape):
            fact = f"expected one element, got shape {format_shape(shape)}"
            raise ShapeError(fact, hint="reduce it with .any() or .all()")
    return Spec((), torch.bool)


@operation(_predicate_shape)
def to_predicate(value: Any) -> Tensor:
    """`bool(value)` as a scalar tensor, for a Python value or a one-element tensor or list.

    A tensor is never read, so this causes no synchronization and no graph break.

    Examples:
        >>> F.to_predicate(0), F.to_predicate(torch.tensor([0.5]))
        (tensor(False), tensor(True))
    """
    return as_tensor(value).reshape(()).bool() if _is_array(value) else torch.tensor(bool(value))


def _is_array(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return len(value) > 0
    return not is_number(value) and (is_tensor_like(value) or isinstance(value, np.ndarray))


def _widened(x: Any) -> tuple[Tensor, torch.dtype]:
    """`x` in float32 or wider, and the dtype that results should have."""
    tensor = as_tensor(x)
    if tensor.dtype is torch.float32:
        return tensor, torch.float32
    dtype = floating(tensor.dtype)
    return _cast(tensor, torch.promote_types(dtype, torch.float32)), dtype


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype is dtype else x.to(dtype)  # Even a no-op `to` has a cost.


def _zeros_to_ones(x: Tensor) -> Tensor:
    """Make a logarithm, root or divisor safe. Masking afterwards would leave NaN gradients."""
    return x.masked_fill(x == 0, 1.0)
