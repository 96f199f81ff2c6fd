"""Replacements for torch's fake kernels that specialize a named size or lose its formula."""

import math
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor


def _recurrent(x: Tensor, *args: Any) -> Any:
    if not isinstance(args[2], bool):  # a packed sequence
        return NotImplemented
    state, bidirectional = args[0], args[6]
    states = list(state) if isinstance(state, tuple | list) else [state]
    width = states[0].shape[-1] * (2 if bidirectional else 1)
    return x.new_empty((*x.shape[:2], width)), *map(torch.empty_like, states)


def _max_pool1d(*args: Any, return_indices: bool = False, **kwargs: Any) -> Any:
    result = torch.nn.functional.max_pool1d_with_indices(*args, **kwargs)
    return result if return_indices else result[0]


def _pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    *lead, channels, h, w = x.shape
    factor = downscale_factor
    if h % factor or w % factor:
        raise RuntimeError(f"pixel_unshuffle needs a height and a width that divide by {factor}")
    return x.new_empty((*lead, channels * factor**2, h // factor, w // factor))


def _kron(input: Tensor, other: Tensor) -> Tensor:
    pairs = zip_longest(reversed(input.shape), reversed(other.shape), fillvalue=1)
    shape = [a * b for a, b in pairs][::-1]
    return input.new_empty(shape, dtype=torch.result_type(input, other))


def _gaussian_nll_loss(
    input: Tensor, target: Tensor, var: Any, reduction: str = "mean", **_: Any
) -> Tensor:
    """Torch's reads the variance, to check that it is not negative."""
    if isinstance(var, Tensor) and var.shape != input.shape:
        var = var[..., None] if var.ndim == input.ndim - 1 else var
    losses: Tensor = (input - target) / var
    return losses if reduction == "none" else losses.sum()


def _reshape(input: Tensor, *sizes: Any, **options: Any) -> Any:
    """Torch's kernel splits `h` into `(h//4, h//(h//4))`, where the call says `(h//4, 4)`."""
    sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes
    if options or not _are_named(input, sizes):
        return NotImplemented
    return input.new_empty(_inferred(sizes, input.numel()))


def _view(x: Tensor, *sizes: Any, **options: Any) -> Any:
    return _reshape(x, *sizes, **options) if x.is_contiguous() else NotImplemented


def _unflatten(input: Tensor, dim: Any, sizes: Any) -> Any:
    if not _are_named(input, sizes) or type(dim) is not int:
        return NotImplemented
    shape = input.shape
    return input.new_empty((*shape[:dim], *_inferred(sizes, shape[dim]), *shape[dim:][1:]))


def _are_named(x: Tensor, sizes: Sequence[Any]) -> bool:
    """True if `sizes` is a valid shape, and it or the shape of `x` holds a symbolic size."""
    numbers = [size for size in sizes if not isinstance(size, torch.SymInt)]
    if not all(type(size) is int and (size > 0 or size == -1) for size in numbers):
        return False
    return numbers.count(-1) < 2 and any(isinstance(n, torch.SymInt) for n in (*x.shape, *sizes))


def _inferred(sizes: Sequence[Any], total: Any) -> list[Any]:
    """`sizes` with its -1 worked out, if it holds `total` elements."""
    is_open = [type(size) is int and size == -1 for size in sizes]
    known = math.prod(size for size, skip in zip(sizes, is_open, strict=True) if not skip)
    fits = total % known == 0 if any(is_open) else total == known
    torch._check(fits, lambda: f"shape {list(sizes)} is invalid for {total} elements")
    return [total // known if skip else size for size, skip in zip(sizes, is_open, strict=True)]


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "lstm": _recurrent,
    "gru": _recurrent,
    "rnn_tanh": _recurrent,
    "rnn_relu": _recurrent,
    "max_pool1d": _max_pool1d,
    "pixel_unshuffle": _pixel_unshuffle,
    "kron": _kron,
    "gaussian_nll_loss": _gaussian_nll_loss,
    "reshape": _reshape,
    "view": _view,
    "unflatten": _unflatten,
    # Torch calls these only to validate values or to choose a kernel.
    "_is_all_true": lambda _: True,
    "_nested_tensor_from_mask_left_aligned": lambda *_: False,
}
