"""Finds the `torch.autograd.Function` that a symbol is passed to. Torch has no hook for it."""

from __future__ import annotations

import dis
import inspect
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch.autograd import Function

from ..shapes.callsite import is_library

# The code of `Function.apply`. From torch 2.14 it is written in C++, and so has no frame.
_APPLY = getattr(Function.apply, "__code__", None)


def by_forward(base: Any = Function) -> dict[Any, type]:
    """The subclasses of `base`, by the code of their `forward`."""
    found: dict[Any, type] = {}
    for subclass in base.__subclasses__():
        forward = inspect.unwrap(subclass.forward)
        found |= by_forward(subclass) | {getattr(forward, "__code__", None): subclass}
    return found


def applied_by(frame: FrameType) -> Any:
    """The `Function` whose `apply` this frame is in the middle of calling, or None."""
    if _APPLY is not None:
        return frame.f_locals["cls"] if frame.f_code is _APPLY else None
    if is_library(frame) and frame.f_code.co_name != "Sequential":  # which calls what it is given
        return None
    first, *attributes = _callee(frame.f_code, frame.f_lasti) or [""]
    value: Any = frame.f_locals.get(first, frame.f_globals.get(first))
    for name in attributes:
        if name == "apply" and _is_function(value):
            return value
        value = inspect.getattr_static(value, name, None)
    is_apply = inspect.isbuiltin(value) and value.__name__ == "apply"
    return value.__self__ if is_apply and _is_function(value.__self__) else None


def _is_function(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Function)


@lru_cache(maxsize=256)
def _callee(code: CodeType, offset: int) -> list[str]:
    """`["a", "b"]`, if the instruction at `offset` is the call in `a.b(...)`."""
    *before, call = (each for each in dis.get_instructions(code) if each.offset <= offset)
    parts = [each for each in before if _start(each) == _start(call)]
    calls = {each.positions for each in (*parts, call) if "CALL" in each.opname}
    if "CALL" not in call.opname or len(calls) > 1:
        return []
    return [str(each.argval) for each in parts if each.opname.startswith("LOAD_")]


def _start(instruction: dis.Instruction) -> Any:
    return instruction.positions and (instruction.positions[0], instruction.positions[2])
