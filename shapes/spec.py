"""Stand-ins for values that do not exist until a model runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import torch

from .errors import format_dtype, format_shape

if TYPE_CHECKING:
    from .dims import Size
    from .requirements import Requirement


class Symbolic:
    """Anything that stands for a run-time value. Torch functions record it, and do not compute."""

    __slots__ = ()

    # The graph package, which this one may not import, supplies the recorder.
    record: ClassVar[Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]]

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        return Symbolic.record(function, args, kwargs or {})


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
        """Take on what an assertion about this value needs of the named sizes."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({format_shape(self.shape)}, {format_dtype(self.dtype)})"
