"""Composes the model that a file describes, on the meta device. Nothing in the file is trusted."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ... import initializers
from ...functional.trees.containers import deep_new
from ...functional.trees.leaves import leaves_of
from ...graph import Input, Layer, Model, Symbol
from ...graph.data_dependent import Renaming
from ...graph.graph import ModuleCall
from ...graph.recording import record
from ...graph.steps import fill
from ...graph.submodules.paths import weight_symbol
from ...graph.symbol import symbols_in
from ...shapes.callsite import Site
from ...shapes.dims import Dim
from ...shapes.errors import format_dtype
from ...shapes.patterns import parse
from ...shapes.requirements import Requirement
from ...shapes.symbolic import Symbolic
from ..rewriting.containers import layer_names, set_module_calls, take_members
from ..rewriting.replay import TemporaryNames
from ..rewriting.rewrite import replace_child
from . import allowlist, limits
from .arguments import construct, defaults
from .converted import build_members, placeholder, stand_ins
from .json_values import decode, decode_new_sizes, users_class
from .to_json import as_saved
from .torch_modules import construct_module

Record = Mapping[str, Any]

_COPY_COST = 16  # in steps, for each layer of a stacked torch module


def rebuild(
    records: list[Record], read: Callable[[str], Tensor], classes: Mapping[str, type]
) -> Model:
    """The model that the last record describes. `read` gives a constant's tensor by name."""
    _check_size(records)
    rebuilder = _Rebuilder(records, read, classes)
    model = rebuilder.layer(len(records) - 1)
    if not isinstance(model, Model):
        raise ValueError("its last layer is not a model")
    for index, layer in rebuilder.layers.items():
        if isinstance(layer, Layer):
            layer.name = _optional_text(records[index]["name"])
    return model


def _check_size(records: list[Record]) -> None:
    """Count the calls that composing would make, which nesting can make exponential."""
    calls: list[int] = []
    depths: list[int] = []
    for entry in records:
        steps, named = entry.get("steps", []), entry.get("layers", {})
        limits.at_most(len(steps) + len(entry.get("inputs", [])), limits.CALLS, "steps")
        used = _references([entry.get("arguments"), entry.get("replaced"), entry.get("members")])
        used += _references([named[step["layer"]] for step in steps if "layer" in step])
        if not all(type(index) is int and 0 <= index < len(calls) for index in used):
            raise ValueError("a layer refers to one that does not come before it")
        own = sum(max(step["results"], 1) for step in steps)
        own += len(str(entry.get("arguments"))) // 1000  # every call may go through a long list
        copies = entry["arguments"].get("num_layers", 1) if "torch" in entry else 1
        each = 1 + own + sum(calls[index] for index in used)
        calls.append(each * _COPY_COST * copies if copies > 1 else each)
        depths.append(1 + max((depths[index] for index in used), default=0))
        limits.at_most(calls[-1], limits.CALLS, "steps and layers")
        limits.at_most(depths[-1], limits.NESTING, "nesting")


def _references(data: Any) -> list[Any]:
    if isinstance(data, dict) and data.keys() == {"layer"} and isinstance(data["layer"], int):
        return [data["layer"]]
    children = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    return [index for child in children for index in _references(child)]


