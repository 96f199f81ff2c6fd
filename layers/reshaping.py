"""Layers that rearrange, join and split axes."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .. import functional as F
from ..functional.einops_patterns import parse
from ..graph import Layer
from ..graph.layer import any_layout


class Flatten(Layer):
    """Merges every axis but the batch: `(batch, ...)` gives `(batch, features)`.

    Examples:
        >>> L.Flatten()(rv.Input("batch 2 6 6")).shape
        (batch, 72)
    """

    def forward(self, x: Tensor) -> Tensor:
        return F.flatten(x)

    memory_layout = any_layout


class Reshape(Layer):
    """Reshapes each sample: `(batch, ...)` gives `(batch, *shape)`. One size may be -1.

    Examples:
        >>> L.Reshape((2, -1))(rv.Input("batch 12")).shape
        (batch, 2, 6)
    """

    def __init__(self, shape: Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not _are_integers(shape):
            raise TypeError(
                f"Reshape takes a tuple of integers, without the batch; got {shape!r}. "
                "For named sizes, call .reshape on the symbol."
            )
        self.shape = tuple(shape)

    def forward(self, x: Tensor) -> Tensor:
        return F.reshape(x, self.shape)

    memory_layout = any_layout


class Permute(Layer):
    """Reorders the axes. As in torch, `dims` lists them all, the batch included.

    Examples:
        >>> L.Permute((0, 2, 3, 1))(rv.Input("batch 3 h w")).shape
        (batch, h, w, 3)
    """

    def __init__(self, dims: Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        if not _are_integers(dims):
            raise TypeError(f"Permute takes a tuple of axes, such as (0, 2, 1); got {dims!r}")
        self.dims = tuple(dims)

    def forward(self, x: Tensor) -> Tensor:
        return F.permute(x, self.dims)

    memory_layout = any_layout


class Rearrange(Layer):
    """Splits, reorders and merges axes, as an einops pattern says.

    A name that the input already has for one axis cannot be given to another.

    Args:
        pattern: Names, `(groups of names)`, `1` and `...`, on each side of `->`.
        sizes: The sizes of all but one name in each group on the left, and any others to check.

    Examples:
        >>> patches = L.Rearrange("b c (h p) (w q) -> b (h w) (p q c)", p=4, q=4)
        >>> patches(rv.Input("batch 3 32 32")).shape
        (batch, 64, 48)
    """

    def __init__(self, pattern: str, /, *, name: str | None = None, **sizes: int) -> None:
        super().__init__(name=name)
        if not _are_integers([*sizes.values()]):
            raise TypeError(
                f"Rearrange takes integers, not {sizes}; for named sizes, use F.rearrange"
            )
        parse(pattern, tuple(sizes))
        self.pattern, self.sizes = pattern, sizes

    def forward(self, x: Tensor) -> Tensor:
        return F.rearrange(x, self.pattern, **self.sizes)

    memory_layout = any_layout


class Squeeze(Layer):
    """Removes one axis of size 1, or several. Unlike in torch, any other size is an error.

    Examples:
        >>> L.Squeeze(-1)(rv.Input("batch 1")).shape
        (batch,)
    """

    def __init__(self, dim: int | Sequence[int], *, name: str | None = None) -> None:
        super().__init__(name=name)
        if type(dim) is not int and not _are_integers(dim):
            raise TypeError(f"Squeeze takes the axis to remove, or a tuple of them; got {dim!r}")
        self.dim = dim

    def forward(self, x: Tensor) -> Tensor:
        return F.squeeze(x, self.dim)

    memory_layout = any_layout


class Split(Layer):
    """Cuts `dim` into a tuple of parts: that many equal ones, or of the sizes listed.

    Examples:
        >>> [part.shape for part in L.Split(2, -1)(rv.Input("batch 6"))]
        [(batch, 3), (batch, 3)]
    """

    def __init__(self, parts: int | Sequence[int], dim: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        if type(parts) is not int and not _are_integers(parts):
            raise TypeError(f"Split takes a number of parts, or their sizes; got {parts!r}")
        self.parts, self.dim = parts, dim

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        return F.split(x, self.parts, self.dim)

    memory_layout = any_layout


class _Join(Layer):
    def __init__(self, dim: int, *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.dim = dim


class Concatenate(_Join):
    """Joins a list of tensors along `dim`. Every other axis must agree.

    Examples:
        >>> L.Concatenate(1)([rv.Input("batch 3"), rv.Input("batch n")]).shape
        (batch, n+3)
    """

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        return F.concatenate(tensors, self.dim)

    memory_layout = any_layout


class Stack(_Join):
    """Joins a list of tensors of one shape along a new axis.

    Examples:
        >>> L.Stack(1)([rv.Input("batch 3"), rv.Input("batch 3")]).shape
        (batch, 2, 3)
    """

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        return F.stack(tensors, self.dim)

    memory_layout = any_layout


def _are_integers(values: object) -> bool:
    return isinstance(values, tuple | list) and all(type(value) is int for value in values)
