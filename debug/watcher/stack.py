"""Reads the user's line and the running modules from the call stack.

Module hooks would tell the same, but they switch off fast paths and so change results.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from torch import nn

from ...shapes.callsite import Site
from ...shapes.torch_internals import DISPATCHING_MODULES

_LIBRARIES = frozenset({"torch", "ranvier", "einops", "jaxtyping", "typeguard", "contextlib"})


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """`frame` and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def module_name(frame: FrameType) -> str:
    """The Python module whose code `frame` runs."""
    return str(frame.f_globals.get("__name__"))


def is_library(frame: FrameType) -> bool:
    """Whether `frame` runs code that the user calls, rather than code they wrote."""
    generated = frame.f_code.co_filename.startswith("<eval_with_key>")
    return generated or module_name(frame).partition(".")[0] in _LIBRARIES


def user_place(frame: FrameType) -> Site:
    """The innermost line outside torch and Ranvier."""
    while frame.f_back is not None and is_library(frame):
        frame = frame.f_back
    return Site(frame.f_code.co_filename, frame.f_lineno)


def is_at_a_breakpoint() -> bool:
    """Whether the running code was typed at pdb's prompt."""
    frames = outward(sys._getframe())
    return any(f.f_code.co_name == "interaction" and module_name(f) == "pdb" for f in frames)


def variables(frame: FrameType) -> Mapping[str, Any]:
    """A frame's variables, or none if reading them could change the program.

    Before Python 3.13, reading them overwrites the dictionary that `locals()` and pdb both use.
    """
    is_shared = "locals" in frame.f_code.co_names or (frame.f_trace and is_at_a_breakpoint())
    return {} if is_shared else frame.f_locals


def swaps_tensors(frame: FrameType) -> bool:
    """Whether the calling function uses `swap_tensors`, which refuses weakly referenced tensors."""
    while frame.f_back is not None and frame.f_globals.get("__name__") in DISPATCHING_MODULES:
        frame = frame.f_back
    return "swap_tensors" in frame.f_code.co_names


def updates_weights(frame: FrameType) -> bool:
    """Whether `frame` is inside an optimizer, whose many calls need no checking."""
    return module_name(frame).startswith(("torch.optim.", "ranvier.optimizers."))


def running_modules(frames: Iterable[FrameType]) -> Iterator[nn.Module]:
    """The modules whose `forward` is among `frames`."""
    for frame in frames:
        if frame.f_code.co_name == "forward":
            # A kernel's `forward` holds its `layer`, and may call that of a copy.
            module = variables(frame).get("layer" if _is_kernel(frame) else "self")
            if isinstance(module, nn.Module) and not _is_kernel(frame.f_back, "composites"):
                yield module


def _is_kernel(frame: FrameType | None, file: str = "") -> bool:
    return frame is not None and module_name(frame).startswith(f"ranvier.runtime.{file}")


def module_path(frames: Iterable[FrameType]) -> str | None:
    """Name the innermost running module, as in `encoder.head (Linear)`."""
    modules = list(running_modules(frames))
    if not modules:
        return None
    inner, kind = modules[0], type(modules[0]).__name__
    paths = (
        path for root in reversed(modules) for path, each in root.named_modules() if each is inner
    )
    path = next(paths, "")
    return f"{path} ({kind})" if path else kind
