"""The tree of calls that a module makes, and how hooks record it from a run on tensors."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import nn

from ...functional.trees.leaves import tensors_in
from ...ops.table import multiply_adds
from ...shapes.spec import Spec
from ..observer import Observer, TorchCall, submodule_calls


@dataclass(eq=False)
class Call:
    """One call of a module, or of an operation that is a step of a model."""

    target: Any
    outputs: list[Spec] | None = None  # None until it has returned
    multiply_adds: Any = 0  # its children's are not included; None if they could not be counted
    children: list[Call] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)  # such as "seq = 96", if specialized

    def walk(self) -> Iterator[Call]:
        yield self
        for child in self.children:
            yield from child.walk()


def specs_in(tree: Any) -> list[Spec]:
    """The shape and dtype of each tensor or symbol in a container."""
    return [Spec(x.shape, x.dtype) for x in tensors_in(tree)]


@contextmanager
def recording(stack: list[Call]) -> Iterator[None]:
    """Record submodule calls under `stack[0]`, each with the cost of its own operations."""

    def count(call: TorchCall, result: Any, error: Exception | None) -> None:
        stack[-1].multiply_adds += multiply_adds(call.function, call.args, call.kwargs, result)

    def enter(module: nn.Module, arguments: object) -> None:
        stack[-1].children.append(Call(module))
        stack.append(stack[-1].children[-1])

    def leave(result: Any) -> None:
        call = stack.pop()
        call.outputs = None if result is None and sys.exception() else specs_in(result)

    with (
        submodule_calls(stack[0].target, enter, leave),
        Observer(lambda call: partial(count, call)),
    ):
        yield
    for call in stack[0].walk():
        if call is not stack[0] and call.outputs is None:
            call.outputs = []  # it raised, and its caller went on
