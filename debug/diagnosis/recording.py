"""Records the torch calls of a run, and which of them fed which."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ...functional.trees.leaves import leaves_of, tensors_in
from ...functional.trees.nodes import Path
from ...graph.steps import Step
from ...ops.table import operator_for, plain_name
from ...shapes.callsite import Site
from ...shapes.torch_internals import are_transforms_active
from ..observer import Observer, TorchCall, submodule_calls
from ..watcher.stack import is_library, outward, user_place
from .comparison import Shape
from .probe import Probe, Tensors, is_dense, tensors_by_path


@dataclass(eq=False)
class Operation:
    """A torch call, with one of the tensors that it returned.

    Attributes:
        key: Is the same for this call in another run of the module.
        family: That of its entry in the operator table, if it has one.
        operands: The shapes of the tensors that it was given.
        integers: The integers among its arguments, such as the sizes given to `view`.
        dim: Its `dim` argument, if it has one.
        parents: The operations that made its operands.
        shape: The result's, or None if it raised.
        next_module: The next module to be called by the one that this ran in.
    """

    key: Hashable
    time: int
    name: str
    family: str
    place: Site
    module: nn.Module
    operands: list[Shape]
    integers: Shape
    dim: Any
    parents: list[Operation] = field(repr=False)
    shape: Shape | None = None
    is_float: bool = False
    next_module: nn.Module | None = None


# Is given each operation, its result, and whether the result has memory of its own.
Inspector = Callable[[Operation, Tensor, bool], None]


class Recording:
    """One run. It holds no tensor but the outputs; `inspect` sees the others as they are made.

    Attributes:
        makers: The operation that made each output.
        error: The first line of what the module raised, if it did.
        failed: The torch call that raised it, if one did.
    """

    def __init__(self, probe: Probe, inputs: Tensors, inspect: Inspector | None = None) -> None:
        self.operations: dict[Hashable, Operation] = {}
        self.outputs: Tensors = {}
        self.makers: dict[Path, Operation] = {}
        self.error: str | None = None
        self.failed: Operation | None = None
        self._inspect = inspect
        self._counts: Counter[Hashable] = Counter()
        self._made_by = WeakIdKeyDictionary()
        self._raised: tuple[Exception, Operation] | None = None
        # Each running module, and its operations since it last called another.
        self._stack: list[tuple[nn.Module, list[Operation]]] = [(probe.module, [])]
        try:
            outputs = tensors_by_path(probe.call(inputs, self._observing(probe.module)))
        except Exception as error:
            self.error = headline(error)
            self.failed = self._raised[1] if self._raised and self._raised[0] is error else None
        else:
            self.outputs = {path: x.clone() for path, x in outputs.items() if is_dense(x)}
            self.makers = {p: made[-1] for p, x in outputs.items() if (made := self._sources(x))}
        self._raised = self._inspect = None

    def shape_of(self, operation: Operation) -> Shape | None:
        """The shape that an operation of another run gave in this one."""
        same = self.operations.get(operation.key)
        return same.shape if same else None

    @contextmanager
    def _observing(self, root: nn.Module) -> Iterator[None]:
        calls = submodule_calls(root, self._enter, lambda _: self._stack.pop())
        with calls, Observer(self._before):
            yield

    def _enter(self, module: nn.Module, _: Any) -> None:
        waiting = self._stack[-1][1]
        while waiting:
            waiting.pop().next_module = module
        self._stack.append((module, []))

    def _before(self, call: TorchCall) -> Callable[[Any, Exception | None], None] | None:
        if are_transforms_active():  # under `vmap`, a tensor's values cannot be read
            return None
        operands = [x for x in tensors_in(call.args, call.kwargs) if is_dense(x)]
        return partial(self._after, call, operands, [tuple(x.shape) for x in operands])

    def _after(
        self,
        call: TorchCall,
        operands: list[Tensor],
        shapes: list[Shape],
        result: Any,
        error: Exception | None,
    ) -> None:
        name = plain_name(call.function)
        results = operands[:1] if name == "setitem" else list(filter(is_dense, tensors_in(result)))
        if not results and error is None:
            return
        (module, waiting), place = self._stack[-1], _place(call.frame)
        operator = operator_for(call.function, call.args, call.kwargs)
        line = id(module), place, name
        self._counts[line] += 1
        arguments = [[*x] if isinstance(x, tuple) else x for x in call.args]  # opens a torch.Size
        make = partial(
            Operation,
            name=name,
            family=operator.family if operator else "",
            place=place,
            module=module,
            operands=shapes,
            integers=tuple(x for x in leaves_of(arguments) if type(x) is int),
            dim=operator.bind(call.args, call.kwargs).get("dim") if operator else None,
            parents=list(dict.fromkeys(each for x in operands for each in self._sources(x))),
        )
        key = line, self._counts[line]
        if error is not None:
            self._raised = error, make((key, 0), len(self.operations))
        called = getattr(call.function, "__name__", "")
        in_place = called in ("__setitem__", f"{name}_", f"__i{name}__")
        for i, x in enumerate(results if error is None else ()):
            operation = self.operations[key, i] = self._made_by[x] = make(
                (key, i), len(self.operations)
            )
            operation.shape, operation.is_float = tuple(x.shape), x.is_floating_point()
            waiting.append(operation)
            if in_place and x._base is not None:  # the tensor that it is a view of has changed too
                operation.parents = [*operation.parents, *self._sources(x._base)]
                self._made_by[x._base] = operation
            if self._inspect:
                memory = {each.untyped_storage().data_ptr() for each in operands}
                self._inspect(operation, x, x.untyped_storage().data_ptr() not in memory)

    def _sources(self, x: Tensor) -> list[Operation]:
        return [self._made_by[x]] if x in self._made_by else []


def _place(frame: FrameType) -> Site:
    """The user's line. For a step of a `Model`, that is the line that composed it."""
    for each in outward(frame):
        if not is_library(each):
            break
        if each.f_globals.get("__name__") == Step.__module__ and "step" in each.f_locals:
            site: Site = each.f_locals["step"].site
            return site
    return user_place(frame)


def headline(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]
