"""Composes a model again from its own steps, which checks every shape again."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import nn

from ...functional.trees.containers import deep_flatten
from ...graph import Input, Layer, Model, Symbol, Wrap
from ...graph.constants import MODEL_DTYPE
from ...graph.entry import Port
from ...graph.recording import record
from ...graph.steps import Step, fill
from ...graph.symbol import ancestry, symbols_in
from ...shapes.callsite import Site
from ...shapes.dims import Dim, evaluate, names_in
from ...shapes.requirements import Requirement

Kind = TypeVar("Kind", bound=Layer)


class Call(NamedTuple):
    """A step with symbols in its arguments. A layer's `path` is the one in the old model."""

    path: str
    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site


class TemporaryNames:
    """Renames layers to the names that they will have in a model, until the `with` block ends."""

    def __init__(self) -> None:
        self._own: dict[Layer, str | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for layer, name in self._own.items():
            layer.name = name

    def give(self, layer: Layer, path: str) -> None:
        if layer not in self._own:
            self._own[layer], layer.name = layer.name, path.replace(".", "_")

    def compose(self, inputs: Any, outputs: Any, **options: Any) -> Model:
        """Make the model, adding a suffix where two layers were given the same name."""
        nodes = ancestry(symbol.node for symbol in symbols_in(outputs))
        layers = dict.fromkeys(n.target for n in nodes if isinstance(n.target, Layer))
        wanted, taken = {layer.name for layer in layers}, set()
        for layer in filter(self._own.__contains__, layers):
            stem, count = layer.name, 0
            while layer.name in taken or (count and layer.name in wanted):
                count += 1
                layer.name = f"{stem}_{count}"
            taken.add(layer.name)
        return Model(inputs, outputs, **options)


class Replay:
    """Makes each of `model`'s calls again. A subclass changes `call`, and so the model.

    The model is changed in place, and so keeps its class, hooks and inputs: give it a copy.
    """

    def __init__(self, model: Model) -> None:
        self.model, self.names = model, TemporaryNames()
        self._dtype = model._current_dtype()
        self.inputs = [_input(port, model, self._dtype) for port in model._entry.ports]
        self._device = next((x.device for x in (*model.parameters(), *model.buffers())), None)

    def call(self, call: Call) -> Any:
        if isinstance(call.target, Layer):
            self.names.give(call.target, call.path)
        return record(call.target, call.args, call.kwargs, call.site)

    def outputs(self, result: Any) -> Any:
        """What the new model returns, given what the old one did."""
        return result

    def apply(self, seed: int | None = None) -> None:
        """Replay the model, and give it the new graph. New weights are drawn from `seed`."""
        model, old = self.model, self.model._graph
        names = names_in(size for x in self.inputs for size in x.shape)
        with self.names:
            result = self.through(model, self.inputs, {name: Dim.named(name) for name in names})
            dtype = None if self._dtype == torch.get_default_dtype() else self._dtype
            fresh = self.names.compose(
                self.inputs, self.outputs(result), seed=seed, device=self._device, dtype=dtype
            )
        for name in layer_names(model):
            del model._modules[name]
        for name in old.constants.values():
            del model._buffers[name]
        model._modules.update(fresh._modules)
        model._buffers.update(fresh._buffers)
        model._graph, model._reference, model._dtype = fresh._graph, fresh._reference, self._dtype
        keep_dtype(model)
        ports = zip(model._entry.ports, fresh._entry.ports, strict=True)
        model._entry.ports = tuple(replace(port, spec=new.spec) for port, new in ports)
        model._entry.requirements = fresh._entry.requirements
        model._plans, model._passed = {}, {}
        vars(model).pop("output_shape", None)  # set to None if a layer was assigned by hand
        model._specialize()

    def through(self, model: Model, given: Sequence[Any], sizes: Any, prefix: str = "") -> Any:
        """`model`'s outputs for the symbols `given`, which bind its axis names to `sizes`."""
        graph = model._graph
        layers = {name: as_layer(model._modules[name]) for name in layer_names(model)}

        def call(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
            target = layers[step.name] if step.function is None else step.function
            result = self.step(step, Call(prefix + step.name, target, args, kwargs, step.site))
            return _checked_leaves(step, result)

        values = graph.run_on_symbols(given, model._buffers, sizes, MODEL_DTYPE, call)
        for slot, claims in graph.asserted.items():
            values[slot].require(_restated(claims, sizes))
        return fill(graph.outputs, values)

    def step(self, step: Step, call: Call) -> Any:
        """For a subclass that needs a call's slots."""
        return self.call(call)


def require_model(model: Any, who: str) -> None:
    if isinstance(model, Model):
        return
    inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
    fix = "make one with rv.Sequential(pattern, module)"
    if isinstance(inner, Model):
        fix = "pass the model inside it"
    elif isinstance(model, str | os.PathLike):
        fix = "the model comes first"
    elif isinstance(model, Mapping):
        fix = "pass the model itself, or write a state dict with safetensors or torch.save"
    elif who == "save" and isinstance(model, nn.Module):
        fix = "save its state_dict(), and read that with rv.load_weights"
    raise TypeError(f"{who} takes an rv.Model, not {type(model).__name__}; {fix}")


def keep_dtype(model: Model) -> None:
    """In a model of mixed dtypes, point `_reference` at a weight that has the model's dtype."""
    if model._current_dtype() != model._dtype:
        paths = (path for path, p in model.named_parameters() if p.dtype == model._dtype)
        model._reference = next((tuple(path.split(".")) for path in paths), None)


def layer_names(model: Model) -> list[str]:
    """The children that `model`'s steps call."""
    return list(dict.fromkeys(step.name for step in model._graph.steps if step.function is None))


def as_layer(module: Any) -> Layer:
    return module if isinstance(module, Layer) else Wrap(module)


def variant(layer: Layer, cls: type[Kind], *, without: Iterable[str] = (), **options: Any) -> Kind:
    """A `cls` that shares `layer`'s state, with `options` added to its constructor arguments.

    Those named in `without` are dropped. The caller updates attributes and weights to match.
    """
    new = cls.__new__(cls)
    vars(new).update(
        {k: v.copy() if isinstance(v, dict | set) else v for k, v in vars(layer).items()}
    )
    args, kwargs = layer._arguments
    new._arguments = args, {k: v for k, v in kwargs.items() if k not in without} | options
    return new


def _input(port: Port, model: Model, dtype: torch.dtype) -> Input:
    default = model._buffers[port.default] if isinstance(port.default, str) else port.default
    x = Input(port.pattern, name=port.name, default=default if port.is_optional else ...)
    x.node.site = port.site
    if port.follows_model:  # torch's own modules, when traced, take no other dtype than theirs
        x._dtype = dtype
    return x


def _checked_leaves(step: Step, result: Any) -> list[Any]:
    leaves = list(deep_flatten(result)[0].values())
    if [isinstance(leaf, Symbol) for leaf in leaves] != [s is not None for s in step.writes]:
        count = sum(slot is not None for slot in step.writes)
        raise ValueError(
            f"{step.name} gave {count} tensor{'s' * (count != 1)}, so what takes its place must "
            f"too; got {result!r}"
        )
    return leaves


def _restated(claims: Iterable[Requirement], sizes: Any) -> list[Requirement]:
    restated = (
        replace(claim, left=evaluate(claim.left, sizes), right=evaluate(claim.right, sizes))
        for claim in claims
    )
    return [claim for claim in restated if claim.names]
