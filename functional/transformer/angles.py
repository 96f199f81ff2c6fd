"""The tables of sines and cosines behind sinusoidal and rotary positions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ...shapes.eager import is_constant, is_eager_on_cpu
from ..creation.conversion import converted
from .preallocated import read

# A base, for the frequencies `base ** (-2 * i / features)`, or the frequencies themselves.
Frequencies: TypeAlias = float | Sequence[float]


def check_frequencies(base: Frequencies) -> None:
    if isinstance(base, (tuple, list)):
        return
    if isinstance(base, (bool, Sequence)) or not base > 0:
        raise ValueError(f"base must be a positive number, such as 10000; got {base!r}")


def waves(
    positions: Tensor, base: Frequencies, features: int, interleaved: bool, dtype: torch.dtype
) -> Tensor:
    """The sine and cosine at each frequency: `(..., features)`."""
    angles = _angles(positions, base, features, dtype)
    return _paired(angles.sin(), angles.cos(), interleaved)[..., :features].to(dtype)


def rotation(
    positions: Tensor, base: Frequencies, features: int, interleaved: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The cosines and signed sines for `rotary`, each `(..., 1, seq, features)`."""
    angles = _angles(positions.unsqueeze(-2), base, features, dtype)
    cos, sin = angles.cos().to(dtype), angles.sin().to(dtype)
    return _paired(cos, cos, interleaved), _paired(-sin, sin, interleaved)


def table_for(
    x: Tensor,
    positions: Tensor | None,
    start: int | Tensor,
    make: Callable[..., Any],
    base: Frequencies,
    interleaved: bool,
) -> Any:
    """The `waves` or the `rotation` for `(..., seq, features)`.

    Every layer of a model asks for the same table, so the last few are cached. They are not
    buffers, because converting the model to half precision would round those.
    """
    length, features = x.shape[-2:]
    scheme = tuple(base) if isinstance(base, list) else base, features, interleaved, x.dtype
    first = read(start)
    if positions is None and isinstance(first, Tensor):
        positions = torch.arange(length, device=x.device) + first
    if is_eager_on_cpu(x):  # so a tensor made now can be cached
        if positions is None:
            return _cached_table(make, range(first, first + length), *scheme)
        if length == 1 and is_constant(positions):  # a step of decoding
            return _cached_table(make, tuple(zip(positions.flatten().tolist())), *scheme)
    if positions is None:
        positions = torch.arange(first, first + length, device=x.device)
    return make(positions, *scheme)


@functools.lru_cache(maxsize=4)
def _cached_table(make: Callable[..., Any], positions: Sequence[Any], *scheme: Any) -> Any:
    with torch.inference_mode(False):
        return make(torch.tensor(positions, dtype=torch.float64, device="cpu"), *scheme)


def _angles(positions: Tensor, base: Frequencies, features: int, dtype: torch.dtype) -> Tensor:
    # A half-precision float cannot count past a few hundred.
    times = positions.to(torch.promote_types(dtype, torch.float32))
    if isinstance(base, Sequence):
        frequencies = converted(base, times)
    else:
        pairs = torch.arange(0, features, 2, dtype=times.dtype, device=times.device)
        frequencies = 1 / base ** (pairs / features)
    angles: Tensor = times.unsqueeze(-1) * frequencies
    return angles


def _paired(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([first, second], -1 if interleaved else -2).flatten(-2)