class _Rebuilder:
    def __init__(
        self, records: list[Record], read: Callable[[str], Tensor], classes: Mapping[str, type]
    ) -> None:
        self._records, self._read, self._classes = records, read, classes
        self._constants: set[str] = set()
        self.layers: dict[int, nn.Module] = {}

    def layer(self, index: int) -> nn.Module:
        entry = self._records[index]
        if index not in self.layers and "torch" in entry:
            self.layers[index] = construct_module(entry["torch"], self._arguments(entry))
        elif index not in self.layers:
            made = self._model(entry) if entry.get("class") == "Model" else self._construct(entry)
            made.name, made._site = _optional_text(entry["name"]), _site(entry["site"])
            self.layers[index] = made
        return self.layers[index]

    def _decode(self, data: Any, **tables: Callable[[int], Any]) -> Any:
        return decode(data, lambda kind, index: tables[kind](index), self._classes)

    def _arguments(self, entry: Record) -> dict[str, Any]:
        return {k: self._decode(v, layer=self.layer) for k, v in entry["arguments"].items()}

    def _construct(self, entry: Record) -> Layer:
        if "custom" in entry:
            cls = users_class(entry["custom"], self._classes)
        elif (cls := allowlist.layers().get(entry["class"])) is None:  # type: ignore[assignment]
            raise ValueError(f"it names the layer {entry['class']!r}, which this release lacks")
        if not issubclass(cls, Layer):
            raise ValueError(f"{cls.__name__} is not an rv.Layer")
        layer: Layer = construct(cls, _as_written(self._arguments(entry), cls))
        for path, child in entry["replaced"].items():
            _install(layer, path.split("."), self._decode(child, layer=self.layer))
        return layer

    def _model(self, entry: Record) -> Model:
        inputs = [self._input(port) for port in entry["inputs"]]
        values: list[Any] = [*inputs]
        values += [self._tensor(key).to(self._decode(dtype)) for key, dtype in entry["constants"]]
        sizes = Renaming()
        values += [_weight(entry["dtype"], *weight) for weight in entry.get("weights", [])]
        is_converted = "members" in entry
        classes = (
            {**stand_ins(entry["outputs"]), **self._classes} if is_converted else self._classes
        )
        with TemporaryNames(keep_dots=is_converted) as names:
            for step in entry["steps"]:
                if "layer" in step:
                    target = self._decode(entry["layers"][step["layer"]], layer=self.layer)
                    if not isinstance(target, Layer):
                        raise ValueError(f"it calls {step['layer']}, which is not a layer")
                    names.give(target, step["layer"])
                elif (target := allowlist.operations().get(step["function"])) is None:
                    raise ValueError(f"it calls {step['function']!r}, which a file may not name")
                values += self._call(target, step, values, sizes)
            for number, *claim in entry["asserted"]:
                values[number].require([sizes.requirement(_requirement(*self._decode(claim)))])
            outputs = decode(entry["outputs"], lambda _, index: values[index], classes)
            signature = deep_new(self._decode(entry["signature"]), inputs.__getitem__)
            model = names.compose(signature, outputs, seed=entry["seed"], device="meta")
        if is_converted:
            self._add_members(model, entry["members"])
            calls = self._decode(entry.get("module_calls", []), value=values.__getitem__)
            set_module_calls(model, inputs, outputs, [ModuleCall(*call) for call in calls])
        ports = zip(model._entry.ports, entry["inputs"], strict=True)
        model._entry.ports = tuple(
            replace(p, follows_model=bool(r["follows_model"])) for p, r in ports
        )
        model._dtype = self._decode({"dtype": entry["dtype"]})
        return model

    def _add_members(self, model: Model, members: Record) -> None:
        """Give `model` its tree of containers, which must hold all that its steps use."""
        tree = build_members(members, lambda x: self._decode(x, layer=self.layer), self._tensor)
        for name in model._graph.constants.values():
            tree.register_buffer(name, model._buffers[name], persistent=False)
        modules = dict(tree.named_modules(remove_duplicate=False))
        for path in layer_names(model):
            if modules.get(path) is not model.get_submodule(path):
                raise ValueError(f"it calls {path}, which is not among its members")
        tensors: dict[str, Tensor] = dict(tree.named_parameters(remove_duplicate=False))
        tensors |= tree.named_buffers(remove_duplicate=False)
        for slot, path in model._graph.weights:
            if path not in tensors or tensors[path].shape != model._graph.specs[slot].shape:  # type: ignore[union-attr]
                raise ValueError(f"it reads {path}, which is not among its members")
        take_members(model, tree)
        model._is_converted = True

    def _input(self, port: Record) -> Input:
        default = self._decode(port["default"]) if "default" in port else ...
        if "default_tensor" in port:
            default = self._tensor(port["default_tensor"])
        x = Input(limits.pattern(parse(port["axes"])), port["dtype"], port["name"], default=default)
        x.node.site = _site(port["site"])
        limits.sizes(x)
        return x

    def _tensor(self, key: str) -> Tensor:
        if key in self._constants:  # each use would be another copy
            raise ValueError(f"it uses the constant {key} twice")
        self._constants.add(key)
        return self._read(key)

    def _call(self, target: Any, step: Record, values: list[Any], sizes: Renaming) -> list[Symbol]:
        args = tuple(self._decode(step["args"], value=values.__getitem__))
        kwargs = {k: self._decode(v, value=values.__getitem__) for k, v in step["kwargs"].items()}
        _require_symbolic(step.get("function", ""), target, args, kwargs)
        limits.sizes((args, kwargs))
        args, kwargs = fill((args, kwargs), [sizes])
        results = symbols_in(record(target, args, kwargs, _site(step["site"])))
        limits.sizes(results)
        if len(results) != step["results"]:
            raise ValueError(f"a step gives {len(results)} tensors, not {step['results']}")
        sizes.update(decode_new_sizes(step, results))
        return results


