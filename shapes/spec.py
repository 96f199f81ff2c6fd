"""A shape and a dtype with no data."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from .dims import Dim, Size, data_dependent_size
from .errors import format_dtype, format_shape
from .requirements import Requirement


class Spec:
    """A shape and a dtype with no data: what a shape rule returns when the dtype matters.

    Examples:
        >>> rv.Spec((2, 3), torch.int64)
        Spec((2, 3), int64)
    """

    def __init__(self, shape: Iterable[Size], dtype: torch.dtype) -> None:
        self.shape = tuple(shape)
        self._dtype = dtype
        if [size for size in self.shape if isinstance(size, str)]:
            raise TypeError(
                f"a Spec takes sizes, as in (x.shape[0], 16), not the text in {shape!r}; "
                'for a size of a new name, use rv.shapes.Dim.named("n")'
            )

    @property
    def dtype(self) -> torch.dtype:
        return self._dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def require(self, requirements: Iterable[Requirement]) -> None:
        """Attach an assertion's requirements to this value. Only a symbol keeps them."""

    def size_from_values(self, what: str) -> Dim:
        """A name for its `"count_nonzero"` or `"sum"`. Only a symbol gives the same one again."""
        return data_dependent_size()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({format_shape(self.shape)}, {format_dtype(self.dtype)})"
