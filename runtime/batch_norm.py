"""Batch norm of channels-last float32 feature maps on the CPU, as exact as the contiguous kernel.

Torch's channels-last kernel adds up each channel in one float32 accumulator. On a flat image every
addition rounds the same way, and the output can be off by more than its standard deviation. Here
the input is centred first, and no float32 sum has more than `_RUN` terms.

A positive scale keeps each channel's values in order. So a max pool that follows can go between
the statistics and the scaling, and then neither the whole result nor its gradient is ever made.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from ..shapes.eager import has_tangent, is_eager

_RUN = 64  # rows that one thread adds up in float32

_backward_kernel = torch.ops.aten.native_batch_norm_backward.default
_pool_kernel = torch.ops.aten.max_pool2d_with_indices.default
_pool_backward_kernel = torch.ops.aten.max_pool2d_with_indices_backward.default


# A torch function mode sees this as one call, with the arguments of torch's.
@wrap_torch_function(lambda input, *_, **__: (input,))
def batch_norm(
    input: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    *,
    in_place: bool = False,
    max_pool: tuple[Any, ...] | None = None,
) -> Tensor:
    """The result is new memory, even with `in_place`.

    Args:
        in_place: `input` may be overwritten.
        max_pool: The kernel size, stride and padding of a max pool to apply to the result.
    """
    weight = torch.ones_like(running_var) if weight is None else weight
    bias = torch.zeros_like(running_var) if bias is None else bias
    arguments = running_mean, running_var, weight, bias, training, momentum, eps
    is_dual = has_tangent(input, weight, bias)
    if max_pool and (is_dual or not training or not _keeps_order(weight)):
        return torch.max_pool2d(batch_norm(input, *arguments, in_place=in_place), *max_pool)
    if is_dual:
        return torch.nn.functional.batch_norm(input.contiguous(), *arguments)
    if not training:
        mean, variance = running_mean.clone(), running_var.clone()
        return _normalize(input, weight, bias, mean, variance, False, eps, None)

    count = input.numel() // input.shape[1]
    centre = _sum_rows(_rows(input.detach())).div_(count).float()
    # Batch norm ignores a shift, so the gradient passes through this subtraction unchanged.
    centred = (input.sub_ if in_place else input.sub)(centre.view(-1, 1, 1))
    rows = _rows(centred.detach())
    mean, square = _sums(rows, rows, torch.zeros_like(centre)).div_(count)
    variance = square.addcmul_(mean, mean, value=-1).clamp_min_(0)
    # Near zero, the subtraction's rounding outweighs what it corrects.
    whole_mean = torch.where(centre.square() > variance, centre + mean, centre)
    with torch.no_grad():
        for running, now, share in (
            (running_mean, whole_mean, momentum),
            (running_var, variance, momentum * count / (count - 1)),
        ):
            running.copy_((now * share).add_(running, alpha=1 - momentum))
    return _normalize(centred, weight, bias, mean.float(), variance, True, eps, max_pool)


# A mode sees this as one call too, whose shapes are those of a max pool.
@wrap_torch_function(lambda input, *_, **__: (input,))
def batch_norm_max_pool2d(input: Tensor, *window: Any, norm: Any, in_place: bool) -> Tensor:
    """Takes the arguments of `torch.max_pool2d`, and those of `batch_norm` in `norm`."""
    return batch_norm(input, *norm, in_place=in_place, max_pool=window)


def _keeps_order(weight: Tensor) -> bool:
    least, most = weight.detach().aminmax()
    return least.item() > 0 and most.item() < math.inf


class _Normalize(torch.autograd.Function):
    """Normalizes by given statistics, which in `training` are those of `x` before any pooling."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *options: Any) -> Tensor:
        mean, variance, ctx.training, ctx.eps, ctx.pool = options
        maxima = _pool_kernel(x, *ctx.pool) if ctx.pool else ()  # with their indices
        ctx.save_for_backward(x, weight, mean, variance, *maxima)
        ctx.set_materialize_grads(False)
        return _affine(maxima[0] if maxima else x, mean, variance.float(), weight, bias, ctx.eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 8
        x, weight, mean, variance, *maxima = ctx.saved_tensors
        invstd, unused = (variance.double() + ctx.eps).rsqrt(), (None,) * 5
        if torch.is_grad_enabled() or not is_eager(dy):
            # Torch's contiguous kernels can be differentiated again, vmapped and traced.
            x = x.contiguous()
            if maxima:
                dy = _pool_backward_kernel(dy, x, *ctx.pool, [1, 1], False, maxima[1])
            statistics = [each.float() for each in (mean, variance, mean, invstd)]
            tensors = dy.contiguous(), x, weight, *statistics
            return *_backward_kernel(*tensors, ctx.training, ctx.eps, [True] * 3), *unused

        # A hook on saved tensors may have changed their layout.
        x, dy, *maxima = (t.contiguous(memory_format=torch.channels_last) for t in (x, dy, *maxima))
        dbias, products = _sums(_rows(dy), _rows(maxima[0] if maxima else x), mean)
        dweight, scale, dx = products.mul_(invstd), weight * invstd, None
        gain = scale.float().view(-1, 1, 1)
        if ctx.needs_input_grad[0] and ctx.training:
            share = scale * (-x.shape[1] / x.numel())
            slope, shift = (share * invstd).mul_(dweight).float(), share.mul_(dbias).float()
            dx = _affine(x, mean, torch.ones_like(mean), slope, shift, 0)
            if maxima:
                _pixels(dx).scatter_add_(1, _pixels(maxima[1]), _pixels(dy * gain))
            else:
                dx.addcmul_(dy, gain)
        elif ctx.needs_input_grad[0]:
            dx = dy * gain
        return dx, dweight.float(), dbias.float(), *unused


_normalize: Callable[..., Tensor] = _Normalize.apply


def _sums(a: Tensor, b: Tensor, mean: Tensor) -> Tensor:
    """Each column's sum of `a` and of `a * (b - mean)` in float64, in one pass over both.

    Those are what batch norm's backward kernel gives for a variance of 1. It is handed many pixels
    side by side, as if they were more channels, so that each of its sums is short.
    """
    count, channels = a.shape
    rows = min(_RUN * torch.get_num_threads(), count)
    pixels, rest = divmod(count, rows)
    wide = [(x[:-rest] if rest else x).view(rows, -1) for x in (a, b)]
    statistics = mean.expand(pixels, -1).flatten(), a.new_ones(pixels * channels)
    wanted = [False, True, True]
    _, products, sums = _backward_kernel(*wide, None, None, None, *statistics, True, 0.0, wanted)
    parts = torch.stack([sums, products]).view(2, pixels, channels)
    if rest:
        a = a[-rest:]
        parts = torch.cat([parts, torch.stack([a, a * (b[-rest:] - mean)])], 1)
    return parts.sum(1, dtype=torch.float64)


def _sum_rows(x: Tensor) -> Tensor:
    """`x.sum(0)`, in stripes so that each thread reads rows of its own."""
    stripes = math.gcd(len(x), 16)
    return x.view(stripes, -1, x.shape[1]).sum(1).sum(0, dtype=torch.float64)


def _affine(
    x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Tensor:
    """Batch norm in eval mode, which is also the quickest way to scale and shift each channel."""
    return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0.0, eps)[0]


def _rows(x: Tensor) -> Tensor:
    """A view of `x` as `(pixels, channels)`."""
    return x.permute(0, 2, 3, 1).view(-1, x.shape[1])


def _pixels(x: Tensor) -> Tensor:
    """A view of `x` as `(batch, pixels, channels)`."""
    return x.view(*x.shape[:2], -1).mT
