"""The tree of calls that a module makes, and how hooks record it from a run on tensors."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..functional.containers import deep_flatten
from ..shapes.spec import Spec
from .costs import multiply_adds


@dataclass(eq=False)
class Call:
    """One call of a module, or of an operation that is a step of a model."""

    target: Any
    outputs: list[Spec] | None = None  # None until it has returned
    multiply_adds: Any = 0  # its children's are not included; None if they could not be counted
    children: list[Call] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)  # named sizes that its code has fixed

    def walk(self) -> Iterator[Call]:
        yield self
        for child in self.children:
            yield from child.walk()


def specs_in(tree: Any) -> list[Spec]:
    """The shape and dtype of each tensor or symbol in a container."""
    leaves = deep_flatten(tree)[0].values()
    return [Spec(x.shape, x.dtype) for x in leaves if isinstance(x, Spec | torch.Tensor)]


class Recorder(TorchFunctionMode):
    """Adds the submodules that run to `root`, and each operation's cost to the innermost."""

    def __init__(self, root: Call) -> None:
        super().__init__()
        self.stack = [root]
        self._thread = threading.get_ident()

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs or {})
        self.stack[-1].multiply_adds += multiply_adds(func, args, kwargs or {}, result)
        return result

    @contextmanager
    def recording(self) -> Iterator[None]:
        with ExitStack() as hooks, self:
            for module in list(self.stack[0].target.modules())[1:]:
                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    hooks.enter_context(module.register_forward_pre_hook(self._enter, prepend=True))
                    hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, module: nn.Module, args: object) -> None:
        if threading.get_ident() == self._thread:
            call = Call(module)
            self.stack[-1].children.append(call)
            self.stack.append(call)

    def _leave(self, module: nn.Module, args: object, result: Any) -> None:
        if threading.get_ident() == self._thread:
            while (call := self.stack.pop()).target is not module:
                call.outputs = []  # it raised, and its caller went on
            call.outputs = specs_in(result)
