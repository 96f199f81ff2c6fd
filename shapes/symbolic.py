"""The base class of symbols and of named sizes."""

from collections.abc import Callable
from typing import Any, ClassVar


class Symbolic:
    """A placeholder for a run-time value. A torch function called on it adds a graph node."""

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
