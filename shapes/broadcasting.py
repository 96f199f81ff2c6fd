"""Broadcasting and axis numbers, for shapes with or without names."""

from collections.abc import Sequence
from typing import Any

from .errors import ShapeError, format_shape
from .requirements import agree


def broadcast(*values: Any) -> tuple[Any, ...]:
    """The shape that tensors, symbols or shapes broadcast to. Only a literal 1 is expanded.

    Examples:
        >>> rv.shapes.broadcast(rv.Input("batch 1 8"), (5, 1))
        (batch, 5, 8)
    """
    shapes = [tuple(x if isinstance(x, (tuple, list)) else x.shape) for x in values]
    rank = max([0, *[len(shape) for shape in shapes]])
    result: list[Any] = []
    for axis in range(-rank, 0):
        wide = [i for i, shape in enumerate(shapes) if len(shape) >= -axis and shape[axis] != 1]
        for other in wide[1:]:
            a, b = shapes[wide[0]], shapes[other]
            if not agree(a[axis], b[axis]):
                raise ShapeError(
                    f"cannot combine {format_shape(a)} with {format_shape(b)}: "
                    f"axis {axis + rank if len(a) == len(b) else axis} is {a[axis]} and {b[axis]}",
                    hint=_alignment(a, b) or _alignment(b, a),
                    blame=[(values[wide[0]], axis), (values[other], axis)],
                )
        result.append(shapes[wide[0]][axis] if wide else 1)
    return tuple(result)


def _alignment(short: Sequence[Any], long: Sequence[Any]) -> str | None:
    """Broadcasting aligns last axes; say so if the shorter shape belongs further left."""
    for start in range(len(long) - len(short)):
        if all(size == long[start + i] for i, size in enumerate(short)):
            index = ", ".join([":"] * len(short) + ["None"] * (len(long) - len(short) - start))
            return f"axes are paired from the right; index {format_shape(short)} with [{index}]"
    return None


def axis_index(dim: int, shape: Sequence[Any], *, spare: int = 0) -> int:
    """Count `dim` from the front of `shape`, to which `spare` axes are about to be added.

    Examples:
        >>> rv.shapes.axis_index(-1, (2, 3, 4))
        2
    """
    if not isinstance(dim, int) or isinstance(dim, bool):
        raise TypeError(f"dim must be an integer, not {dim!r}")
    rank = len(shape) + spare
    if not -rank <= dim < rank:
        raise ShapeError(f"dim {dim} is out of range for shape {format_shape(shape)}")
    return dim % rank
