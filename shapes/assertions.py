"""Assertions on tensors, arrays, symbols and bare shapes.

Each takes `caller=` (the name that starts the message) and `name=` or `names=` (what to call the
values). Without them, an error gives the calling function and the argument's source text.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .axis_names import announce, listeners
from .broadcasting import axis_index, broadcast
from .callsite import describe_call
from .compiler import Function, with_own_code
from .dims import Dim, Size, is_size
from .dtypes import dtype_name, has_dtype
from .errors import ShapeError, format_shape
from .matching import Mismatch, Shape, Sizes, match
from .messages import explain, wrong_dtype
from .patterns import Axis, Pattern, PatternLike, parse
from .requirements import agree, at_least, divisible, required_of
from .spec import Spec
from .torch_internals import assert_async, pytree

_CACHE_SIZE = 4096

KnownSizes = Mapping[str, Any]


def _assertion(function: Function) -> Function:
    """Name the caller in errors. On symbols, record conditions for the model's input check."""

    def check(*args: Any, **kwargs: Any) -> Any:
        try:
            named = _symbolic(args) + _symbolic(kwargs.values()) if kwargs else _symbolic(args)
            if not named:
                return function(*args, **kwargs)
            with required_of([value for value in named if isinstance(value, Spec)], name):
                return function(*args, **kwargs)
        except ShapeError as error:
            if not torch.compiler.is_compiling():
                error.within(kwargs.get("caller") or describe_call(name)[0])
            raise

    name = function.__name__
    return cast(Function, functools.wraps(function)(with_own_code(check, name)))


def _cached(assertion: Function) -> Function:
    """Cache the sizes that `assertion(x, pattern)` returns, for plain tensors and text patterns."""
    passed: dict[Any, Sizes] = {}

    @functools.wraps(assertion)
    def check(
        x: Any, pattern: Any, *, sizes: Any = None, caller: Any = None, name: Any = None
    ) -> Any:
        if is_dynamo_compiling() or type(x) is not Tensor or type(pattern) is not str or listeners:
            return assertion(x, pattern, sizes=sizes, caller=caller, name=name)
        key: Any = (pattern, x.shape, x.dtype)
        if sizes is not None:
            if type(sizes) is not dict or not {int}.issuperset(map(type, sizes.values())):
                return assertion(x, pattern, sizes=sizes, caller=caller, name=name)
            key = (key, *sizes.items())
        try:
            return passed[key].copy()
        except (KeyError, TypeError) as miss:
            hashable = isinstance(miss, KeyError)  # symbolic sizes are not hashable
        found = assertion(x, pattern, sizes=sizes, caller=caller, name=name)
        if len(passed) >= _CACHE_SIZE:
            passed.clear()
        if hashable:
            passed[key] = found.copy()
        return found

    return cast(Function, check)


@_cached
@_assertion
def assert_shape(
    x: Any,
    pattern: PatternLike,
    *,
    sizes: KnownSizes | None = None,
    caller: str | None = None,
    name: str | None = None,
) -> Sizes:
    """Check `x` against a pattern, and return the sizes of the pattern's names.

    `sizes` gives names that are known already, such as an earlier assertion's result. It is not
    changed, and the result includes it.

    Examples:
        >>> rv.assert_shape(torch.ones(8, 12, 64), "batch seq 64: float")
        {'batch': 8, 'seq': 12}
        >>> rv.assert_shape(torch.ones(8, 10), "batch classes", sizes={"batch": 8, "seq": 12})
        {'batch': 8, 'seq': 12, 'classes': 10}
    """
    return _match([x], [pattern], name and [name], sizes)


