"""Batch norm of channels-last float32 feature maps on the CPU, as exact as the contiguous kernel.

Torch's channels-last kernel adds up each channel in one float32 accumulator. On a flat image every
addition rounds the same way, and the output can be off by more than its standard deviation. Here
the input is centred first, and no float32 sum has more than `_RUN` terms.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.overrides import wrap_torch_function

from ..shapes.eager import is_eager

_RUN = 64  # rows that one thread adds up in float32

_backward_kernel = torch.ops.aten.native_batch_norm_backward.default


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
) -> Tensor:
    """With `in_place`, it may overwrite `input`. The result is new memory either way."""
    weight = torch.ones_like(running_var) if weight is None else weight
    bias = torch.zeros_like(running_var) if bias is None else bias
    if any(forward_ad.unpack_dual(x).tangent is not None for x in (input, weight, bias)):
        statistics = running_mean, running_var, weight, bias, training, momentum, eps
        return torch.nn.functional.batch_norm(input.contiguous(), *statistics)
    if not training:
        mean, variance = running_mean.clone(), running_var.clone()
        return _normalize(input, weight, bias, mean, variance, False, eps)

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
    return _normalize(centred, weight, bias, mean.float(), variance, True, eps)


class _Normalize(torch.autograd.Function):
    """Normalizes by given statistics, which in `training` are those of `x` itself."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, *statistics: Any) -> Tensor:
        mean, variance, ctx.training, ctx.eps = statistics
        ctx.save_for_backward(x, weight, mean, variance)
        ctx.set_materialize_grads(False)
        return _affine(x, mean, variance.float(), weight, bias, ctx.eps)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 7
        x, weight, mean, variance = ctx.saved_tensors
        invstd, unused = (variance.double() + ctx.eps).rsqrt(), (None,) * 4
        if torch.is_grad_enabled() or not is_eager(dy):
            # Torch's contiguous kernel can be differentiated again, vmapped and traced.
            statistics = [each.float() for each in (mean, variance, mean, invstd)]
            tensors = dy.contiguous(), x.contiguous(), weight, *statistics
            return *_backward_kernel(*tensors, ctx.training, ctx.eps, [True] * 3), *unused

        # A hook on saved tensors may have changed the layout of `x`.
        x, dy = (each.contiguous(memory_format=torch.channels_last) for each in (x, dy))
        dbias, products = _sums(_rows(dy), _rows(x), mean)
        dweight, scale, dx = products.mul_(invstd), weight * invstd, None
        if ctx.needs_input_grad[0] and ctx.training:
            share = scale * (-x.shape[1] / x.numel())
            slope, shift = (share * invstd).mul_(dweight).float(), share.mul_(dbias).float()
            dx = _affine(x, mean, torch.ones_like(mean), slope, shift, 0)
            dx.addcmul_(dy, scale.float().view(-1, 1, 1))
        elif ctx.needs_input_grad[0]:
            dx = dy * scale.float().view(-1, 1, 1)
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
