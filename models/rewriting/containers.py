"""Keeps a converted model's containers, and the record of their calls, through a rewrite."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import nn

from ...functional.trees.containers import deep_new
from ...graph import Input, Model, Symbol
from ...graph.data_dependent import with_size_sources
from ...graph.graph import ModuleCall
from ...graph.steps import FIRST_VALUE, Slot, Step
from ...graph.submodules.by_mode import needed_steps
from ...graph.submodules.container import Container, containers_in
from ...graph.symbol import ancestry, symbols_in


def layer_names(model: Model) -> list[str]:
    """The paths of the layers that `model`'s steps call."""
    return list(dict.fromkeys(step.name for step in model._graph.steps if step.function is None))


def merge_members(model: Model, fresh: Model) -> None:
    """Put `fresh`'s layers in `model`, in the places of those that `model` calls now."""
    new = {path: fresh.get_submodule(path) for path in layer_names(fresh)}
    old = {model.get_submodule(path): path for path in layer_names(model)}
    for call in model._graph.module_calls:  # a container stays if layers were only added after it
        old.pop(model.get_submodule(call.path), None)
    for _, owner in list(containers_in(model)):
        for key, child in list(owner._modules.items()):
            if child in old and old[child] in new:
                owner._modules[key] = new[old[child]]
            elif child in old:
                del owner._modules[key]
    add_missing(model, fresh)


def add_missing(owner: nn.Module, fresh: nn.Module) -> None:
    """Add the layers, parameters and buffers of `fresh` to `owner`, at the same paths."""
    for key, child in fresh._modules.items():
        present = owner._modules.setdefault(key, child)
        if present is not child and isinstance(present, Container) and isinstance(child, Container):
            add_missing(present, child)
        elif present is not child:
            raise ValueError(f"a new layer cannot be named {key!r}: a submodule has that name")
    owner._parameters.update(fresh._parameters)
    owner._buffers.update(fresh._buffers)


def keep_only(model: Model, fresh: Model) -> None:
    """Give `model` the members of `fresh` and no others. Containers keep their classes' names."""
    before = dict(containers_in(model))
    for path, owner in containers_in(fresh):
        if isinstance(old := before.get(path), Container):
            vars(owner).update(_class_name=old._class_name, training=old.training)
        if path in before:
            owner._non_persistent_buffers_set |= before[path]._non_persistent_buffers_set
    take_members(model, fresh)


def take_members(model: Model, source: nn.Module) -> None:
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(model)[table] = vars(source)[table]
    model._specialize()  # whether it can be indexed depends on its members


def set_module_calls(
    model: Model, inputs: Sequence[Input], outputs: Any, calls: Sequence[ModuleCall]
) -> None:
    """Keep `calls`, which hold symbols, in the model that was made from `inputs` and `outputs`."""
    used = with_size_sources(ancestry(x.node for x in symbols_in((inputs, outputs))))
    nodes = [node for node in used if node.target is not None]
    writes = {node: step.writes for node, step in zip(nodes, model._graph.steps, strict=True)}
    writes |= {x.node: (slot,) for slot, x in enumerate(inputs, FIRST_VALUE)}

    def slot_of(x: Any) -> Slot | None:
        slot = writes[x.node][x.index] if isinstance(x, Symbol) and x.node in writes else None
        return None if slot is None else Slot(slot)

    kept = [
        ModuleCall(call.path, *deep_new((call.inputs, call.outputs), slot_of))
        for call in calls
        if any(map(slot_of, symbols_in(call.outputs)))
    ]
    model._graph = replace(model._graph, module_calls=tuple(kept))


def call_as_layer(model: Model, path: str, *, after: bool) -> None:
    """Add a step named `path` for each call of the container there, for a rewrite to replace.

    The step takes the place of the container's own steps or, with `after`, follows them.
    """
    graph = model._graph
    steps, specs = list(graph.steps), list(graph.specs)
    inside = [call for call in graph.module_calls if f"{call.path}.".startswith(f"{path}.")]
    outside = [call for call in graph.module_calls if call not in inside]
    for call in [call for call in inside if call.path == path]:
        result = call.outputs
        writers = (i for i, s in enumerate(steps) if s.writes == (getattr(result, "index", -1),))
        last = max(writers, default=None)
        given = [Slot(len(specs))] if after else call.inputs
        if last is None or len(given) != 1 or given[0] is None:
            raise ValueError(
                f"{path} does not turn one tensor into another, so only the layers inside it can "
                "be replaced; change the torch module before you convert it"
            )
        step = Step(path, None, (*given,), {}, (given[0].index,), (result.index,), steps[last].site)
        steps[last : last + 1] = [replace(steps[last], writes=step.reads)] * after + [step]
        specs.append(specs[result.index])
        moved = {result.index: given[0]}
        inside = [
            own._replace(outputs=deep_new(own.outputs, partial(_moved, moved))) for own in inside
        ]
    steps = needed_steps(steps, graph.output_slots)
    read = {*graph.output_slots, *(slot for step in steps for slot in step.reads)}
    model._graph = replace(
        graph,
        steps=tuple(steps),
        weights=tuple(weight for weight in graph.weights if weight[0] in read),
        specs=tuple(specs),
        module_calls=(*outside, *inside * after),
    )


def _moved(places: dict[int, Slot], slot: Slot) -> Slot:
    return places.get(slot.index, slot)
