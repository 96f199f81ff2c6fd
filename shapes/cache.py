"""Lets `assert_shape` answer at once for a pattern and a shape that have matched before."""

from __future__ import annotations

import functools
from typing import Any, cast

from torch import Tensor
from torch.compiler import is_dynamo_compiling

from .axis_names import listeners
from .compiler import Function
from .matching import Sizes

_CACHE_SIZE = 4096


def remembering(assertion: Function) -> Function:
    """Cache the sizes that `assertion(x, pattern)` returns, for plain tensors and text patterns."""
    passed: dict[Any, Sizes] = {}

    @functools.wraps(assertion)
    def check(x: Any, pattern: Any, *, caller: str | None = None, name: str | None = None) -> Any:
        if is_dynamo_compiling() or type(x) is not Tensor or type(pattern) is not str or listeners:
            return assertion(x, pattern, caller=caller, name=name)
        key = (pattern, x.shape, x.dtype)
        try:
            return passed[key].copy()
        except (KeyError, TypeError) as miss:
            hashable = isinstance(miss, KeyError)  # a tracer's sizes are not
        sizes = assertion(x, pattern, caller=caller, name=name)
        if len(passed) >= _CACHE_SIZE:
            passed.clear()
        if hashable:
            passed[key] = sizes.copy()
        return sizes

    return cast(Function, check)
