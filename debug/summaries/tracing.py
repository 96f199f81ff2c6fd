"""Finds a module's calls without data: Ranvier's layers run on symbols, others on fake tensors."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from torch import nn

from ...functional.trees.containers import deep_flatten
from ...graph.inference import forward_on_symbols, needs_tensors
from ...graph.layer import Layer, tracing
from ...graph.model import Model, is_plain_model
from ...graph.recording import record
from ...graph.steps import DTYPE, FIRST_VALUE, Step, fill
from ...graph.submodules.paths import ByPath, weight_symbol
from ...graph.symbol import Node, Symbol, composing, symbols_in
from ...graph.wrap import Wrap
from ...ops.table import multiply_adds
from ...shapes.callsite import user_site
from ...shapes.dims import Dim
from ...shapes.errors import ShapeError
from ...shapes.spec import Spec
from .calls import Call, recording, specs_in

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]

UNKNOWN = Dim.named("?")


def trace(call: Call, args: Arguments, kwargs: Keywords) -> None:
    """Fill in `call` from symbolic arguments. After an error, it holds the calls made so far."""
    if not isinstance(call.target, Layer):
        _on_fakes(call, args, kwargs)
    elif is_plain_model(call.target):
        call.outputs = specs_in(_through_steps(call, args, kwargs))
    else:
        try:
            call.outputs = specs_in(record(call.target, args, kwargs))
        finally:
            _trace_inside(call, args, kwargs)


def safe_to_trace(module: nn.Module) -> Any:
    """`module`, or a copy that shares its weights if tracing would build an unbuilt layer."""
    if all(part._declared for part in module.modules() if isinstance(part, Layer)):
        return module
    return copy.deepcopy(module, {id(x): x for x in (*module.parameters(), *module.buffers())})


def _trace_inside(call: Call, args: Arguments, kwargs: Keywords) -> None:
    """Trace a layer for its children and cost, which its shape rule does not give."""
    try:
        if isinstance(call.target, Model):
            _through_steps(call, args, kwargs)
        elif isinstance(call.target, Wrap) or not _on_symbols(call, args, kwargs):
            _on_fakes(call, args, kwargs)
    except Exception:
        if call.outputs is not None:  # it has a rule because it cannot be traced
            call.children, call.multiply_adds = [], None


def _call_of(node: Node) -> Call:
    call = Call(node.target, specs_in(node.specs) if node.specs else None)
    if isinstance(node.target, Layer):
        # Operations among the inner calls show that `forward` has run on symbols already.
        has_run = node.target.output_shape is None and node.specs
        if has_run and not all(isinstance(inner.target, Layer) for inner in node.inner):
            _add_children(call, node.inner)
        else:
            _trace_inside(call, node.args, node.kwargs)
    elif node.specs:
        call.multiply_adds = multiply_adds(node.target, node.args, node.kwargs, node.specs)
        if call.multiply_adds == 0:
            _add_children(call, node.inner)
    return call


def _add_children(call: Call, nodes: list[Node]) -> None:
    """Layers become children. Operations between them add to the cost of `call` itself."""
    for child in map(_call_of, nodes):
        if isinstance(child.target, Layer):
            call.children.append(child)
        else:
            call.children += child.children
            call.multiply_adds += child.multiply_adds


def _through_steps(call: Call, args: Arguments, kwargs: Keywords) -> Any:
    values = slot_values(call, call.target._entry.gather(args, kwargs))
    return fill(call.target._graph.outputs, values)


def slot_values(call: Call, given: Sequence[Any]) -> list[Any]:
    """A symbol for each value in a model, whose steps become the children of `call`.

    A layer may have been replaced since the model was composed, so its shapes are inferred again.
    """
    model: Model = call.target
    graph = model._graph
    sizes, spec_of = model._bind(given)
    origin = Node(None, (), {}, user_site())
    composed: list[Any] = [spec and Symbol(spec_of(spec), origin) for spec in graph.specs]
    has_new_sizes = any(step.new_sizes for step in graph.steps)
    for slot, name in graph.constants.items():
        if not composed[slot].dtype.is_floating_point:  # its values may decide a size
            composed[slot] = model._buffers[name]

    members, in_mode = ByPath(model), set(map(id, model._steps_in_mode()))

    def run(step: Step, args: Arguments, kwargs: Keywords) -> list[Any]:
        if has_new_sizes:  # it will name them afresh, and must see which masks are alike
            for slot in filter(None, step.writes):
                composed[slot] = Symbol(spec_of(graph.specs[slot]), origin)
        expected = [None if slot is None else composed[slot] for slot in step.writes]
        if id(step) not in in_mode:
            return expected
        is_as_composed = not has_new_sizes and all(
            x.node is origin for x in symbols_in((args, kwargs))
        )
        if step.function and is_as_composed and DTYPE not in step.reads:
            call.children.append(_call_of(Node(step.function, args, kwargs, step.site, expected)))
            return expected  # its inputs are as they were composed, so its outputs are too
        result = _run_step(call, step.function or members[step.name], args, kwargs)
        leaves = list(deep_flatten(result)[0].values())
        if len(leaves) != len(expected):
            call.children[-1].outputs = None
            counts = f"{len(leaves)} values, but {len(expected)} when composed"
            raise ShapeError(f"{step.name} returns {counts}")
        if has_new_sizes:
            return leaves
        pairs = zip(expected, leaves, strict=True)
        return [old if old is None or _is_like(new, old) else new for old, new in pairs]

    inputs = [
        None if x is None and port.default is None else composed[FIRST_VALUE + index]
        for index, (port, x) in enumerate(zip(model._entry.ports, given, strict=True))
    ]
    tensors = {name: composed[slot] for slot, name in graph.constants.items()}
    for slot, path in graph.weights:
        is_same = _is_like(members[path], composed[slot])
        tensors[path] = composed[slot] if is_same else weight_symbol(path, members[path])
    return graph.run_on_symbols(inputs, tensors, sizes, model._current_dtype(), run)


def _is_like(x: Spec, other: Spec) -> bool:
    return (x.shape, x.dtype) == (other.shape, other.dtype)


def _run_step(parent: Call, target: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Call a layer, a torch module or a function on symbols, as the next child of `parent`."""
    if is_plain_model(target):
        parent.children.append(child := Call(target))
        result = _through_steps(child, args, kwargs)
        child.outputs = specs_in(result)
        return result
    is_torch_module = isinstance(target, nn.Module) and not isinstance(target, Layer)
    target = Wrap(target) if is_torch_module else target
    try:
        with _collecting_calls(target) as node:
            return record(target, args, kwargs)
    finally:
        child = _call_of(node.inner[0])
        parent.children += child.children if is_torch_module and child.children else [child]


