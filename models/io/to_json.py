"""Describes a model's architecture as JSON. docs/saving.md gives the format."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from ... import initializers
from ...functional.trees.leaves import leaves_of
from ...graph import Layer, Model
from ...graph.entry import Port
from ...graph.layer import describe
from ...graph.model import is_plain_model
from ...graph.steps import DEVICE, DTYPE, Slot, Step
from ...graph.submodules.paths import ByPath
from ...shapes.callsite import Site
from ...shapes.errors import format_dtype
from ..rewriting.rewrite import replaced_children
from . import allowlist
from .arguments import named_arguments
from .converted import UNSAVED, describe_members, describe_tensor, saved_outputs
from .json_values import Encoder, UnsavableError, encode_new_sizes
from .torch_modules import constructor_arguments

_HINT = (
    "Convert it with rv.from_torch, or write it with Ranvier's layers and torch's common "
    "functions, or as an rv.Layer subclass to pass to rv.load(path, classes=[...]). Or save "
    "model.state_dict(), and read that with rv.load_weights."
)


class Description:
    """A model as JSON.

    Attributes:
        layers: A record for each layer, after those that it refers to. The model is last.
        buffers: What the file must hold besides the `state_dict`, by name.
    """

    def __init__(self, model: Model) -> None:
        self.layers: list[dict[str, Any]] = []
        self.buffers: dict[str, Tensor] = {}
        self._paths = {module: path for path, module in model.named_modules()}
        self._indices: dict[nn.Module, int] = {}
        self._numbers: dict[int, int] = {}  # the file's number for each slot of the current model
        self._encode = Encoder(self._refer)
        self._refer(model)
        self.classes = self._encode.classes

    def _refer(self, value: Any) -> dict[str, Any]:
        if isinstance(value, Slot):
            if value.index in (DEVICE, DTYPE):
                return {"model": "device" if value.index == DEVICE else "dtype"}
            return {"value": self._numbers[value.index]}
        if value not in self._indices:
            with _as_save_error(describe(value, self._paths.get(value)).splitlines()[0]):
                record = self._record(value)
            self._indices[value] = len(self.layers)
            self.layers.append(record)
        return {"layer": self._indices[value]}

    def _record(self, layer: nn.Module) -> dict[str, Any]:
        if not isinstance(layer, Layer):
            name = allowlist.name_of(type(layer), allowlist.torch_modules())
            if name is None:
                raise UnsavableError(
                    "it is not one of torch's own modules, and a file holds no code"
                )
            return {"torch": name, "arguments": self._encode.each(constructor_arguments(layer))}
        common = {"name": layer.name, "site": _site(layer._site)}
        if isinstance(layer, Model):
            if not is_plain_model(layer):
                raise UnsavableError("it is a Model with a forward of its own")
            return {"class": "Model", **common, **self._graph(layer)}

        cls = type(layer)
        is_built_in = allowlist.layers().get(cls.__name__) is cls
        if not is_built_in and cls.__module__.startswith("ranvier."):
            raise UnsavableError(f"a {cls.__name__} holds code, and a file holds none")
        arguments = named_arguments(layer)
        given = {id(leaf) for leaf in leaves_of(arguments)}
        kind = {"class": cls.__name__} if is_built_in else {"custom": self._encode.class_name(cls)}
        return {
            **kind,
            **common,
            "arguments": {k: self._encode(as_saved(k, v, cls)) for k, v in arguments.items()},
            "replaced": {path: self._refer(child) for path, child in _replaced(layer, given)},
        }

    def _graph(self, model: Model) -> dict[str, Any]:
        graph, entry, path = model._graph, model._entry, self._paths.get(model)
        if path is None:
            raise UnsavableError("it is a layer's argument but not its child")
        prefix = f"{path}." if path else ""
        members = ByPath(model)
        calls = {s.name: self._refer(members[s.name]) for s in graph.steps if not s.function}

        def store(name: str, tensor: Tensor) -> str:
            if not model._is_converted:
                return prefix + name
            self.buffers[UNSAVED + prefix + name] = tensor
            return UNSAVED + prefix + name

        extra: dict[str, Any] = {}
        if model._is_converted:
            extra["members"] = describe_members(model, self._refer, store)
        slots = graph.value_slots(len(entry.ports))
        self._numbers = numbers = {slot: number for number, slot in enumerate(slots)}
        if graph.weights:
            extra["weights"] = [describe_tensor(path, members[path]) for _, path in graph.weights]
        if graph.module_calls:
            extra["module_calls"] = [self._encode([*call]) for call in graph.module_calls]
        constants = [
            [store(name, members[name]), self._encode(spec.dtype)]
            for slot, name in graph.constants.items()
            if (spec := graph.specs[slot])
        ]
        return extra | {
            "seed": None if model.seed is None else int(model.seed),
            "dtype": format_dtype(model._current_dtype()),
            "inputs": [self._input(port, prefix) for port in entry.ports],
            "signature": self._encode(entry.inputs),
            "constants": constants,
            "layers": calls,
            "steps": [self._step(step) for step in graph.steps],
            "outputs": self._encode(saved_outputs(model)),
            "asserted": [
                [numbers[slot], *self._encode([c.left, c.relation, c.right, c.needed_by])]
                for slot, claims in graph.asserted.items()
                for c in claims
            ],
        }

    def _input(self, port: Port, prefix: str) -> dict[str, Any]:
        record = {
            "name": port.name,
            "site": _site(port.site),
            # An anonymous axis has been given a name, which the steps may use.
            "axes": [a.name if a.text == "_" else a.text or a.size for a in port.pattern.axes],
            "dtype": port.pattern.dtype,
            "follows_model": port.follows_model,
        }
        if isinstance(port.default, str):
            record["default_tensor"] = prefix + port.default
        elif port.is_optional:
            record["default"] = self._encode(port.default)
        return record

    def _step(self, step: Step) -> dict[str, Any]:
        with _as_save_error(f"{step.name} at {step.site}"):
            target = {"layer": step.name}
            if step.function is not None:
                name = allowlist.name_of(step.function, allowlist.operations())
                if name is None:
                    raise UnsavableError("it is not among the functions that a file may name")
                target = {"function": name}
            if any(isinstance(leaf, nn.Module) for leaf in leaves_of((step.args, step.kwargs))):
                raise UnsavableError("it is called with a module")
            return {
                **target,
                "args": self._encode([*step.args]),
                "kwargs": self._encode.each(step.kwargs),
                "results": sum(slot is not None for slot in step.writes),
                "site": _site(step.site),
                **encode_new_sizes(step),
            }


def as_saved(name: str, value: Any, cls: type) -> Any:
    """An argument as it is saved: an initializer's name or function becomes an `Initializer`."""
    if name != "init" and not name.endswith("_init"):
        return value
    is_named = isinstance(value, str) and cls in allowlist.layers().values()
    return initializers.get(value) if is_named or callable(value) else value


def _replaced(module: nn.Module, given: set[int], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """What has been put in place of the layers that a constructor or `declare` makes."""
    for key, child in module._modules.items():
        if child is None or id(child) in given:
            continue
        if key in replaced_children(module):
            yield prefix + key, child
        else:
            yield from _replaced(child, given, f"{prefix}{key}.")


def _site(site: Site) -> list[Any]:
    return [os.path.basename(site.file), site.line]


@contextmanager
def _as_save_error(culprit: str) -> Iterator[None]:
    try:
        yield
    except UnsavableError as error:
        raise ValueError(f"cannot save {culprit}: {error}. {_HINT}") from None