def _weight(model_dtype: str, path: str, kind: str, shape: list[int], dtype: str) -> Symbol:
    """Like a layer's weights, one that has the model's dtype is composed in the default dtype."""
    default = format_dtype(torch.get_default_dtype())
    return weight_symbol(path, placeholder(kind, shape, default if dtype == model_dtype else dtype))


def _require_symbolic(function: str, target: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Reject a step that would be computed here, or a file could run arithmetic on any values."""
    is_inferred = function.startswith("torch.") or getattr(target, "shape_rule", None) is not None
    if not is_inferred and not any(
        isinstance(leaf, Symbolic) for leaf in leaves_of((args, kwargs))
    ):
        raise ValueError("a step depends on no input")
    if function.startswith("operator.") and not any(isinstance(x, Symbol | Tensor) for x in args):
        raise ValueError(f"{function} is given no tensor")


def _as_written(arguments: dict[str, Any], cls: type[Layer]) -> dict[str, Any]:
    """Drop arguments that equal their defaults, so that the layer's `repr` is as it was."""
    known, brief = defaults(cls), {}
    for name, value in arguments.items():
        if name in known and _is_same(value, as_saved(name, known[name], cls)):
            continue
        is_built_in = type(value) in initializers.lookup.BUILT_IN.values()
        is_plain = is_built_in and repr(value).endswith("()")
        brief[name] = value.name if is_plain and cls in allowlist.layers().values() else value
    return brief


def _is_same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and value == default


def _install(module: nn.Module, path: list[str], new: Layer) -> None:
    """Put `new` at `path`, waiting for `declare` if that is what makes the layers on the way."""
    key, *rest = path
    child = module._modules.get(key)
    if child is None and isinstance(module, Layer) and not module._declared:
        declare = module.declare

        def declare_then_install(*args: Any, **kwargs: Any) -> None:
            vars(module).pop("declare", None)
            declare(*args, **kwargs)
            module._declared = True
            _install(module, path, new)

        vars(module)["declare"] = declare_then_install
    elif child is None:
        raise ValueError(f"{type(module).__name__} has no layer {key!r} to replace")
    elif rest:
        _install(child, rest, new)
    else:
        replace_child(module, key, new)


def _requirement(left: Any, relation: Any, right: Any, needed_by: Any) -> Requirement:
    sides_fit = isinstance(left, int | Dim) and isinstance(right, int | Dim)
    if not sides_fit or relation not in ("==", ">=", "%"):
        raise ValueError("a requirement is not a relation between two sizes")
    return Requirement(left, relation, right, str(needed_by))


def _site(site: Any) -> Site:
    file, line = site
    return Site(str(file), int(line))


def _optional_text(name: Any) -> str | None:
    return None if name is None else str(name)
