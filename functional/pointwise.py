"""A 1x1 convolution as one matrix product, which can add a residual on the way.

oneDNN rearranges a convolution's weights at every call. MKL reads a matrix as it lies.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

from .eager import are_plain_float32, has_full_float32, is_unwatched_on_cpu, needs_gradient

_FEWEST_FILTERS = 256  # below it oneDNN is ahead
_FEWEST_PIXELS = 32


def is_faster(x: Tensor, weight: Tensor) -> bool:
    """Whether `convolve` gains on torch's, for an ungrouped, unpadded convolution at stride 1."""
    return (
        is_unwatched_on_cpu(x)
        and x.ndim == 4
        and weight.shape[2:] == (1, 1)
        and len(weight) >= _FEWEST_FILTERS
        and x.numel() >= _FEWEST_PIXELS * x.shape[1] > 0
        and x.is_contiguous(memory_format=torch.channels_last)
        and are_plain_float32(x, weight)
        and has_full_float32()
        and _is_mkl_with_avx2()
    )


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *, overwrite: bool
) -> Tensor:
    """`conv2d(x, weight, bias) + residual`, channels-last. It may `overwrite` the residual."""
    pixels, matrix = x.movedim(1, -1), weight.flatten(1)
    if residual is None:
        return nn.functional.linear(pixels, matrix, bias).movedim(-1, 1)
    y, shift = residual.movedim(1, -1), 0 if bias is None else bias
    overwrite = overwrite and not needs_gradient(x, residual)
    y = (y.add_(shift) if overwrite else y + shift).contiguous()
    y.view(-1, len(matrix)).addmm_(pixels.flatten(0, 2), matrix.T)
    return y.movedim(-1, 1)


@functools.cache
def _is_mkl_with_avx2() -> bool:
    """With AVX-512 the two are unmeasured, and on AMD processors only oneDNN uses it."""
    return torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"
