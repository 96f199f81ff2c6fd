"""A large matrix times a few rows, as in a step of decoding, on every thread.

On AMD processors MKL gives such a product one thread, which cannot read the weights as fast as
memory supplies them. It does share out a batch of products, so the matrix is cut into one.
"""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from .eager import are_plain_float32, is_unwatched_on_cpu

LARGE = 2**18  # with fewer weights, the extra calls cost more than the threads save
_FEW = 4  # MKL shares out more rows by itself


def slices_for(x: Tensor, weight: Tensor) -> int:
    """How many slices to cut a large `weight` into. With 1, torch's own product is the best."""
    if not (
        is_unwatched_on_cpu(x)
        and 0 < x.numel() <= _FEW * weight.shape[1]
        and _is_mkl_on_amd()
        and are_plain_float32(x, weight)
        and x.layout == weight.layout == torch.strided
        and weight.is_contiguous()
    ):
        return 1
    return math.gcd(weight.shape[0], torch.get_num_threads())


def sliced_product(x: Tensor, weight: Tensor, bias: Tensor | None, slices: int) -> Tensor:
    """`x @ weight.T + bias`, as a batch of products with `slices` views of the weight."""
    units, features = weight.shape
    columns = x.reshape(-1, features).T.expand(slices, features, -1)
    y = torch.bmm(weight.view(slices, -1, features), columns)
    if y.shape[2] > 1:
        y = y.permute(2, 0, 1).contiguous()
    y = y.view(*x.shape[:-1], units)
    return y if bias is None else y.add_(bias)


@functools.cache
def _is_mkl_on_amd() -> bool:
    processor = torch.cpu.get_capabilities().get("cpu_name", "")
    return "AMD" in processor and torch.backends.mkl.is_available()