@_assertion
def assert_shapes(
    *, caller: str | None = None, **pairs: tuple[Any, PatternLike] | KnownSizes | None
) -> Sizes:
    """Check `name=(value, pattern)` pairs whose axis names must agree, and return their sizes.

    A mapping given as `sizes=` holds known sizes, as for `assert_shape`. A pair given as `sizes=`
    is checked like any other.

    Examples:
        >>> rv.assert_shapes(q=(torch.ones(2, 5), "t d"), k=(torch.ones(3, 5), "s d"))
        {'t': 2, 'd': 5, 's': 3}
    """
    values, patterns, labels, sizes = [], [], [], None
    for label, pair in pairs.items():
        if isinstance(pair, (tuple, list)) and len(pair) == 2:
            values.append(pair[0])
            patterns.append(pair[1])
            labels.append(label)
        elif label == "sizes" and (pair is None or isinstance(pair, Mapping)):
            sizes = pair
        else:
            raise TypeError(f'assert_shapes takes pairs, as in {label}=({label}, "batch 3")')
    return _match(values, patterns, labels, sizes)


@_assertion
def assert_equal_shape(
    *values: Any, caller: str | None = None, names: Sequence[str] | None = None
) -> None:
    """Check that every value has the same shape.

    Examples:
        >>> rv.assert_equal_shape(torch.ones(6, 1), torch.ones(6), names=["y", "t"], caller="loss")
        Traceback (most recent call last):
        ShapeError: loss: y has shape (6, 1) but t has shape (6,); they must be equal
    """
    shapes = [_shape(value) for value in _several(values, names)]
    for index, shape in enumerate(shapes):
        if len(shape) != len(shapes[0]) or not all(map(agree, shapes[0], shape)):
            labels = _labels(names, len(values))
            raise ShapeError(
                f"{labels[0]} has shape {format_shape(shapes[0])} but {labels[index]} has shape "
                f"{format_shape(shape)}; they must be equal"
            )


@_assertion
def assert_equal_rank(
    *values: Any, caller: str | None = None, names: Sequence[str] | None = None
) -> None:
    """Check that every value has the same rank. An integer stands for that rank."""
    ranks = [_rank(value) for value in _several(values, names)]
    for index, rank in enumerate(ranks):
        if rank != ranks[0]:
            labels = _labels(names, len(values))
            raise ShapeError(
                f"{labels[0]} has {_with_rank(values[0])} but {labels[index]} has "
                f"{_with_rank(values[index])}; the ranks must be equal"
            )


@_assertion
def assert_rank(
    x: Any, rank: int | Collection[int], *, caller: str | None = None, name: str | None = None
) -> None:
    """Check that `x` has a rank, or one of several."""
    allowed = [rank] if isinstance(rank, int) else sorted(rank)
    if _rank(x) not in allowed:
        expected = " or ".join([f"{option}" for option in allowed])
        raise ShapeError(f"{_label(name)} has {_with_rank(x)}, expected rank {expected}")


@_assertion
def assert_min_rank(
    x: Any, rank: int, *, caller: str | None = None, name: str | None = None
) -> None:
    """Check that `x` has at least `rank` axes."""
    if _rank(x) < rank:
        raise ShapeError(f"{_label(name)} has {_with_rank(x)}, expected at least rank {rank}")


@_assertion
def assert_dtype(x: Any, dtype: Any, *, caller: str | None = None, name: str | None = None) -> None:
    """Check that `x` has a dtype, a kind (`"float"`, `"int"`, `"bool"`), or one of a tuple."""
    options = [dtype_name(d) for d in (dtype if isinstance(dtype, (tuple, list)) else [dtype])]
    if not any([has_dtype(_dtype(x), option) for option in options]):  # noqa: C419 (for dynamo)
        raise wrong_dtype(_label(name), x.dtype, *options)


@_assertion
def assert_broadcastable(
    *values: Any, caller: str | None = None, names: Sequence[str] | None = None
) -> tuple[Size, ...]:
    """Check that the values broadcast together, and return the shape they broadcast to.

    Examples:
        >>> rv.assert_broadcastable(torch.ones(4, 1), (3,))
        (4, 3)
    """
    shapes = [_shape(value) for value in _several(values, names)]
    try:
        return broadcast(*shapes)
    except ShapeError as error:
        fact, hint = error.fact, error.hint
    # Raised outside `except` because torch 2.11 cannot compile `raise ShapeError(...) from None`.
    labels = " and ".join(_labels(names, len(values)))
    raise ShapeError(f"{labels} do not broadcast: {fact}", hint=hint)


