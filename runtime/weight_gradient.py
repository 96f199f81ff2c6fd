"""A 2-D convolution on the CPU whose weight gradient is a sum of matrix products.

With AVX2, oneDNN's weight gradient takes over twice as long as its forward pass, for the same
arithmetic. Here a few images' patches at a time are copied into a matrix, for MKL to multiply.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function

from ..shapes.eager import are_plain_float32, has_tangent, is_eager, is_eager_on_cpu
from ..shapes.torch_internals import will_engine_execute

_WIDE = 64  # with fewer channels, in or out, the copies cost more than the products save
_WORK = 4 * 10**8  # and with fewer multiply-adds, the extra calls do
_BLOCK = 2**20  # values in the matrix of patches, so that it stays in the cache
_ROWS = 256  # the fewest patches for which a product is worth a pass over the whole gradient

_backward_kernel = torch.ops.aten.convolution_backward


def gains(x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> bool:
    """Whether `conv2d` is right for these tensors, and quicker than torch's."""
    stride, _, dilation, groups = options
    filters, channels, *kernel = weight.shape
    patches = x.numel() // (channels * math.prod(stride))
    return (
        patches * weight.numel() >= _WORK
        and patches >= _ROWS
        and min(filters, channels) >= _WIDE
        and max(kernel) in (2, 3)
        and (len(kernel), groups, max(dilation)) == (2, 1, 1)
        and _has_avx2()
        and is_eager_on_cpu(x)
        and are_plain_float32(x, weight, bias)
        and torch.backends.mkldnn.matmul.fp32_precision in ("none", "ieee")  # type: ignore[attr-defined]
        and not has_tangent(x, weight, bias)
    )


# A torch function mode sees this as one call, with the arguments of torch's.
@wrap_torch_function(lambda input, *_: (input,))
def conv2d(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    """`weight` must not be a leaf, since autograd would not say whether its gradient is wanted."""
    return _convolve(input, weight, bias, options)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: Any) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.set_materialize_grads(False)
        ctx.options = options
        return torch.conv2d(x, weight, bias, *options)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return (None,) * 4
        (x, weight), (stride, padding, dilation, groups) = ctx.saved_tensors, ctx.options
        arguments = (
            dy,
            x,
            weight,
            weight.shape[:1],
            stride,
            padding,
            dilation,
            False,
            [0, 0],
            groups,
        )
        needs_x, _, needs_bias = wanted = ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() or not is_eager(dy):
            # Torch's kernel can be differentiated again, vmapped and traced.
            return *_backward_kernel(*arguments, wanted), None

        dx = _backward_kernel(*arguments, [True, False, False])[0] if needs_x else None
        pixels, dweight = dy.movedim(1, -1).contiguous(), None
        if will_engine_execute(ctx.next_functions[1][0]):
            dweight = _weight_gradient(x, pixels, weight.shape[2:], stride, padding).contiguous()
            if not dweight.sum().isfinite():  # The padding's zeros may have spread a NaN.
                dweight = _backward_kernel(*arguments, [False, True, False])[1]
        return dx, dweight, pixels.flatten(0, 2).sum(0) if needs_bias else None, None


_convolve: Callable[..., Tensor] = _Convolution.apply


def _weight_gradient(
    x: Tensor, dy: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]
) -> Tensor:
    """`dy` is `(batch, height, width, filters)`. The result is not contiguous."""
    _, height, width, filters = dy.shape
    features = kernel[0] * kernel[1] * x.shape[1]
    # MKL is quicker with few filters last, but then the result costs more to rearrange.
    total = x.new_zeros(features, filters).T if filters < 256 else x.new_zeros(filters, features)
    lines = -(max(_BLOCK // features, _ROWS) // -width)
    images = max(lines // height, 1)
    memory = x.new_empty(dy[:images, :lines, :, 0].numel() * features)
    for some, gradients in zip(x.split(images), dy.split(images), strict=True):
        padded = torch.constant_pad_nd(some, [padding[1]] * 2 + [padding[0]] * 2)
        patches = padded.unfold(2, kernel[0], stride[0]).unfold(3, kernel[1], stride[1])
        for block, rows in zip(patches.split(lines, 2), gradients.split(lines, 1), strict=True):
            block = block.movedim(1, -1)
            matrix = memory[: block.numel()].view(block.shape).copy_(block)
            total.addmm_(rows.reshape(-1, filters).T, matrix.view(-1, features))
    return total.view(filters, *kernel, -1).movedim(-1, 1)


@functools.cache
def _has_avx2() -> bool:
    """True if AVX2 is the processor's best. With AVX-512, oneDNN's gradient is the quicker."""
    return torch.backends.cpu.get_cpu_capability() == "AVX2" and torch.backends.mkl.is_available()
