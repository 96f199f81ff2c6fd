"""What type checkers see as `rv.Symbol`, `rv.Input` and `rv.Weight`. Nothing runs this file.

A symbol goes wherever a tensor does, and a weight has become one by the time `forward` reads it.
So all three are tensors here, and the signatures of torch and of `functional` accept them.
Constructors give a plain `Tensor`, so that `x = layer(x)` may follow `x = rv.Input(...)`.
"""

# mypy: disable-error-code="misc, empty-body"

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .initializers.lookup import InitializerLike
from .shapes.dims import Size
from .shapes.patterns import PatternLike

Symbol: TypeAlias = Tensor


class Input(Tensor):
    """A symbol for one of a model's inputs, as in `rv.Input("batch seq: int64", name="tokens")`."""

    def __new__(
        cls, pattern: PatternLike, dtype: Any = None, name: str | None = None, *, default: Any = ...
    ) -> Tensor: ...


class Weight(Tensor):
    """A weight that is allocated when its model is. Assigned to a layer, it becomes a parameter."""

    def __new__(
        cls,
        shape: Iterable[Size],
        init: InitializerLike = "glorot_uniform",
        *,
        fans: tuple[float, float] | None = None,
        dtype: torch.dtype | None = None,
        buffer: bool = False,
    ) -> Tensor: ...