@_assertion
def assert_divisible(
    x: Any,
    divisor: Size,
    *,
    dim: int | None = None,
    caller: str | None = None,
    name: str | None = None,
) -> None:
    """Check that a size, or axis `dim` of `x`, is a multiple of `divisor`.

    Examples:
        >>> rv.assert_divisible(torch.ones(2, 64), 8, dim=-1)
    """
    if not at_least(divisor, 1):
        raise ValueError(f"the divisor must be positive, not {divisor}")
    if dim is None and not is_size(x):
        raise TypeError("assert_divisible takes a size, or a tensor with dim= to pick its axis")
    size = x if dim is None else _shape(x)[axis_index(dim, _shape(x))]
    if not divisible(size, divisor):
        what = _label(name)
        if dim is not None:
            what += f" has shape {format_shape(_shape(x))}: axis {dim}"
        raise ShapeError(f"{what} is {size}, which is not a multiple of {divisor}")


@_assertion
def assert_finite(x: Any, *, caller: str | None = None, name: str | None = None) -> None:
    """Check that `x`, a tensor, an array, a number or a container of them, is finite throughout.

    In a container, such as a state dict, the error names the leaf, and leaves that are not
    numeric are skipped. Under `torch.compile` this is an asynchronous assert, which raises
    `RuntimeError` when the graph runs. Symbols and meta tensors hold no values, and pass.
    """
    for path, leaf in _leaves(x, ""):
        if isinstance(leaf, torch.nn.Module):
            raise TypeError(
                f"assert_finite: {_label(name)}{path} is a module; pass its state_dict()"
            )
        if isinstance(leaf, Spec):
            continue
        if isinstance(leaf, Tensor):
            values = leaf
        elif not path or isinstance(leaf, (float, complex)) or hasattr(leaf, "__array__"):
            array = np.array(leaf, order="C")
            if path and array.dtype.kind not in "fc":
                continue
            values = torch.from_numpy(array)
        else:
            continue
        finite = torch.isfinite(values)
        if torch.compiler.is_compiling() or values.is_meta or hasattr(values, "fake_mode"):
            what = f"{name or 'a tensor'}{path and ' at '}{path}"
            message = f"{caller or 'assert_finite'}: {what} holds NaN or infinity"
            assert_async(finite.all(), message)
        elif not finite.all():
            nans, bad = int(values.isnan().sum()), (~finite).nonzero()
            raise ShapeError(
                f"{_label(name)}{path} holds {nans} NaN and {len(bad) - nans} infinite of "
                f"{values.numel()} values; the first is at index {format_shape(bad[0].tolist())}"
            )


def _leaves(tree: Any, path: str) -> list[tuple[str, Any]]:
    """`(path, leaf)` for each leaf of a container, with the path written as subscripts."""
    items: Any
    if tree is None or isinstance(tree, (Tensor, Spec, torch.nn.Module, str, int, float)):
        return [(path, tree)]
    if isinstance(tree, Mapping):
        items = tree.items()
    elif isinstance(tree, (list, tuple)):
        items = zip(getattr(tree, "_fields", range(len(tree))), tree, strict=True)
    elif dataclasses.is_dataclass(tree):
        items = [(each.name, getattr(tree, each.name, None)) for each in dataclasses.fields(tree)]
    elif type(tree) in pytree.SUPPORTED_NODES:
        items = enumerate(pytree.SUPPORTED_NODES[type(tree)].flatten_fn(tree)[0])
    else:
        return [(path, tree)]
    return [leaf for key, child in items for leaf in _leaves(child, f"{path}[{key!r}]")]


