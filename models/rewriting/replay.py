"""Composes a model again from its own steps, which checks every shape again."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from ...functional.trees.containers import deep_flatten
from ...graph import Input, Layer, Model, Symbol, Wrap
from ...graph.constants import MODEL_DTYPE
from ...graph.entry import Port
from ...graph.graph import ModuleCall
from ...graph.recording import record
from ...graph.steps import Step, fill
from ...graph.submodules.paths import ByPath, weight_symbol
from ...graph.symbol import ancestry, symbols_in
from ...shapes.callsite import Site
from ...shapes.dims import Dim, evaluate, names_in
from ...shapes.requirements import Requirement
from .containers import add_missing, keep_only, layer_names, merge_members, set_module_calls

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

    def __init__(self, *, keep_dots: bool = False) -> None:
        self._keep_dots = keep_dots
        self._own: dict[Layer, str | None] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for layer, name in self._own.items():
            layer.name = name

    def give(self, layer: Layer, path: str) -> None:
        if layer not in self._own:
            self._own[layer], layer.name = layer.name, self.name_for(path)

    def name_for(self, path: str) -> str:
        return path if self._keep_dots else path.replace(".", "_")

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

    keeps_unused = True  # the members of a converted model that no step uses

    def __init__(self, model: Model) -> None:
        self.model, self.names = model, TemporaryNames(keep_dots=model._is_converted)
        self.module_calls: list[ModuleCall] = []
        self._dtype = model._current_dtype()
        self.inputs = [_input(port, model, self._dtype) for port in model._entry.ports]
        self._device = next((x.device for x in (*model.parameters(), *model.buffers())), None)

    def call(self, call: Call) -> Any:
        if isinstance(call.target, Layer):
            self.names.give(call.target, call.path)
        return record_in(self._dtype, *call[1:])

    def weight(self, path: str, tensor: Tensor) -> Symbol:
        """The symbol for a parameter or buffer that steps read directly."""
        return weight_symbol(self.names.name_for(path), tensor)

    def outputs(self, result: Any) -> Any:
        """What the new model returns, given what the old one did."""
        return result

    def apply(self, seed: int | None = None) -> None:
        """Replay the model, and give it the new graph. New weights are drawn from `seed`."""
        model = self.model
        names = names_in(size for x in self.inputs for size in x.shape)
        with self.names:
            result = self.through(model, self.inputs, {name: Dim.named(name) for name in names})
            dtype = None if self._dtype == torch.get_default_dtype() else self._dtype
            outputs = self.outputs(result)
            fresh = self.names.compose(
                self.inputs, outputs, seed=seed, device=self._device, dtype=dtype
            )
        self._take_members(fresh)
        model._graph, model._reference, model._dtype = fresh._graph, fresh._reference, self._dtype
        keep_dtype(model)
        if model._is_converted:
            set_module_calls(model, self.inputs, outputs, self.module_calls)
        ports = zip(model._entry.ports, fresh._entry.ports, strict=True)
        model._entry.ports = tuple(replace(port, spec=new.spec) for port, new in ports)
        model._entry.requirements = fresh._entry.requirements
        model._plans, model._passed = {}, {}
        vars(model).pop("output_shape", None)  # set to None if a layer was assigned by hand
        model._specialize()

    def _take_members(self, fresh: Model) -> None:
        model = self.model
        for name in model._graph.constants.values():
            del model._buffers[name]
        if model._is_converted:
            model._non_persistent_buffers_set.update(fresh._graph.constants.values())
            (merge_members if self.keeps_unused else keep_only)(model, fresh)
        else:  # the layers come in the order of their calls
            for name in (*layer_names(model), *(path for _, path in model._graph.weights)):
                delattr(model, name)
            add_missing(model, fresh)

    def through(self, model: Model, given: Sequence[Any], sizes: Any, prefix: str = "") -> Any:
        """`model`'s outputs for the symbols `given`, which bind its axis names to `sizes`."""
        graph = model._graph
        layers = {name: as_layer(ByPath(model)[name]) for name in layer_names(model)}

        def call(step: Step, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
            target = layers[step.name] if step.function is None else step.function
            result = self.step(step, Call(prefix + step.name, target, args, kwargs, step.site))
            return _checked_leaves(step, result)

        weights = {
            path: self.weight(prefix + path, ByPath(model)[path]) for _, path in graph.weights
        }
        values = graph.run_on_symbols(given, model._buffers | weights, sizes, MODEL_DTYPE, call)
        for slot, claims in graph.asserted.items():
            values[slot].require(_restated(claims, sizes))
        self.module_calls += [
            ModuleCall(prefix + path, *fill(slots, values)) for path, *slots in graph.module_calls
        ]
        return fill(graph.outputs, values)

    def step(self, step: Step, call: Call) -> Any:
        """For a subclass that needs a call's slots."""
        return self.call(call)


def record_in(
    dtype: torch.dtype, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], site: Site
) -> Any:
    """Record a call in a model of `dtype`, which is what a `MODEL_DTYPE` argument stands for."""
    followed = {key: value for key, value in kwargs.items() if value is MODEL_DTYPE}
    given = tuple(dtype if value is MODEL_DTYPE else value for value in args)
    result = record(target, given, kwargs | dict.fromkeys(followed, dtype), site)
    if followed or any(value is MODEL_DTYPE for value in args):
        node = symbols_in(result)[0].node
        pairs = zip(args, node.args, strict=True)
        node.args = tuple(old if old is MODEL_DTYPE else new for old, new in pairs)
        node.kwargs |= followed
    return result


def require_model(model: Any, who: str) -> None:
    if isinstance(model, Model):
        return
    inner = getattr(model, "_orig_mod", None) or getattr(model, "module", None)
    fix = "make one with rv.from_torch(module, pattern)"
    if isinstance(inner, Model):
        fix = "pass the model inside it"
    elif isinstance(model, str | os.PathLike):
        fix = "the model comes first"
    elif isinstance(model, Mapping):
        fix = "pass the model itself, or write a state dict with safetensors or torch.save"
    elif who == "save" and isinstance(model, nn.Module):
        fix += ", or save its state_dict() and read that with rv.load_weights"
    raise TypeError(f"{who} takes an rv.Model, not {type(model).__name__}; {fix}")


def keep_dtype(model: Model) -> None:
    """In a model of mixed dtypes, point `_reference` at a weight that has the model's dtype."""
    if model._current_dtype() != model._dtype:
        paths = (path for path, p in model.named_parameters() if p.dtype == model._dtype)
        model._reference = next((tuple(path.split(".")) for path in paths), None)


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
    if isinstance(train := vars(layer).get("train"), partial):  # it keeps the layer in eval mode
        vars(new)["train"] = partial(train.func, new)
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
