"""Turns a tree of calls into the rows of a summary, counting each parameter once."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn

from ...graph.model import weight_owners
from ...graph.submodules.container import Container
from ...graph.wrap import Wrap
from ...ops.table import operation_name
from ...shapes.dims import Size
from ...shapes.spec import Spec
from .calls import Call


@dataclass(frozen=True)
class Row:
    """One line of a summary. Its counts include those of the deeper rows that follow it.

    Attributes:
        name: The module's path in the model, or the name of an input or operation.
        kind: The module's class and options.
        depth: 0 for the model's own layers, 1 for theirs, and so on.
        outputs: The tensors that it returned.
        parameters: How many it holds that no earlier row does.
        multiply_adds: A formula if it depends on named sizes; None if it could not be counted.
        marks: Any of `tied`, `frozen`, `partly frozen`, `not called` and `failed`.
    """

    name: str
    kind: str
    depth: int
    outputs: tuple[Spec, ...] = ()
    parameters: int = 0
    multiply_adds: Size | None = 0
    marks: tuple[str, ...] = ()


def rows_of(root: Call) -> list[Row]:
    """A row for each call below `root`, or for `root` itself if it calls no other module."""
    lister = _Lister(root)
    return list(lister.rows_below(root, 0) if root.children else lister.rows(root, 0))


def total_cost(call: Call) -> Size | None:
    costs = [part.multiply_adds for part in call.walk()]
    return None if None in costs else sum(costs)


def kind_of(module: nn.Module) -> str:
    """A module's class and options, as `Dense(10)`. For a `Wrap`, those of the module inside."""
    module = module.module if isinstance(module, Wrap) else module
    options = " ".join(module.extra_repr().split())
    return f"{module._get_name()}({options})" if options else module._get_name()


class _Lister:
    def __init__(self, root: Call) -> None:
        self.paths = {id(module): path or "model" for path, module in root.target.named_modules()}
        self.called = {id(call.target) for call in root.walk()}
        self.read = weight_owners(root.target)
        self.counted: set[int] = set()

    def rows(self, call: Call, depth: int) -> Iterator[Row]:
        outputs, cost = tuple(call.outputs or ()), total_cost(call)
        if not isinstance(call.target, nn.Module):
            yield Row(operation_name(call.target), "", depth, outputs, 0, cost)
            return
        is_culprit = call.outputs is None and all(c.outputs is not None for c in call.children)
        count, marks = self._parameters(call.target)
        name = self.paths.get(id(call.target), "")
        marks += ("failed",) * is_culprit
        yield Row(name, kind_of(call.target), depth, outputs, count, cost, marks)
        yield from self.rows_below(call, depth + 1)
        self.counted.update(map(id, call.target.parameters()))

    def rows_below(self, call: Call, depth: int) -> Iterator[Row]:
        if isinstance(call.target, Wrap) and len(call.children) == 1:
            call = call.children[0]
        self.counted.update(map(id, call.target.parameters(recurse=False)))
        for child in call.children:
            yield from self.rows(child, depth)
        if call.outputs is not None:
            yield from self._uncalled(call.target, depth, shown=bool(call.children))

    def _uncalled(self, parent: nn.Module, depth: int, shown: bool) -> Iterator[Row]:
        """Account for the weights of submodules that never ran, or whose parent uses them."""
        for module in parent.children():
            if id(module) in self.called:
                continue
            is_used = isinstance(module, Container) and not self.read.isdisjoint(module.modules())
            has_calls = any(id(part) in self.called for part in module.modules())
            if has_calls:
                yield from self._uncalled(module, depth, shown)
                if not isinstance(module, Container):
                    continue
            count, marks = self._parameters(module, recurse=not has_calls)
            self.counted.update(map(id, module.parameters()))
            if count and shown:
                name = self.paths.get(id(module), "")
                is_container = isinstance(module, nn.ParameterList | nn.ParameterDict)
                marks += () if is_container or is_used or has_calls else ("not called",)
                yield Row(name, kind_of(module), depth, (), count, 0, marks)

    def _parameters(self, module: nn.Module, recurse: bool = True) -> tuple[int, tuple[str, ...]]:
        held = list(module.parameters(recurse))
        fresh = [parameter for parameter in held if id(parameter) not in self.counted]
        frozen = [parameter for parameter in held if not parameter.requires_grad]
        marks = ("tied",) * (len(fresh) < len(held))
        if frozen:
            marks += ("frozen" if len(frozen) == len(held) else "partly frozen",)
        return sum(parameter.numel() for parameter in fresh), marks