def _match(
    values: list[Any], texts: list[PatternLike], names: Any, known: KnownSizes | None
) -> Sizes:
    shapes, patterns = [_shape(value) for value in values], [parse(text) for text in texts]
    sizes: Sizes = {} if known is None else _validated(known)
    if (mismatch := match(shapes, patterns, sizes)) is not None:
        raise _explain(mismatch, _labels(names, len(values)), shapes, patterns, sizes, known or {})
    for index, pattern in enumerate(patterns):
        if pattern.dtype is not None and not has_dtype(_dtype(values[index]), pattern.dtype):
            label = _labels(names, len(values))[index]
            raise wrong_dtype(label, values[index].dtype, pattern.dtype)
        if listeners:
            announce(values[index], pattern)
    return sizes


def _validated(known: KnownSizes) -> Sizes:
    if not isinstance(known, Mapping):
        raise TypeError(f'sizes takes a mapping such as {{"batch": 8}}, not {type(known).__name__}')
    sizes = {}
    for name, size in known.items():
        is_run = isinstance(size, (tuple, list))
        if not isinstance(name, str) or not all(map(is_size, size if is_run else [size])):
            raise TypeError(f"sizes maps names to integers or shapes, not {name!r} to {size!r}")
        sizes[name] = tuple(size) if is_run else size
    return sizes


def _explain(
    mismatch: Mismatch,
    labels: Sequence[str],
    shapes: list[Shape],
    patterns: list[Pattern],
    sizes: Sizes,
    known: KnownSizes,
) -> ShapeError:
    """Put a shape for each known size first, so that the message cites it and a hint keeps it."""
    for name in known:
        is_run = isinstance(sizes[name], tuple)
        labels = ["sizes", *labels]
        shapes = [sizes[name] if is_run else (sizes[name],), *shapes]
        patterns = [Pattern((Axis(name, name, is_run=is_run),), 0 if is_run else None), *patterns]
    return explain(
        Mismatch(mismatch.item + len(known), *mismatch[1:]), labels, shapes, patterns, sizes
    )


def _symbolic(values: Any) -> list[Spec | Dim]:
    found = []
    for value in values:
        if isinstance(value, (Spec, Dim)):
            found.append(value)
        elif type(value) is tuple or type(value) is list:
            found += _symbolic(value)
        elif type(value) is dict:
            found += _symbolic(value.values())
    return found


def _shape(value: Any) -> Shape:
    shape: Shape | None = getattr(value, "shape", None)
    if shape is not None:
        return shape
    if isinstance(value, (tuple, list)) and all(is_size(size) for size in value):
        return value
    found = type(value).__name__
    if isinstance(value, (tuple, list)):
        found += " that holds something other than sizes"
    raise TypeError(f"expected a tensor, an array, a symbol or a shape, got {found}")


def _dtype(value: Any) -> Any:
    if not hasattr(value, "dtype"):
        raise TypeError(f"a {type(value).__name__} has no dtype to check")
    return value.dtype


def _rank(value: Any) -> int:
    return value if type(value) is int else len(_shape(value))


def _with_rank(value: Any) -> str:
    shape = "" if type(value) is int else f"shape {format_shape(_shape(value))} of "
    return f"{shape}rank {_rank(value)}"


def _several(values: Sequence[Any], names: Sequence[str] | None) -> Sequence[Any]:
    if len(values) < 2:
        raise TypeError("expected two or more values to compare, each as its own argument")
    if names is not None and (isinstance(names, str) or len(names) != len(values)):
        raise TypeError(f"names must be a list of {len(values)} names, one for each value")
    return values


def _labels(names: Sequence[str] | None, count: int) -> Sequence[str]:
    if names:
        return names
    texts = [] if torch.compiler.is_compiling() else describe_call("")[1]
    if len(texts) >= count:
        return texts[:count]
    return ["the value"] if count == 1 else [f"value {i + 1}" for i in range(count)]


def _label(name: str | None) -> str:
    return name or _labels(None, 1)[0]
