"""Positional encodings: sinusoidal, learned and rotary."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ...shapes.errors import ShapeError, format_dtype, format_shape
from ...shapes.requirements import at_least, divisible
from ...shapes.spec import Spec
from ..linear import embedding
from ..operation import operation
from ..options import positive
from ..sequences import require_axes, require_sequence, require_sizes
from .angles import Frequencies, check_frequencies, rotation, table_for, waves
from .preallocated import check_count, read


def sinusoids_shape(
    positions: Any, features: int, *, base: float = 10_000.0, dtype: Any = None, **_: Any
) -> Spec:
    positive("features", features)
    check_frequencies(base)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise TypeError(f"dtype must be a floating torch.dtype, not {dtype!r}")
    return Spec((*positions.shape, features), dtype or _floating_dtype(positions))


@operation(sinusoids_shape)
def sinusoids(
    positions: Tensor,
    features: int,
    *,
    base: float = 10_000.0,
    interleaved: bool = True,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Encode positions or times as sines and cosines: `(...)` gives `(..., features)`.

    Args:
        base: Pair `i` has the frequency `base ** (-2 * i / features)`.
        interleaved: Alternates sines and cosines. Otherwise all the sines come first. The default
            is the original Transformer's layout, where `rotary`'s is that of most checkpoints.
        dtype: The result's. By default it is that of floating positions. For integers it is the
            model's when called on a symbol, and otherwise torch's default.

    Examples:
        >>> F.sinusoids(torch.tensor([0]), 4)
        tensor([[0., 1., 0., 1.]])
    """
    return waves(positions, base, features, interleaved, dtype or _floating_dtype(positions))


def _floating_dtype(positions: Any) -> torch.dtype:
    dtype: torch.dtype = positions.dtype
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def sinusoidal_positions_shape(
    x: Any, positions: Any = None, *, start: Any = 0, base: float = 10_000.0, **_: Any
) -> tuple[Any, ...]:
    check_frequencies(base)
    if x.ndim < 3:
        raise ShapeError(
            f"expected the input to be (batch, seq, features), got {format_shape(x.shape)}",
            hint="this adds to embedded tokens; to encode numbers such as timesteps, "
            "use F.sinusoids(t, features)",
        )
    require_sequence(x)
    _check_positions(positions, start, x)
    return tuple(x.shape)


@operation(sinusoidal_positions_shape)
def sinusoidal_positions(
    x: Tensor,
    positions: Tensor | None = None,
    *,
    start: int | Tensor = 0,
    base: float = 10_000.0,
    interleaved: bool = True,
) -> Tensor:
    """Add to `(batch, seq, features)` the `sinusoids` of its positions.

    Args:
        positions: `(batch, seq)` or `(seq,)`. By default they count from `start`.

    Examples:
        >>> F.sinusoidal_positions(torch.ones(1, 1, 2))
        tensor([[[1., 2.]]])
    """
    encoding: Tensor = table_for(x, positions, start, waves, base, interleaved)
    return x + encoding


def learned_positions_shape(
    x: Any, weight: Any, positions: Any = None, *, start: Any = 0
) -> tuple[Any, ...]:
    require_sequence(x)
    require_axes("the table", weight, ("max_length", "features"))
    require_sizes("the input", x, ("batch", "seq", "features"), (*x.shape[:2], weight.shape[1]))
    _check_positions(positions, start, x)
    if positions is not None and positions.dtype not in (torch.int64, torch.int32):
        raise ShapeError(
            f"expected int64 or int32 positions, got {format_dtype(positions.dtype)}",
            hint="convert them with .long()",
        )
    if positions is None and not isinstance(start, (Tensor, Spec)):
        _require_rows(weight, start, x)
    return tuple(x.shape)


