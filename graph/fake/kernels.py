"""Replacements for torch's fake kernels that specialize a named size or lose its formula."""

from collections.abc import Callable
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


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "lstm": _recurrent,
    "gru": _recurrent,
    "rnn_tanh": _recurrent,
    "rnn_relu": _recurrent,
    "max_pool1d": _max_pool1d,
    "pixel_unshuffle": _pixel_unshuffle,
    # Torch calls these only to validate values or to choose a kernel.
    "_is_all_true": lambda _: True,
    "_nested_tensor_from_mask_left_aligned": lambda *_: False,
}
