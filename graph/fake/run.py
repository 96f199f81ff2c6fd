"""Runs code once on fake tensors, which have shapes and dtypes but no memory."""

from __future__ import annotations

import logging
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.overrides import TorchFunctionMode

from ...functional.trees.containers import deep_new
from ...functional.trees.leaves import leaves_of
from ...ops.table import is_torchs, operation_name
from ...shapes.dims import Dim, evaluate
from ...shapes.errors import ShapeError, format_shape
from ...shapes.expressions import Expression
from ...shapes.requirements import collecting, note
from ...shapes.spec import Spec
from ...shapes.symbolic import Symbolic
from ..layer import Layer, describe, tracing
from ..module_state import restoring
from ..symbol import Node, Symbol, composing
from .kernels import REPLACEMENTS
from .sizes import FakeSizes, NoFormulaError

_NEEDS_VALUES = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)


class TracedCall(NamedTuple):
    """`body(*args, **kwargs)`, with symbols for tensors. `module` holds the weights it uses."""

    body: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    module: nn.Module | None = None


class FakeRun(TorchFunctionMode):
    """Makes `call` at the example sizes, and keeps its `result` or its `error`.

    As a `TorchFunctionMode`, it swaps each real tensor for a fake one, so no real tensor changes.
    """

    def __init__(self, call: TracedCall, examples: dict[str, int], symbolic: bool = True) -> None:
        super().__init__()
        self.sizes = FakeSizes(examples, symbolic)
        self.error: Exception | None = None
        self._module, self._given = call.module, (call.args, call.kwargs)
        self._origins: dict[int, tuple[torch.Tensor, Symbol]] = {}
        self._scalars: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}

        calls = composing.stack[-1].inner if composing.stack else []
        count = len(calls)
        modules = [] if call.module is None else list(call.module.modules())
        for module in modules:
            if any(map(nn.parameter.is_lazy, module.parameters(recurse=False))):
                name = type(module).__name__
                raise TypeError(f"{name} has lazy parameters; run it on data first")
        traced = [m for m in modules if m is call.module or not isinstance(m, Layer)]
        with collecting() as needed, restoring(traced), _delegating(self._call_layer):
            mode = FakeTensorMode(shape_env=self.sizes.env, allow_non_fake_inputs=True)
            try:
                with _quiet_eager(), enable_python_dispatcher(), mode, self:
                    args, kwargs = deep_new(self._given, self._to_fake)
                    self.result = call.body(*args, **kwargs)
            except Exception as error:
                self.error = error
        if self.error is None and symbolic:
            for requirement in needed:
                note(requirement)
        else:
            del calls[count:]

    def spec(self, leaf: Any) -> Any:
        """A `Spec` for a tensor of this run, and a named size for one of its symbolic integers."""
        if isinstance(leaf, torch.Tensor):
            return Spec(map(self.sizes.from_torch, leaf.shape), leaf.dtype)
        return self.sizes.from_torch(leaf)

    def specs(self) -> Any:
        return deep_new(self.result, self.spec)

    def explained_error(self) -> Exception | None:
        """The error, restated with the axes' names and the submodule that raised it."""
        error = self.error
        if isinstance(error, _NEEDS_VALUES):
            return NoFormulaError("depends on its input's values, so it cannot be traced")
        about_shapes = (RuntimeError, ValueError, IndexError, AssertionError)
        if isinstance(error, ShapeError) or not isinstance(error, about_shapes):
            return error
        given = [format_shape(v.shape) for v in leaves_of(self._given) if isinstance(v, Spec)]
        restated = ShapeError(f"cannot take {' and '.join(given)}: {self.sizes.reworded(error)}")
        if place := _failed_submodule(error, self._module):
            restated.within(None, place).__cause__ = error
        if tried := ", ".join(f"{name}={size}" for name, size in self.sizes.examples.items()):
            restated.within(None, f"traced with {tried}")
        return restated

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = deep_new((args, kwargs or {}), self._to_fake)
        if (
            func is torch.Tensor.__bool__
            and args[0].constant is None
            and _is_torch_nn(sys._getframe(1))
        ):
            return False  # as when a transformer asks whether its mask is the causal one
        replacement = REPLACEMENTS.get(operation_name(func)) if is_torchs(func) else None
        result = NotImplemented if replacement is None else replacement(*args, **kwargs)
        return func(*args, **kwargs) if result is NotImplemented else result

    def _to_fake(self, leaf: Any) -> Any:
        if isinstance(leaf, Dim):
            return self.sizes.to_torch(leaf)
        if isinstance(leaf, Expression):
            return evaluate(leaf, self.sizes.examples)
        if isinstance(leaf, slice):
            return slice(*map(self._to_fake, (leaf.start, leaf.stop, leaf.step)))
        if isinstance(leaf, FakeTensor) or not isinstance(leaf, Spec | torch.Tensor):
            return leaf
        with torch._C.DisableTorchFunction():
            if isinstance(leaf, torch.Tensor) and leaf.ndim == 0 and not leaf.is_meta:
                return self._scalar(leaf)
            fake = torch.empty([self.sizes.to_torch(size) for size in leaf.shape], dtype=leaf.dtype)
        if isinstance(leaf, Symbol):
            self._origins[id(fake)] = fake, leaf
        return fake

    def _scalar(self, real: torch.Tensor) -> torch.Tensor:
        """A fake scalar that keeps its value for the whole run, since code may branch on it."""
        if id(real) not in self._scalars:
            with unset_fake_temporarily():
                value = real.item()
            self._scalars[id(real)] = real, torch.tensor(value, dtype=real.dtype)
        return self._scalars[id(real)][1]

    def _call_layer(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call a Ranvier layer on symbols, so that it declares its weights and checks shapes."""
        with torch._C.DisableTorchFunction(), unset_fake_temporarily(), _delegating(None):
            result = Symbolic.record(layer, *deep_new((args, kwargs), self._to_symbol))
        return deep_new(result, self._to_fake)

    def _to_symbol(self, leaf: Any) -> Any:
        spec = self.spec(leaf)
        if not isinstance(spec, Spec):
            return spec
        known = self._origins.get(id(leaf))
        if known is not None and known[1].shape == spec.shape:
            return known[1]
        return Symbol(spec, Node(None, (), {}, composing.stack[-1].site))


def _is_torch_nn(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("torch.nn.modules."))


def _failed_submodule(error: Exception, module: nn.Module | None) -> str | None:
    """Name the innermost submodule whose forward was running when `error` was raised."""
    paths = {} if module is None else {id(m): path for path, m in module.named_modules() if path}
    running = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    places = (f"in {paths[id(m)]}, {describe(m)}" for m in reversed(running) if id(m) in paths)
    return next(places, None)


@contextmanager
def _quiet_eager() -> Iterator[None]:
    """Turn off gradients, autocast, compilation, and torch's logging of fake-tensor errors."""
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        with torch.no_grad(), torch._C._DisableAutocast(), torch.compiler.set_stance("force_eager"):
            yield
    finally:
        logger.disabled = was_disabled


@contextmanager
def _delegating(delegate: Any) -> Iterator[None]:
    outer, tracing.delegate = tracing.delegate, delegate
    try:
        yield
    finally:
        tracing.delegate = outer
