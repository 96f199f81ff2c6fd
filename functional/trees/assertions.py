"""Assertions that compare two containers leaf by leaf."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from ...shapes.errors import ShapeError, format_shape
from ...shapes.torch_internals import assert_async
from ..creation.conversion import NUMERIC, as_tensor, floating
from .containers import deep_merge
from .nodes import Path, format_path
from .paths import leaves_by_path

_MOST_LISTED = 5

# (rtol, atol), as in `torch.testing.assert_close`.
_TOLERANCES = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


def assert_trees_equal_shapes(actual: Any, expected: Any) -> None:
    """Check that two containers match, and that their leaves have the same shapes.

    Raises:
        ShapeError: With the path of each leaf that differs.
        ValueError: If the containers themselves differ.

    Examples:
        >>> F.assert_trees_equal_shapes({"w": torch.ones(2), "b": 0}, {"b": 1, "w": torch.zeros(2)})
    """
    _check_shapes("assert_trees_equal_shapes", actual, expected)


def assert_trees_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
) -> None:
    """Check that `|actual - expected| <= atol + rtol * |expected|` throughout two containers.

    Shapes must be equal, while dtypes and devices may differ. The default tolerances are those of
    `torch.testing.assert_close` for the coarser dtype of each pair. Integers, and leaves that are
    not numeric, must be equal. Compiled, the check is an asynchronous assert.

    Raises:
        ValueError: With the path of each leaf that differs, and its worst element.

    Examples:
        >>> F.assert_trees_close({"w": torch.tensor([1.0, 2.0])}, {"w": torch.tensor([1.0, 2.5])})
        Traceback (most recent call last):
        ValueError: assert_trees_close: at ['w'], 1 of 2 values differ; the worst is 2.0 against 2.5 at (1,)
    """  # noqa: E501
    _check_shapes("assert_trees_close", actual, expected)
    facts = []
    for path, *pair in _pairs(actual, expected):
        where = f"at {format_path(path)}"
        numeric = [isinstance(leaf, (torch.Tensor, *NUMERIC)) for leaf in pair]
        if not all(numeric):
            if any(numeric) or pair[0] != pair[1]:
                facts.append(f"{where}, {pair[0]!r} against {pair[1]!r}")
            continue
        a, b = _comparable(*pair)
        close = _is_close(a, b, rtol, atol, equal_nan)
        if torch.compiler.is_compiling():
            assert_async(close.all(), f"assert_trees_close: values differ {where}")
        elif not close.all():
            facts.append(f"{where}, {_describe_difference(a, b, close)}")
    if facts:
        raise ValueError(f"assert_trees_close: {_listed(facts)}")


def _pairs(actual: Any, expected: Any) -> Iterator[tuple[Path, Any, Any]]:
    deep_merge(actual, expected, lambda a, _: a)  # Raises where the containers differ.
    others = leaves_by_path(expected)
    for path, leaf in leaves_by_path(actual).items():
        yield path, leaf, others[path]


def _check_shapes(who: str, actual: Any, expected: Any) -> None:
    facts = []
    for path, *pair in _pairs(actual, expected):
        a, b = [tuple(x if isinstance(x, torch.Size) else getattr(x, "shape", ())) for x in pair]
        if a != b:
            facts.append(f"at {format_path(path)}, {format_shape(a)} against {format_shape(b)}")
    if facts:
        raise ShapeError(_listed(facts), who=who)


def _comparable(actual: Any, expected: Any) -> tuple[torch.Tensor, torch.Tensor]:
    # A Python float is a double, whatever torch's default.
    a, b = [
        as_tensor(leaf, dtype=torch.float64 if isinstance(leaf, float) else None).detach()
        for leaf in (actual, expected)
    ]
    return (a, b) if a.device == b.device else (a.cpu(), b.cpu())


def _is_close(
    a: torch.Tensor, b: torch.Tensor, rtol: float | None, atol: float | None, equal_nan: bool
) -> torch.Tensor:
    defaults = [_TOLERANCES.get(x.real.dtype, (0.0, 0.0)) for x in (a, b)]
    rtol = max(defaults[0][0], defaults[1][0]) if rtol is None else rtol
    atol = max(defaults[0][1], defaults[1][1]) if atol is None else atol
    dtype = torch.promote_types(a.dtype, b.dtype)
    if dtype != floating(dtype):  # Large integers that differ may round to one float.
        if not (rtol or atol):
            return a == b
        return (a.long() - b.long()).abs() <= atol + rtol * b.long().abs()
    dtype = torch.promote_types(dtype, torch.float32)
    return torch.isclose(a.to(dtype), b.to(dtype), rtol=rtol, atol=atol, equal_nan=equal_nan)


def _describe_difference(a: torch.Tensor, b: torch.Tensor, close: torch.Tensor) -> str:
    if a.ndim == 0:
        return f"{a.item()} against {b.item()}"
    gap = (a.cpu().to(torch.complex128) - b.cpu().to(torch.complex128)).abs()
    worst = gap.masked_fill(close.cpu(), -1).argmax()
    index = tuple(int(i) for i in torch.unravel_index(worst, a.shape))
    return (
        f"{int((~close).sum())} of {close.numel()} values differ; "
        f"the worst is {a[index].item()} against {b[index].item()} at {index}"
    )


def _listed(facts: list[str]) -> str:
    hidden = len(facts) - _MOST_LISTED
    return "\n  ".join(facts[:_MOST_LISTED] + [f"and {hidden} more leaves"] * (hidden > 0))
