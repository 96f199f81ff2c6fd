"""Runs foreign code on fake tensors to find its output's shape as formulas.

Every use of torch's private tracing interfaces is here. Importing this file takes over a second,
so it is imported only when code without a rule is met.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch import nn
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.overrides import TorchFunctionMode

from ..functional.containers import deep_new
from ..shapes.dims import Dim, Size, evaluate, names_in, product
from ..shapes.errors import ShapeError, format_shape
from ..shapes.requirements import Requirement, collecting, note
from ..shapes.spec import Spec, Symbolic
from .layer import Layer, describe, tracing
from .symbol import Node, Symbol, composing, leaves_of

# Example sizes are these times a prime for each name. Code that halves a size five times needs the
# first; a short position table needs the second; a long stride needs the last.
_SCALES = (32, 1, 4, 256)
_VALUE_ERRORS = (
    DataDependentOutputException,
    DynamicOutputShapeException,
    GuardOnDataDependentSymNode,
)
_WAY_OUT = "state the result with output_shape=, or in an output_shape method of a custom layer"


class NoFormulaError(ShapeError):
    """The code runs, but its output's shape cannot be written in terms of the input's."""


def trace(
    body: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    module: nn.Module | None = None,
) -> Any:
    """Find `body`'s result as `Spec`s, and note what it requires. `module` is left as it was."""
    call = partial(_Run, body, args, kwargs, module)
    run = first_success(call, _names((args, kwargs)))
    result = run.specs()
    for requirement in run.guards():
        _settle(requirement, run, result, call)
    return result


