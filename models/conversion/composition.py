"""Composes one model from a module's traces in training and in evaluation."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ... import layers as L
from ...functional.trees.containers import deep_flatten, deep_new
from ...graph import Layer, Model, Symbol
from ...graph.constants import MODEL_DTYPE
from ...graph.data_dependent import Renaming
from ...graph.graph import ModuleCall
from ...graph.steps import FIRST_VALUE
from ...graph.submodules.by_mode import ByMode
from ...graph.submodules.paths import owner_of, weight_symbol
from ...graph.symbol import symbols_in
from ...shapes.dims import DataDependentName, evaluate, name_of, names_in
from ...shapes.errors import format_shape
from ...shapes.requirements import Requirement
from ..freezing import keep_statistics
from ..rewriting.containers import layer_names, set_module_calls, take_members
from ..rewriting.replay import TemporaryNames, keep_dtype, record_in
from .errors import ConversionError
from .operations import finfo
from .tracing.trace import (
    Call,
    Limit,
    Trace,
    Value,
    are_alike,
    identity,
    map_arguments,
    pair_calls,
    values_in,
)
from .tracing.tracer import Tracer, site_of

_RESERVED = ("name", "seed", "declare", "output_shape", "memory_layout", "_graph", "_entry", "_run")


def compose(tracer: Tracer, inputs: Any, training: Trace, evaluation: Trace) -> Model:
    """The model that makes each trace's calls in its mode. `inputs` is the container of inputs."""
    pairs = pair_calls(evaluation, training, lambda a, b: are_alike(a, b) or _is_dropout(a, b))
    _require_alike_outputs(tracer, training, evaluation, pairs)
    members = tracer.members
    _require_free_names(members.root)
    with TemporaryNames(keep_dots=True) as names:
        composer = _Composer(tracer, names, training, evaluation)
        waiting = iter(training.calls)
        for call in evaluation.calls:
            twin = pairs.get(call)
            while twin is not None and (earlier := next(waiting)) is not twin:
                composer.add(earlier)
            composer.add(call, twin)
        outputs = deep_new(evaluation.outputs, composer.symbol)
        dtype = None if members.dtype == torch.get_default_dtype() else members.dtype
        model = Model(inputs, outputs, device=members.device, dtype=dtype)

    called = {model.get_submodule(path): path for path in layer_names(model)}
    read = {path for _, path in model._graph.weights}
    tree = members.as_containers(set(called), read)
    take_members(model, tree)
    model.training = tree.training
    for layer in filter(called.__contains__, composer.added):
        owner, key = owner_of(model, called[layer])
        owner.add_module(key, layer.train(owner.training))
    for layer in training.in_eval_mode & called.keys():
        keep_statistics(layer)  # the module keeps it in eval mode after `train()`
    model._is_converted, model._dtype = True, members.dtype
    keep_dtype(model)
    calls = [
        ModuleCall(path, *deep_new(values, composer.symbol))
        for path, *values in evaluation.module_calls
        if path not in called.values()
    ]
    set_module_calls(model, tracer.inputs, outputs, calls)
    # A call whose result is not used may still have given the code a size.
    require(model, [*training.requirements, *evaluation.requirements])
    return model


def _require_free_names(root: nn.Module) -> None:
    for key in (*root._modules, *root._parameters, *root._buffers):
        if key in _RESERVED:
            fact = f"it has a member named {key!r}, which a model uses for itself"
            raise ConversionError(fact, "rename it, or convert a module that holds this one")


def require(model: Model, requirements: Iterable[Requirement]) -> None:
    """Have `model` check these at its entry too."""
    graph = model._graph
    names = names_in(size for port in model._entry.ports for size in port.spec.shape)
    distinct = {(r.left, r.relation, r.right): r for r in requirements if r.names <= names}
    for known in graph.requirements:
        distinct.pop((known.left, known.relation, known.right), None)
    claims = (*graph.asserted.get(FIRST_VALUE, ()), *distinct.values())
    model._entry.requirements = (*graph.requirements, *distinct.values())
    model._graph = replace(
        graph,
        requirements=model._entry.requirements,
        asserted=graph.asserted | {FIRST_VALUE: claims},
    )
    model._passed = {}


