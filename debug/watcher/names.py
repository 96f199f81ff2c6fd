"""Reads axis names from other libraries: einops's patterns, and jaxtyping's annotations."""

from __future__ import annotations

import ast
import functools
import itertools
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

from torch import Tensor

from ...ops.signature import Role
from ...shapes.callsite import Site
from .axes import Axes, Scope, longest, means_batch
from .source import Function, assignments, function_at, is_installed, text_of
from .stack import is_library, module_name, outward, variables
from .step import Step

Names = Sequence[str | None]

_ANY_NUMBER = "..."
_DTYPES = re.compile(r"(Shaped|Bool|Num|Real|Inexact|Complex|B?Float|U?Int(eger)?)\d*")


class Scopes:
    """The running functions that have named axes.

    A function's "batch" is whatever it treats as independent. To its caller that may be the frames
    of a video or the rows of a grid, so the name proves nothing once the function has returned.
    """

    def __init__(self) -> None:
        self._running: dict[tuple[int, CodeType], Scope] = {}  # a frame would hold its tensors

    def of(self, frame: FrameType) -> Scope:
        key = id(frame), frame.f_code
        if key not in self._running:
            self._running[key] = Scope(len([*outward(frame)]))
        return self._running[key]

    def end_all_but(self, frames: Iterable[FrameType]) -> None:
        if self._running:
            for key in self._running.keys() - {(id(each), each.f_code) for each in frames}:
                self._running.pop(key).ended = True


class EinopsCall(NamedTuple):
    """The tensors given to einops, and for each the names that make up each of its axes."""

    tensors: list[Tensor]
    sides: list[list[list[str]]]


def einops_call(frames: Iterable[FrameType]) -> EinopsCall | None:
    """The call of an einops function or layer that the innermost of `frames` is part of."""
    frames = itertools.dropwhile(lambda each: module_name(each).startswith("torch."), frames)
    inside = list(itertools.takewhile(lambda each: module_name(each).startswith("einops."), frames))
    if not inside:
        return None
    code, values = inside[-1].f_code, inside[-1].f_locals
    given = [values.get(name) for name in code.co_varnames[: code.co_argcount]]
    given += [*values.get("tensors_and_pattern", ()), getattr(values.get("self"), "pattern", None)]
    pattern = next((each for each in given if isinstance(each, str) and "->" in each), None)
    if pattern is None:
        return None
    terms = pattern.partition("->")[0].split(",")
    sides = [[g.strip("()").split() for g in re.findall(r"\(.*?\)|[^\s(]+", t)] for t in terms]
    return EinopsCall([each for each in given if isinstance(each, Tensor)], sides)


def einsum_name(step: Step, operand: int, position: int, letter: object) -> str:
    """What the program calls an axis of an einsum. einops passes torch other letters."""
    if call := einops_call(outward(step.frame)):
        tokens = [name for group in call.sides[operand] for name in group]
        names = _one_for_each_axis(tokens, step.tensors[operand].ndim)
        return (names[position] if names else None) or _ANY_NUMBER
    return str(letter)


def lend_einops_names(step: Step, scopes: Scopes) -> None:
    """Name the operands of einops's first torch call, and the axes that it splits them into."""
    call = einops_call(outward(step.frame))
    for tensor, groups in zip(*call, strict=False) if call else ():
        if any(tensor is each for each in step.tensors):
            scope = scopes.of(next(f for f in outward(step.frame) if not is_library(f)))
            axes = step.of(tensor).axes
            if groups and len(groups[0]) > 1 and axes[0].root.is_batch_by_letter:
                axes[0].root.batch_in = None  # "(b frames)" says that it is more than the batch
            _lend(axes, [g[0] if len(g) == 1 else "" for g in groups], scope)
            if step.op == "reshape" and any(len(group) > 1 for group in groups):
                _lend(step.result.axes, [name for g in groups for name in g if name != "1"], scope)


def _lend(axes: Axes, tokens: list[str], scope: Scope) -> None:
    # A pattern's letters are often generic, so they never overrule or repeat what is known.
    names = _one_for_each_axis(tokens, len(axes)) or ()
    for position, (axis, name) in enumerate(zip(axes, names, strict=False)):
        root, others = axis.root, [each.root for each in axes if each is not axis]
        if name and root.name is None and not any(each.name == name for each in others):
            root.name = name
        is_batch = name and name == root.name and means_batch(name, position)
        if is_batch and axis.role is Role.DATA and not any(each.batch for each in others):
            root.batch_in = longest(root.batch_in, scope)


def annotated(step: Step, scopes: Scopes) -> Iterator[tuple[Tensor, Names, Scope]]:
    """The operands that are arguments of a running function, with their jaxtyping names."""
    for frame in [*outward(step.frame)][::-1] if "jaxtyping" in sys.modules else ():
        for name, tokens, until in () if is_library(frame) else _annotations(frame):
            # Read even when too late: before Python 3.13, the last copy keeps tensors alive.
            value = variables(frame).get(name)
            for tensor in (each for each in step.tensors if each is value):
                if frame.f_lineno <= until and (names := _one_for_each_axis(tokens, tensor.ndim)):
                    yield tensor, names, scopes.of(frame)


def _one_for_each_axis(tokens: list[str], rank: int) -> Names | None:
    names = [each if each.isidentifier() and each[0] != "_" else None for each in tokens]
    if _ANY_NUMBER in tokens and rank >= len(tokens) - 1:
        at = tokens.index(_ANY_NUMBER)
        names[at : at + 1] = [None] * (rank - len(tokens) + 1)
    return names if len(names) == rank else None


def _annotations(frame: FrameType) -> list[tuple[str, list[str], int]]:
    """Each annotated parameter, its axes, and the last line at which it holds the argument."""
    found, code = [], frame.f_code
    for name, annotation, until in _parameters(code.co_filename, code):
        if text := _shape_text(annotation, frame.f_globals):
            tokens = [each.lstrip("#?").partition("=")[0] for each in text.split()]
            found.append((name, [_ANY_NUMBER if t[:1] == "*" else t for t in tokens], until))
    return found


@functools.lru_cache(maxsize=4096)
def _parameters(file: str, code: CodeType) -> list[tuple[str, ast.expr, int]]:
    # A frame does not lead to its function, so the annotations are read from the source.
    if is_installed(file) and "jaxtyping" not in text_of(file):
        return []
    function = function_at(Site(file, code.co_firstlineno))
    if function is None or function.name != code.co_name:
        return []
    given = (*function.args.posonlyargs, *function.args.args, *function.args.kwonlyargs)
    return [(a.arg, a.annotation, _reassigned(function, a.arg)) for a in given if a.annotation]


def _reassigned(function: Function, name: str) -> int:
    """The last line before a parameter may be given another value."""
    for statement in function.body:
        if assignments(statement, name):
            is_block = hasattr(statement, "body")
            return statement.lineno if is_block else statement.end_lineno or statement.lineno
    return sys.maxsize


def _shape_text(annotation: ast.expr, scope: dict[str, Any]) -> str | None:
    """The string in `Float[Tensor, "b t d"]`, which may be optional or behind an alias."""
    match annotation:
        case ast.Subscript(
            ast.Name(dtype) | ast.Attribute(attr=dtype), ast.Tuple([_, ast.Constant(str(text))])
        ) if _DTYPES.fullmatch(dtype):
            return text
        case ast.Subscript(ast.Name("Optional"), inner) | ast.BinOp(inner, _, ast.Constant(None)):
            return _shape_text(inner, scope)
        case ast.Name(alias):
            return getattr(scope.get(alias), "dim_str", None)
    return None
