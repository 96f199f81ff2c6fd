"""Helpers for code that `torch.compile` traces. They do not import the compiler."""

from types import FunctionType
from typing import cast

import torch

from .torch_internals import Function as Function, constant as constant

OLD_COMPILER = torch.__version__ < "2.13"


@constant
def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, without torch 2.11's bug of being True under compile."""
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