@contextmanager
def _collecting_calls(target: Any) -> Iterator[Node]:
    """A node whose `inner` receives the calls that this block makes on symbols."""
    composing.stack.append(Node(target, (), {}, user_site()))
    try:
        yield composing.stack[-1]
    finally:
        composing.stack.pop()


def _on_symbols(call: Call, args: Arguments, kwargs: Keywords) -> bool:
    """Run a layer's `forward` on symbols. Returns False if it needs tensors."""
    try:
        with _collecting_calls(call.target) as node:
            forward_on_symbols(call.target, args, kwargs)
    except ShapeError:
        _add_children(call, node.inner)
        raise
    except Exception as error:
        if needs_tensors(error):
            return False
        raise
    _add_children(call, node.inner)
    return True


def _on_fakes(call: Call, args: Arguments, kwargs: Keywords) -> None:
    from ...graph.fake.run import TracedCall
    from ...graph.fake.sizes import NoFormulaError
    from ...graph.fake.trace import run_on_examples

    module = call.target
    attempts: list[_FakeTrace] = []

    def body(*args: Any, **kwargs: Any) -> None:
        attempts.append(_FakeTrace(module))
        attempts[-1].make(args, kwargs)

    try:
        with _collecting_calls(Wrap(module, name=type(module).__name__)):
            run_on_examples(TracedCall(body, args, kwargs, module))
    except NoFormulaError as error:
        error.hint = error.hint if error.located else "pass example tensors in place of patterns"
        raise
    finally:
        if attempts:  # when every example size fails, the error is that of the first
            found = attempts[0 if attempts[-1].call.outputs is None else -1].finished()
            outputs = found.outputs if call.outputs is None else call.outputs
            vars(call).update(vars(found), outputs=outputs)


class _FakeTrace:
    """One run on fake tensors. The Ranvier layers that it calls are traced after it ends."""

    def __init__(self, module: Any) -> None:
        self.call = Call(module)
        self._stack = [self.call]
        self._layers: dict[Call, Node] = {}
        self._delegate = cast(Any, tracing.delegate)  # a method of the `FakeRun` in progress
        self._sizes = self._delegate.__self__.sizes

    def make(self, args: Arguments, kwargs: Keywords) -> None:
        module = self.call.target
        tracing.delegate = self._on_layer  # until the run ends
        with recording(self._stack):
            body = module.forward if isinstance(module, Layer) else module
            self.call.outputs = specs_in(body(*args, **kwargs))

    def _on_layer(self, layer: Layer, args: Arguments, kwargs: Keywords) -> Any:
        stack, nodes = self._stack, composing.stack[-1].inner
        place, depth, count = Call(layer), len(stack), len(nodes)
        stack[-1].children.append(place)
        stack.append(Call(layer))  # absorbs the calls that tracing the layer makes
        try:
            return self._delegate(layer, args, kwargs)
        finally:
            del stack[depth:]
            self._layers[place] = nodes[count]

    def finished(self) -> Call:
        """The call, with the names of the patterns in place of torch's symbolic integers."""

        def named(size: Any) -> Any:
            try:
                return self._sizes.from_torch(size)
            except ShapeError:
                return UNKNOWN

        for call in list(self.call.walk()):
            if call in self._layers:
                vars(call).update(vars(_call_of(self._layers[call])))
                continue
            call.multiply_adds = named(call.multiply_adds)
            if call.outputs is not None:
                call.outputs = [Spec(map(named, x.shape), x.dtype) for x in call.outputs]
        self.call.assumptions = [
            f"{guard.left} = {guard.right}"
            for guard in self._sizes.guards()
            if guard.relation == "=="
            and str(guard.left) in self._sizes.examples
            and isinstance(guard.right, int)
        ]
        return self.call
