"""Finds the user's line, and the text of the arguments written there."""

from __future__ import annotations

import ast
import itertools
import linecache
import os
import sys
from types import FrameType
from typing import NamedTuple

_LIBRARIES = ("ranvier", "torch", "einops", "contextlib")


class Site(NamedTuple):
    """A line of the user's program."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def is_library(frame: FrameType) -> bool:
    """Whether `frame` runs Ranvier's code or torch's."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES


def user_frame() -> FrameType:
    """The innermost frame on the stack that is outside Ranvier and torch."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_library(frame):
        frame = frame.f_back
    return frame


def user_site() -> Site:
    frame = user_frame()
    return Site(frame.f_code.co_filename, frame.f_lineno)


def position_of(frame: FrameType) -> tuple[tuple[int, int], tuple[int, int]]:
    """The line and column at which the expression that `frame` is evaluating starts and ends."""
    positions = itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None)
    first, last, start, stop = (place or 0 for place in next(positions))
    return (first, start), (last, stop)


def describe_call(function: str) -> tuple[str, list[str]]:
    """The name of the caller of the assertion `function`, and its positional arguments' source.

    The list is empty when there is no source, or when arguments were unpacked.
    """
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame = frame.f_back
    caller = frame.f_code.co_qualname.rpartition("<locals>.")[2]
    return function if caller.startswith("<") else caller, _argument_texts(frame)


def _argument_texts(frame: FrameType) -> list[str]:
    (first, start), (last, stop) = position_of(frame)
    source = linecache.getlines(frame.f_code.co_filename, frame.f_globals)[first - 1 : last]
    if not source:
        return []
    lines = [line.encode() for line in source]  # columns count bytes
    lines[-1] = lines[-1][:stop]
    lines[0] = lines[0][start:]
    try:
        call = ast.parse(b"(" + b"".join(lines) + b")", mode="eval").body
    except (SyntaxError, ValueError):
        return []
    if not isinstance(call, ast.Call) or any(isinstance(arg, ast.Starred) for arg in call.args):
        return []
    return [ast.unparse(arg) for arg in call.args]
