"""Accommodations for `torch.compile`, made without importing it."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

OLD_COMPILER = torch.__version__ < "2.13"


def constant(function: Function) -> Function:
    """Have the compiler call `function` while it traces, and keep only the result.

    This is `torch.compiler.assume_constant_result`, which takes two seconds to import.
    """
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant
def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which torch 2.11 takes for true whenever it compiles."""
    return torch.compiler.is_exporting()


def with_own_code(function: Function, name: str) -> Function:
    """Copy `function` onto a new code object.

    The compiler keeps its cache on code objects and gives up after eight entries, so a wrapper or
    method that many things share would stop compiling at the ninth.
    """
    code = function.__code__.replace(co_name=name)
    copy = FunctionType(
        code, function.__globals__, name, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__, copy.__doc__ = function.__kwdefaults__, function.__doc__
    return cast(Function, copy)
