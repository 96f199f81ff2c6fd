"""Splitting, reordering and merging axes by an einops pattern."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping
from typing import Any, TypeAlias

from torch import Tensor

from ..shapes.compiler import constant
from ..shapes.dims import Dim, names_in, product
from ..shapes.errors import ShapeError, format_shape, unknown_name
from ..shapes.requirements import agree, at_least, divisible
from .operation import operation

# One side of a pattern: the names that make up each axis.
Side: TypeAlias = tuple[tuple[str, ...], ...]

_REST = "..."


def rearrange_shape(x: Any, pattern: str, /, **sizes: Any) -> tuple[Any, ...]:
    left, right = _sides(pattern, tuple(sizes), x.ndim)
    for axis, group in enumerate(left if len(left) == x.ndim else ()):
        _check_names(x, axis, group)
    check_input(x, pattern, left, sizes)
    found = _solve(x, left, sizes)
    return tuple([product([found[name] for name in group]) for group in right])


@operation(rearrange_shape)
def rearrange(x: Tensor, pattern: str, /, **sizes: Any) -> Tensor:
    """Split, reorder and merge axes, as an einops pattern says.

    If a symbol already has a name for one axis, the pattern cannot give it to another.

    Args:
        pattern: Names, `(groups of names)`, `1` and `...`, on each side of `->`.
        sizes: The sizes of all but one name in each group on the left, and any others to check.

    Examples:
        >>> F.rearrange(torch.ones(2, 5, 12), "b t (heads d) -> b heads t d", heads=3).shape
        torch.Size([2, 3, 5, 4])
    """
    left, right = _sides(pattern, tuple(sizes), x.ndim)
    found = _solve(x, left, sizes)
    names = list(found)
    order = [names.index(name) for group in right for name in group]
    merged: list[Any] = [product([found[name] for name in group]) for group in right]
    return x.reshape(list(found.values())).permute(order).reshape(merged)


def check_input(x: Any, pattern: str, left: Side, sizes: Mapping[str, Any]) -> None:
    """Raise unless `x` has the axes of `left`, which is the left side of `pattern`."""
    if len(left) != x.ndim:
        raise ShapeError(f"{pattern!r} does not fit the {x.ndim} axes of {format_shape(x.shape)}")
    for axis, group in enumerate(left):
        _check_size(x, axis, group, sizes)


def input_axes(pattern: str, sizes: Mapping[str, Any], rank: int) -> tuple[Side, dict[str, Any]]:
    """The left side of any of einops' patterns, and `sizes` with the numbers that it holds."""
    left = _parse_side(pattern.partition("->")[0], pattern, numbers=True)
    numbers = {name: int(name) for group in left for name in group if name.isdecimal()}
    return _expand(left, rank - len(left) + 1), {**sizes, **numbers}


def _solve(x: Any, left: Side, sizes: Mapping[str, Any]) -> dict[str, Any]:
    """The size of every name, in order."""
    found = {}
    for size, group in zip(x.shape, left, strict=True):
        for name in group:
            found[name] = sizes[name] if name in sizes else size // _known(group, sizes)
    return found


def _known(group: tuple[str, ...], sizes: Mapping[str, Any]) -> Any:
    return product([sizes[name] for name in group if name in sizes])


def _check_size(x: Any, axis: int, group: tuple[str, ...], sizes: Mapping[str, Any]) -> None:
    size, known = x.shape[axis], _known(group, sizes)
    given = [name for name in group if name in sizes]
    fits = agree(size, known) if len(given) == len(group) else divisible(size, known)
    if not (fits and all(at_least(sizes[name], 0) for name in given)):
        named = [name for name in given if not name.isdecimal()]
        terms = " ".join([f"{name}={sizes[name]}" if name in named else name for name in group])
        raise ShapeError(
            f"axis {axis} of {format_shape(x.shape)} is {size}, which cannot be ({terms or 1})",
            blame=[(x, axis)],
        )


def _check_names(x: Any, axis: int, group: tuple[str, ...]) -> None:
    for other, size in enumerate(x.shape):
        if isinstance(size, Dim) and len(size.names) == 1:
            [name] = size.names
            if name in group and name not in names_in([x.shape[axis]]):
                raise ShapeError(
                    f"the pattern puts {name} on axis {axis}, but {format_shape(x.shape)} has it "
                    f"on axis {other}",
                    hint="write the left side in the input's order, or choose another name",
                    blame=[(x, axis)],
                )


@constant
def _sides(pattern: str, sized: tuple[str, ...], rank: int) -> tuple[Side, Side]:
    return _expanded(pattern, sized, rank)  # torch.compile would trace through an `lru_cache`


@functools.lru_cache(maxsize=1024)
def _expanded(pattern: str, sized: tuple[str, ...], rank: int) -> tuple[Side, Side]:
    """Both sides, with a name for each axis that `...` stands for."""
    left, right = parse(pattern, sized)
    count = rank - len(left) + 1
    return _expand(left, count), _expand(right, count)


def _expand(side: Side, count: int) -> Side:
    rest = [f"{_REST}{index}" for index in range(count)]
    axes: list[tuple[str, ...]] = []
    for group in side:
        if group == (_REST,):
            axes += [(name,) for name in rest]
        else:
            axes.append(tuple(n for name in group for n in (rest if _REST in name else [name])))
    return tuple(axes)


def parse(pattern: str, sized: tuple[str, ...]) -> tuple[Side, Side]:
    """The two sides of a pattern, given which names have sizes. Raises if it is invalid."""
    if not isinstance(pattern, str) or pattern.count("->") != 1:
        raise ValueError(f'expected a pattern such as "b t d -> b d t", got {pattern!r}')
    left, right = (_parse_side(side, pattern) for side in pattern.split("->"))
    before, after = (
        [name.strip("()") for group in side for name in group] for side in (left, right)
    )
    for name in (*before, *after):
        if before.count(name) != 1 or after.count(name) != 1:
            raise ValueError(f"{name} must come once on each side of {pattern!r}")
    for name in sized:
        if name not in before:
            raise unknown_name("axis", name, before)
    for group in left:
        if f"({_REST})" in group:
            raise ValueError(f"... cannot be in a group on the left of {pattern!r}")
        if len(unknown := [name for name in group if name not in sized]) > 1:
            raise ValueError(
                f"{pattern!r} needs the sizes of all but one of {', '.join(unknown)}; "
                f"pass them as in {unknown[-1]}=2"
            )
    return left, right


def _parse_side(side: str, pattern: str, *, numbers: bool = False) -> Side:
    axes = []
    for grouped, alone in re.findall(r"\(([^()]*)\)|([^\s()]+|\S)", side):
        words = [word for word in (alone or grouped).split() if word != "1"]
        for word in words:
            if not (word.isidentifier() or word == _REST or (numbers and word.isdecimal())):
                raise ValueError(f"{word!r} in {pattern!r} is not a name, 1, ... or a (group)")
        # Brackets tell a `...` that is merged from one that stands alone.
        axes.append(tuple(f"({w})" if grouped and w == _REST else w for w in words))
    return tuple(axes)
