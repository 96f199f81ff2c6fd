"""How a layer declares a weight."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from .. import initializers
from ..initializers.lookup import InitializerLike
from ..shapes.dims import Dim, Size
from ..shapes.errors import ShapeError, format_shape


class Weight:
    """A weight that is allocated when its model is. Assigned to a layer, it becomes a parameter.

    Args:
        shape: Its sizes, which cannot be named ones.
        init: An initializer, its name, or any callable that takes a shape.
        fans: `(fan_in, fan_out)`, if they are not those of an `(out, in, *kernel)` shape.
        dtype: By default, the model's.
        buffer: Makes it a buffer, which is saved but not trained.

    Examples:
        >>> rv.Weight((4, 3), "he_normal")
        Weight((4, 3), he_normal())
    """

    def __init__(
        self,
        shape: Iterable[Size],
        init: InitializerLike = "glorot_uniform",
        *,
        fans: tuple[float, float] | None = None,
        dtype: torch.dtype | None = None,
        buffer: bool = False,
    ) -> None:
        sizes = tuple(shape)
        self.shape = tuple(size for size in sizes if not isinstance(size, Dim))
        if len(self.shape) < len(sizes):
            named = next(size for size in sizes if isinstance(size, Dim))
            raise ShapeError(
                f"needs a weight of shape {format_shape(sizes)}, but {named} has no fixed size",
                hint="give that axis a size in rv.Input, or pool it away first; "
                "if it is not meant to be the feature axis, transpose",
            )
        self.init = initializers.get(init)
        self.fans, self.dtype, self.buffer = fans, dtype, buffer

    def __repr__(self) -> str:
        return f"Weight({format_shape(self.shape)}, {self.init!r})"
