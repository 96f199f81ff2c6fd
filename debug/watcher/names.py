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

from ...shapes.callsite import Site
from .axes import Axes
from .source import Function, assignments, function_at, is_installed, text_of
from .stack import is_library, module_name, outward
from .step import Step

Names = Sequence[str | None]

_ANY_NUMBER = "..."
_DTYPES = re.compile(r"(Shaped|Bool|Num|Real|Inexact|Complex|B?Float|U?Int(eger)?)\d*")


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


def lend_einops_names(step: Step) -> None:
    """Name the operands of einops's first torch call, and the axes that it splits them into."""
    call = einops_call(outward(step.frame))
    for tensor, groups in zip(*call, strict=False) if call else ():
        if any(tensor is each for each in step.tensors):
            _lend(step.of(tensor).axes, [group[0] if len(group) == 1 else "" for group in groups])
            if step.op == "reshape" and any(len(group) > 1 for group in groups):
                _lend(step.result.axes, [name for g in groups for name in g if name != "1"])


def _lend(axes: Axes, tokens: list[str]) -> None:
    # A pattern's letters are often generic, so they never overrule or repeat what is known.
    names = _one_for_each_axis(tokens, len(axes)) or ()
    for position, (axis, name) in enumerate(zip(axes, names, strict=False)):
        if name and not any(each.root.name == name for each in axes):
            axis.lend_name(name, position, may_be_batch=not any(a.root.batch for a in axes))


def annotated(step: Step) -> Iterator[tuple[Tensor, Names]]:
    """The operands that are arguments of a running function, with their jaxtyping names."""
    for frame in outward(step.frame) if "jaxtyping" in sys.modules else ():
        for name, tokens, until in () if is_library(frame) else _annotations(frame):
            value = frame.f_locals.get(name) if frame.f_lineno <= until else None
            for tensor in (each for each in step.tensors if each is value):
                if names := _one_for_each_axis(tokens, tensor.ndim):
                    yield tensor, names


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
