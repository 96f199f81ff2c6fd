"""The `Shape` annotation."""

from typing import Any

from ..patterns import PatternLike
from .annotation import Annotation


class Shape(Annotation):
    """The shape of a tensor, for use inside `Annotated`.

    `rv.checked` and `typeguard.typechecked` enforce it; static type checkers see a plain tensor.

    Args:
        pattern: As for `assert_shape`. It may also hold `{n}`, the value of the integer argument
            `n`, and `{self.features}`, an attribute of an argument.
        dtype: A dtype, a kind (`"float"`, `"int"`, `"bool"`), or a tuple of them.

    Examples:
        >>> from typing import Annotated
        >>> Image = Annotated[torch.Tensor, rv.Shape("batch 3 h w", dtype="float")]
        >>> Image.__metadata__
        (Shape('batch 3 h w', dtype='float'),)
    """

    __slots__ = ()

    def __init__(self, pattern: PatternLike, *, dtype: Any = None) -> None:
        from .typeguard_bridge import register  # here, so that importing Ranvier stays quick

        super().__init__(pattern, dtype=dtype)
        register()