class _Composer:
    """Records calls on symbols. `added` holds the layers that stand for no submodule."""

    def __init__(self, tracer: Tracer, names: TemporaryNames, *traces: Trace) -> None:
        self._inputs: Sequence[Symbol] = tracer.inputs
        self._members, self._names = tracer.members, names
        self._symbols: dict[Value | str, Symbol] = {}
        self._choices: dict[tuple[Symbol, Symbol], Symbol] = {}
        self._sizes = Renaming()  # the new names of sizes that depend on values
        self._skipped = {value: how for trace in traces for value, how in trace.skipped.items()}
        self._answers = {k: v for trace in traces for k, v in trace.random_branches.items()}
        self.added: dict[Layer, str] = {}
        for module, found in self._members.layers.items():
            names.give(found.layer, self._members.paths[module])

    def symbol(self, value: Value) -> Symbol:
        if isinstance(value.source, int):
            return self._inputs[value.source]
        if isinstance(path := value.source, str) and path not in self._symbols:
            self._symbols[path] = weight_symbol(
                path, self._members.copy(self._members.tensors[path])
            )
        return self._symbols[path if isinstance(path, str) else value]

    def add(self, call: Call, in_training: Call | None = None) -> None:
        """Record a call of one trace, or one of evaluation together with its twin in training."""
        given = [self.symbol(value) for value in call.inputs]
        target = call.target
        if in_training is not None:
            others = map(self.symbol, in_training.inputs)
            given = [self._by_mode(a, b, call) for a, b in zip(others, given, strict=True)]
            if _is_dropout(call, in_training):
                target = self._named(L.Dropout(in_training.kwargs["p"]), "dropout", call)
        results = given if target is identity else self._record(target, call, given)
        for each in filter(None, (call, in_training)):
            for value, symbol in zip(each.results, results, strict=True):
                self._symbols[value] = self._unless_skipped(value, symbol, each)
                for old, new in zip(value.shape, symbol.shape, strict=True):
                    if isinstance(name := name_of(old), DataDependentName):
                        self._sizes[name] = new

    def _record(self, target: Any, call: Call, given: list[Symbol]) -> list[Symbol]:
        dtype, symbols = self._members.dtype, iter(given)

        def argument(leaf: Any) -> Any:
            if isinstance(leaf, Limit):
                limit = record_in(dtype, finfo, (leaf.name,), {"dtype": MODEL_DTYPE}, call.site)
                if leaf.factor == 1:
                    return limit
                return record_in(dtype, torch.mul, (limit, leaf.factor), {}, call.site)
            return next(symbols) if isinstance(leaf, Value) else evaluate(leaf, self._sizes)

        args, kwargs = map_arguments((call.args, call.kwargs), argument)
        return symbols_in(record_in(dtype, target, args, kwargs, call.site))

    def _by_mode(self, in_training: Symbol, in_evaluation: Symbol, user: Call) -> Symbol:
        both = in_training, in_evaluation
        if in_training is in_evaluation:
            return in_training
        if both not in self._choices:
            layer = self._named(ByMode(), "by_mode", user)
            self._choices[both] = record_in(self._members.dtype, layer, both, {}, user.site)
        return self._choices[both]

    def _unless_skipped(self, value: Value, symbol: Symbol, call: Call) -> Symbol:
        if value not in self._skipped:
            return symbol
        condition, instead = self._skipped[value]
        sides = (symbol, self.symbol(instead))[:: 1 if self._answers[condition] else -1]
        if sides[0] is sides[1]:
            return symbol
        args = self.symbol(condition).reshape(()), *sides
        return record_in(self._members.dtype, torch.where, args, {}, call.site)  # type: ignore[no-any-return]

    def _named(self, layer: Layer, stem: str, call: Call) -> Layer:
        """Make `layer` a child of the module that made `call`, so that it follows its mode."""
        root, path = self._members.root, call.module
        while (owner := root.get_submodule(path)) in self._members.layers:
            path = path.rpartition(".")[0]
        keys = (f"{stem}_{count}" for count in itertools.count())
        paths = (f"{path}.{key}".lstrip(".") for key in keys if not hasattr(owner, key))
        self.added[layer] = next(path for path in paths if path not in self.added.values())
        self._names.give(layer, self.added[layer])
        layer._site = call.site
        return layer


def _is_dropout(in_evaluation: Call, in_training: Call) -> bool:
    if in_evaluation.target is not identity or in_training.target is not nn.functional.dropout:
        return False
    is_alike = in_evaluation.args[0].shape == in_training.args[0].shape
    return is_alike and isinstance(in_training.kwargs["p"], float | int)


def _require_alike_outputs(
    tracer: Tracer, training: Trace, evaluation: Trace, pairs: dict[Call, Call]
) -> None:
    (ours, structure), (theirs, other) = map(deep_flatten, (evaluation.outputs, training.outputs))
    sources = zip(ours.values(), theirs.values(), strict=False)
    if structure == other and all(pairs.get(a.source) is b.source for a, b in sources):
        return
    kept = {*pairs, *pairs.values()}
    sites = (
        c.site
        for t in (training, evaluation)
        for c in t.calls
        if c not in kept and c.target is not identity
    )
    shapes = [
        " and ".join(format_shape(x.shape) for x in values_in(trace.outputs))
        for trace in (training, evaluation)
    ]
    raise ConversionError(
        f"its outputs differ in structure, shape or dtype: it returns {shapes[0]} in training, and "
        f"{shapes[1]} in evaluation",
        "convert a small module that calls this one and returns the same outputs in both modes",
        next(sites, site_of(type(tracer.module).forward)),
    )
