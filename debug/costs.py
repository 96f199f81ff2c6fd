"""Counts the multiply-adds of matrix products, convolutions, attention and recurrent layers.

Each rule takes an operation's first output and then its arguments. It reads only shapes, so it
serves tensors, fake tensors and symbols alike.
"""

from __future__ import annotations

import math
import string
from collections.abc import Callable
from typing import Any

from ..functional.containers import deep_flatten
from ..graph.naming import operation_name
from ..graph.rules.table import is_torchs

Rule = Callable[..., Any]

_RULES: dict[str, Rule] = {}


def multiply_adds(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Any:
    """The cost of one call to a function of torch's or Ranvier's. Most cost nothing."""
    rule = _RULES.get(operation_name(function))
    if rule is None or not (is_torchs(function) or hasattr(function, "shape_rule")):
        return 0
    output = next(iter(deep_flatten(result)[0].values()))
    return rule(output, *args, **kwargs) if hasattr(output, "shape") else 0


def _counts(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _size(x: Any, axes: slice = slice(None)) -> Any:
    return math.prod(x.shape[axes])


def _operands(args: tuple[Any, ...], kwargs: dict[str, Any], *names: str) -> list[Any]:
    """The leading arguments, however they were passed. `a|b` is one that has two names."""
    by_keyword = names[len(args) :]
    found = [next(kwargs[n] for n in name.split("|") if n in kwargs) for name in by_keyword]
    return [*args[: len(names)], *found]


@_counts("matmul mm bmm mv dot inner linear dense")
def _product(output: Any, /, *args: Any, **kwargs: Any) -> Any:
    (left,) = _operands(args, kwargs, "input|x")
    return _size(output) * _size(left, slice(-1, None))


@_counts("rmatmul")
def _reflected_product(output: Any, right: Any, left: Any, /) -> Any:
    return _product(output, left)


@_counts("addmm addmv baddbmm")
def _product_and_sum(output: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _product(output, _operands(args, kwargs, "input", "mat1|mat|batch1")[1])


@_counts("bilinear")
def _bilinear(output: Any, /, *args: Any, **kwargs: Any) -> Any:
    weight = _operands(args, kwargs, "input1|x1", "input2|x2", "weight")[2]
    return _size(output) * _size(weight, slice(1, None))


@_counts("tensordot")
def _tensordot(output: Any, /, a: Any, b: Any, dims: Any = 2, **_: Any) -> Any:
    contracted = (a.ndim + b.ndim - output.ndim) // 2
    axes = dims[0] if isinstance(dims, tuple | list) else range(-contracted, 0)
    return _size(output) * math.prod(a.shape[axis] for axis in axes)


@_counts("einsum")
def _einsum(output: Any, equation: Any, /, *operands: Any) -> Any:
    """Contracts from left to right, keeping only the indices that are still needed."""
    if not isinstance(equation, str):
        return 0
    if len(operands) == 1 and isinstance(operands[0], tuple | list):
        operands = tuple(operands[0])
    left, arrow, kept = equation.replace(" ", "").partition("->")
    if not arrow:
        kept = "..." + "".join(c for c in left if c.isalpha() and left.count(c) == 1)
    # Digits stand for the axes under an ellipsis, counted from the right.
    terms = [
        term.replace("...", string.digits[: x.ndim - len(term) + 3][::-1])
        for term, x in zip(left.split(","), operands, strict=True)
    ]
    sizes: dict[str, Any] = {}
    for term, x in zip(terms, operands, strict=True):
        sizes |= {c: n for c, n in zip(term, x.shape, strict=True) if c not in sizes or n != 1}
    total, held = 0, set(terms[0])
    for index, term in enumerate(terms[1:], start=1):
        needed = set(kept.replace("...", string.digits) + "".join(terms[index + 1 :]))
        summed = held.intersection(term) - needed
        held = held.union(term) & needed
        if summed:
            total += math.prod(sizes[c] for c in sorted(held | summed))
    return total


@_counts("conv conv1d conv2d conv3d")
def _convolution(output: Any, /, *args: Any, **kwargs: Any) -> Any:
    _, weight = _operands(args, kwargs, "input|x", "weight")
    return _size(output) * _size(weight, slice(1, None))


@_counts("conv_transpose conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(output: Any, /, *args: Any, **kwargs: Any) -> Any:
    x, weight = _operands(args, kwargs, "input|x", "weight")
    return _size(x) * _size(weight, slice(1, None))


@_counts("scaled_dot_product_attention attention")
def _attention(output: Any, /, *args: Any, **kwargs: Any) -> Any:
    query, key = _operands(args, kwargs, "query|q", "key|k")
    return _size(output, slice(-1)) * key.shape[-2] * (query.shape[-1] + output.shape[-1])


@_counts("multi_head_attention_forward")
def _projected_attention(
    output: Any, query: Any, key: Any, value: Any, /, *_: Any, **__: Any
) -> Any:
    projections = (2 * _size(query) + _size(key) + _size(value)) * query.shape[-1]
    return projections + 2 * _size(query) * key.shape[0]


@_counts("rnn_cell rnn_tanh_cell rnn_relu_cell gru_cell lstm_cell conv_lstm_cell conv_lstm rnn")
def _cell(output: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Both weights are applied once at each position, of a sequence or of an image."""
    x, _, w_ih, w_hh = _operands(
        args, kwargs, "input|x", "hx|state", "w_ih|weight_ih", "w_hh|weight_hh"
    )
    return _size(x) // w_ih.shape[1] * (_size(w_ih) + _size(w_hh))


@_counts("lstm gru rnn_tanh rnn_relu")
def _recurrence(output: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's kernels take every layer's weights in one list, and Ranvier's take a cell's."""
    if len(args) < 9:
        return _cell(output, *args, **kwargs)
    weights = args[2] if isinstance(args[3], bool) else args[3]  # if packed, x is two arguments
    return _size(args[0], slice(-1)) * sum(_size(w) for w in weights if w.ndim == 2)