@operation(learned_positions_shape)
def learned_positions(
    x: Tensor, weight: Tensor, positions: Tensor | None = None, *, start: int | Tensor = 0
) -> Tensor:
    """Add to `(batch, seq, features)` its positions' rows of a `(max_length, features)` table.

    Args:
        positions: Integers, `(batch, seq)` or `(seq,)`. By default they count from `start`.

    Examples:
        >>> F.learned_positions(torch.zeros(1, 1, 3), torch.eye(3), start=2)
        tensor([[[0., 0., 1.]]])
    """
    if positions is None:
        if not isinstance(start := read(start), Tensor):
            _require_rows(weight, start, x)  # a model with optional positions has not checked this
            return x + weight.narrow(0, start, x.shape[1])
        positions = torch.arange(x.shape[1], device=x.device) + start
    return x + embedding(positions, weight)


def rotary_shape(
    x: Any,
    positions: Any = None,
    *,
    start: Any = 0,
    base: Frequencies = 10_000.0,
    features: int | None = None,
    **_: Any,
) -> tuple[Any, ...]:
    require_axes("the input", x, ("batch", "heads", "seq", "head_dim"))
    _check_positions(positions, start, x)
    check_frequencies(base)
    turned = x.shape[3] if features is None else positive("features", features)
    if not divisible(turned, 2) or not at_least(x.shape[3], turned):
        raise ShapeError(
            f"cannot rotate {turned} of a head's {x.shape[3]} features in pairs",
            hint="choose an even head_dim, or rotate an even part of it with features=",
        )
    if isinstance(base, (tuple, list)) and 2 * len(base) != turned:
        raise ShapeError(f"{turned} features need {turned // 2} frequencies, got {len(base)}")
    return tuple(x.shape)


@operation(rotary_shape)
def rotary(
    x: Tensor,
    positions: Tensor | None = None,
    *,
    start: int | Tensor = 0,
    base: Frequencies = 10_000.0,
    features: int | None = None,
    interleaved: bool = False,
) -> Tensor:
    """Rotate pairs of features in `(batch, heads, seq, head_dim)` by position times frequency.

    Args:
        positions: `(batch, seq)` or `(seq,)`. By default they count from `start`.
        base: Pair `i` has the frequency `base ** (-2 * i / features)`. For a rescaled scheme, pass
            the list of frequencies instead.
        features: Rotates only the first `features` of each head.
        interleaved: Pairs neighbours, as GPT-J does. Otherwise the halves pair up, as in Llama
            and most checkpoints. That is why the default is not that of `sinusoids`.

    Examples:
        >>> F.rotary(torch.tensor([[[[1.0, 0.0]]]]), start=1)
        tensor([[[[0.5403, 0.8415]]]])
    """
    head_dim = x.shape[3]
    if features is not None and features < head_dim:
        part = rotary(x[..., :features], positions, start=start, base=base, interleaved=interleaved)
        return torch.cat([part, x[..., features:]], -1)

    cos, sin = table_for(x, positions, start, rotation, base, interleaved)
    if interleaved:
        partners = x.reshape(*x.shape[:3], head_dim // 2, 2).flip(-1).flatten(-2)
    else:
        partners = x.roll(head_dim // 2, -1)
    return torch.addcmul(x * cos, partners, sin)


def _require_rows(weight: Any, start: Any, x: Any) -> None:
    if not at_least(start, 0):
        raise ShapeError(f"start cannot be negative; got {start}")
    if not at_least(weight.shape[0], start + x.shape[1]):
        raise ShapeError(
            f"the table holds {weight.shape[0]} positions, too few for {start + x.shape[1]}",
            hint="truncate the sequence, or raise max_length",
            blame=[(x, 1)],
        )


def _check_positions(positions: Any, start: Any, x: Any) -> None:
    if isinstance(start, (Tensor, Spec)):
        if start.ndim:
            raise TypeError(
                "start is one number, such as a cache's length; pass a tensor as positions"
            )
        check_count("start", start)
    if positions is None:
        return
    if positions.dtype == torch.bool:
        raise ShapeError(
            f"expected positions, got bool {format_shape(positions.shape)}",
            hint="a mask gives positions as (mask.cumsum(1) - 1).clamp(min=0)",
        )
    first = 1 if positions.ndim == 1 else 0
    axes, sizes = ("batch", "seq")[first:], (x.shape[0], x.shape[-2])[first:]
    require_sizes("the positions", positions, axes, sizes, shared=["batch"])
