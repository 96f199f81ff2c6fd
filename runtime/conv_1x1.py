"""A 1x1 convolution as one matrix product, which can add a residual on the way.

oneDNN rearranges a convolution's weights at every call. MKL reads a matrix without copying it.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn

from .. import layers as L
from ..shapes.eager import are_plain_float32, has_full_float32, is_unwatched_on_cpu, needs_gradient

_FEWEST_FILTERS = 256  # below it oneDNN is ahead
_FEWEST_PIXELS = 32


def is_product(layer: Any) -> bool:
    """Whether `layer` is a 1x1 convolution that `convolve` runs faster than oneDNN."""
    return (
        type(layer) is L.Conv
        and (layer.stride, layer.groups, layer.channels) == (1, 1, "first")
        and layer.padding in (0, "valid", "same")
        and layer.filters >= _FEWEST_FILTERS
        and _is_mkl_with_avx2()
    )


def convolve(layer: Any, x: Tensor, residual: Tensor | None, overwrite: bool) -> Tensor | None:
    """`layer(x) + residual`, channels-last, or None if the inputs do not suit.

    Args:
        overwrite: The result may go in the memory of `residual`.
    """
    weight, bias = layer.weight, layer.bias
    if not (
        x.ndim == 4
        and weight.shape[1:] == (x.shape[1], 1, 1)
        and (bias is None or bias.shape == weight.shape[:1])
        and (residual is None or residual.shape == (len(x), len(weight), *x.shape[2:]))
        and x.numel() >= _FEWEST_PIXELS * x.shape[1] > 0
        and x.is_contiguous(memory_format=torch.channels_last)
        and is_unwatched_on_cpu(x)
        and weight.is_cpu
        and are_plain_float32(x, weight, residual)
        and has_full_float32()
    ):
        return None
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
    """The two are not compared on AVX-512, which on AMD processors only oneDNN uses."""
    return torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"