def exercise(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Run `module` for the sake of the layers that it reaches, whatever it returns."""
    first_success(partial(_Run, module, args, kwargs, module), _names((args, kwargs)))


def first_success(call: Callable[..., _Run], names: list[str]) -> _Run:
    """Try example sizes until the code accepts some, or else raise its first complaint."""
    errors = []
    for scale in _SCALES if names else _SCALES[:1]:
        run = call({name: scale * sympy.prime(i + 2) for i, name in enumerate(names)})
        if run.error is None:
            return run
        errors.append(run.explained(run.error))
        if isinstance(run.error, (ShapeError, *_VALUE_ERRORS)):
            break
    raise errors[0]


def _names(tree: Any) -> list[str]:
    sizes = (size for v in leaves_of(tree) for size in (v.shape if isinstance(v, Spec) else [v]))
    return sorted(names_in(sizes))


def _settle(requirement: Requirement, run: _Run, result: Any, call: Callable[..., _Run]) -> None:
    """Keep an assumption of the trace only if it matters: torch also makes some to pick kernels."""
    point = _counterexample(requirement, run.examples)
    if point is None:
        return
    with collecting():
        probe = call(point, symbolic=False)
    if probe.error is None:
        shapes = [
            [v.shape for v in leaves_of(r) if isinstance(v, Spec)] for r in (result, probe.specs())
        ]
        if [tuple(evaluate(n, point) for n in shape) for shape in shapes[0]] == shapes[1]:
            return
    if requirement.holds({name: Dim.named(name) for name in requirement.names}):
        return  # asking has noted it
    if probe.error is None:
        names = " and ".join(sorted(requirement.names))
        raise NoFormulaError(
            f"uses {names} as a plain number, so its output has no formula", hint=_WAY_OUT
        )
    raise probe.explained(probe.error)


def _counterexample(requirement: Requirement, examples: dict[str, int]) -> dict[str, int] | None:
    """Sizes near the examples, none of them 0 or 1, at which `requirement` is false."""
    for offset in (*range(1, 1025), *(2**power for power in range(11, 25))):
        for name in sorted(requirement.names):
            for size in (examples[name] + offset, examples[name] - offset):
                if size > 1 and not requirement.holds({**examples, name: size}):
                    return {**examples, name: size}
    return None


class _Run(TorchFunctionMode):
    """One run at given example sizes. As a mode, it swaps real tensors for fakes as they are used."""

    def __init__(
        self,
        body: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        module: nn.Module | None,
        examples: dict[str, int],
        symbolic: bool = True,
    ) -> None:
        super().__init__()
        self.examples, self.module, self.given = examples, module, (args, kwargs)
        self.env = ShapeEnv(duck_shape=False)
        self.sizes: Mapping[str, Any] = (
            {name: self._symbol(name) for name in examples} if symbolic else examples
        )
        self.dims = {s.node.expr: Dim.named(n) for n, s in self.sizes.items() if symbolic}
        self.origins: dict[int, tuple[torch.Tensor, Symbol]] = {}
        self.error: Exception | None = None

        mode = FakeTensorMode(shape_env=self.env, allow_non_fake_inputs=True)
        inner = composing.stack[-1].inner if composing.stack else []
        count = len(inner)
        try:
            with collecting() as needed, _unchanged(module), _delegating(self._call_layer):
                with torch.no_grad(), enable_python_dispatcher(), mode, self:
                    args, kwargs = deep_new((args, kwargs), self._to_fake)
                    self.result = body(*args, **kwargs)
        except Exception as error:
            self.error = error
        if self.error is None and symbolic:
            for requirement in needed:
                note(requirement)
        else:
            del inner[count:]

    def _symbol(self, name: str) -> Any:
        example = self.examples[name]
        symbol = self.env.create_symbol(example, ConstantSource(name), DimDynamic.DYNAMIC)
        return self.env.create_symintnode(symbol, hint=example)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = deep_new((args, kwargs or {}), self._to_fake)
        if func in (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu) and len(args) == 9:
            if isinstance(args[3], bool):  # not a packed sequence
                return _recurrent(*args)
        return func(*args, **kwargs)

    def _to_fake(self, leaf: Any) -> Any:
        if isinstance(leaf, Dim):
            return evaluate(leaf, self.sizes)
        if isinstance(leaf, slice):
            return slice(*map(self._to_fake, (leaf.start, leaf.stop, leaf.step)))
        if isinstance(leaf, FakeTensor) or not isinstance(leaf, Spec | torch.Tensor):
            return leaf
        with torch._C.DisableTorchFunction():
            if isinstance(leaf, torch.Tensor) and leaf.ndim == 0 and not leaf.is_meta:
                with unset_fake_temporarily():
                    value = leaf.item()
                return torch.tensor(value, dtype=leaf.dtype)  # a counter may steer the code
            fake = torch.empty(
                [evaluate(size, self.sizes) for size in leaf.shape], dtype=leaf.dtype
            )
        if isinstance(leaf, Symbol):
            self.origins[id(fake)] = fake, leaf
        return fake

    def _call_layer(self, layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A layer inside foreign code declares its weights and checks shapes as it does anywhere."""
        with torch._C.DisableTorchFunction(), unset_fake_temporarily(), _delegating(None):
            result = Symbolic.record(layer, *deep_new((args, kwargs), self._to_symbol))
        return deep_new(result, self._to_fake)

    def _to_symbol(self, leaf: Any) -> Any:
        spec = self.spec(leaf)
        if not isinstance(spec, Spec):
            return spec
        known = self.origins.get(id(leaf))
        if known is not None and known[1].shape == spec.shape:
            return known[1]
        return Symbol(spec, Node(None, (), {}, composing.stack[-1].site))

    def specs(self) -> Any:
        return deep_new(self.result, self.spec)

    def spec(self, leaf: Any) -> Any:
        """A `Spec` for a tensor of this run, and a named size for one of its symbolic integers."""
        if isinstance(leaf, torch.Tensor):
            return Spec([self.spec(size) for size in leaf.shape], leaf.dtype)
        return self._size(leaf.node._expr) if isinstance(leaf, torch.SymInt) else leaf

    def _size(self, expr: Any) -> Size:
        if expr.is_Integer:
            return int(expr)
        if expr in self.dims:
            return self.dims[expr]
        if expr.is_Symbol:
            raise NoFormulaError(
                "the size of a result depends on the input's values", hint=_WAY_OUT
            )
        kind = type(expr).__name__
        if kind in ("TruncToInt", "FloorToInt"):
            numerator, divisor = self._ratio(expr.args[0])
            return numerator // divisor
        parts = [self._size(arg) for arg in expr.args]
        match kind, parts:
            case "Add", _:
                return sum(parts)
            case "Mul", _:
                return product(parts)
            case (("Pow" | "PowByNatural"), [base, int(exponent)]) if exponent >= 0:
                return product([base] * exponent)
            case (("FloorDiv" | "CleanDiv"), [a, b]):
                return a // b
            case (("Mod" | "PythonMod"), [a, b]):
                return a % b
            case (("Min" | "Max"), _):
                pick = min if kind == "Min" else max
                chosen = pick(parts, key=lambda size: evaluate(size, self.examples))
                for other in parts:
                    low, high = (chosen, other) if kind == "Min" else (other, chosen)
                    Requirement(high, ">=", low).holds({n: Dim.named(n) for n in self.examples})
                return chosen
        raise NoFormulaError(f"a size of {self._worded(expr)} has no formula here", hint=_WAY_OUT)

    def _ratio(self, expr: Any) -> tuple[Size, Size]:
        """A scaled size, such as interpolation makes, as a numerator and a divisor."""
        kind = type(expr).__name__
        if expr.is_Number and float(expr * 1024).is_integer():
            return int(expr * 1024), 1024
        if kind == "Mul":
            numerators, divisors = zip(*map(self._ratio, expr.args), strict=True)
            return product(numerators), product(divisors)
        if kind in ("IntTrueDiv", "FloatTrueDiv"):
            (a, b), (c, d) = map(self._ratio, expr.args)
            return a * d, b * c
        return self._size(expr.args[0] if kind == "ToFloat" else expr), 1

    def guards(self) -> Iterator[Requirement]:
        """What the run assumed about the sizes. Specialising a size raises nothing; it shows here."""
        seen = set()
        for guard in list(self.env.guards):
            for expr in sympy.And.make_args(guard.expr):
                if expr in seen or not expr.is_Relational or expr.rel_op == "!=":
                    continue
                seen.add(expr)
                try:
                    left, right = map(self._size, expr.args)
                except NoFormulaError:
                    continue
                if expr.rel_op == "==":
                    yield Requirement(left, "==", right)
                else:
                    high, low = (left, right) if ">" in expr.rel_op else (right, left)
                    yield Requirement(high, ">=", low + ("=" not in expr.rel_op))

    def explained(self, error: Exception) -> Exception:
        """Restate torch's complaint with the axes' names, and the module that made it."""
        if isinstance(error, _VALUE_ERRORS):
            return NoFormulaError(
                "depends on its input's values, so it cannot be traced", hint=_WAY_OUT
            )
        if isinstance(error, ShapeError) or not isinstance(
            error, RuntimeError | ValueError | IndexError | AssertionError
        ):
            return error
        given = [format_shape(v.shape) for v in leaves_of(self.given) if isinstance(v, Spec)]
        fact = f"cannot take {' and '.join(given)}: {self._worded(error)}"
        restated = ShapeError(fact).within(None, *_place(error, self.module))
        if self.examples:
            tried = ", ".join(f"{name}={size}" for name, size in self.examples.items())
            restated.within(None, f"traced with {tried}")
        restated.__cause__ = error if _place(error, self.module) else None
        return restated

    def _worded(self, text: object) -> str:
        names = {str(symbol): str(dim) for symbol, dim in self.dims.items()}
        return re.sub(r"\bs\d+\b", lambda found: names.get(found[0], found[0]), str(text).strip())


def _place(error: Exception, module: nn.Module | None) -> list[str]:
    """Name the innermost submodule whose forward was running."""
    paths = {} if module is None else {id(m): path for path, m in module.named_modules() if path}
    place, trace = [], error.__traceback__
    while trace is not None:
        running = trace.tb_frame.f_locals.get("self")
        if id(running) in paths:
            place = [f"in {paths[id(running)]}, {describe(running)}"]
        trace = trace.tb_next
    return place


def _recurrent(x: Any, state: Any, _: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """Torch's recurrent kernels loop over the sequence when traced, which would fix its length."""
    states = list(state) if isinstance(state, tuple | list) else [state]
    directions = 2 if options[4] else 1
    output = x.new_empty(*x.shape[:2], directions * states[0].shape[-1])
    return output, *map(torch.empty_like, states)


@contextmanager
def _delegating(delegate: Any) -> Iterator[None]:
    outer, tracing.delegate = tracing.delegate, delegate
    try:
        yield
    finally:
        tracing.delegate = outer


@contextmanager
def _unchanged(root: nn.Module | None) -> Iterator[None]:
    """Undo what a forward stores on its module, and keep torch from logging the errors it raises."""
    modules = [] if root is None else list(root.modules())
    for module in modules:
        if any(map(nn.parameter.is_lazy, module._parameters.values())):
            raise TypeError(
                f"{type(module).__name__} has lazy parameters; run it on data once first"
            )
    foreign = [m for m in modules if m is root or not isinstance(m, Layer)]
    saved = [(table, dict(table)) for m in foreign for table in (vars(m), m._buffers)]
    logger = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = was_disabled
        for table, contents in saved:
            table.clear()
            table.update(contents)
