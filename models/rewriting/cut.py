"""Makes a model that stops at a layer."""

from __future__ import annotations

from copy import deepcopy
from dataclasses import replace
from typing import Any

from ...functional.trees.containers import deep_flatten, deep_new
from ...functional.trees.leaves import leaves_of
from ...graph import Layer, Model
from ...graph.layer import describe
from ...graph.steps import FIRST_VALUE
from ...shapes.dims import Dim, names_in
from ...shapes.errors import unknown_name
from .inline import Inliner
from .replay import Call, require_model


def cut(model: Model, *, after: Any = None, before: Any = None) -> Model:
    """A copy of `model` that returns a layer's output or input, without the layers after it.

    It takes the same inputs, but those that it no longer needs may be left out. A layer that is
    called several times gives a tuple, one for each call.

    Args:
        after: A layer's path, or a container of paths, whose outputs to return.
        before: Likewise, but for the layer's first argument. Give one of the two.

    Examples:
        >>> model = rv.Sequential("batch 4", L.Dense(8), L.Dense(2, name="head"))
        >>> rv.cut(model, before="head")(torch.ones(1, 4)).shape
        torch.Size([1, 8])
    """
    require_model(model, "cut")
    if (after is None) == (before is None):
        raise TypeError('cut takes one of after= and before=, as in cut(model, before="head")')
    places = before if after is None else after
    known = [path for path, _ in model.named_modules(remove_duplicate=False) if path]
    for path in deep_flatten(places)[0].values():
        if not isinstance(path, str):
            raise TypeError(f"cut takes the paths of layers, as text; got {type(path).__name__}")
        if path not in known:
            raise unknown_name("layer", path, known)
    copy = deepcopy(model)
    _Cutting(copy, places, after=after is not None).apply()
    _make_unused_inputs_optional(copy)
    return copy


def _make_unused_inputs_optional(model: Model) -> None:
    """Make an input optional if the model needs neither its values nor its named sizes."""
    graph, ports = model._graph, list(model._entry.ports)
    read = {*graph.output_slots, *(slot for step in graph.steps for slot in step.reads)}
    used = [port for slot, port in enumerate(ports, FIRST_VALUE) if slot in read]
    needed = names_in(leaves_of([(step.args, step.kwargs) for step in graph.steps]))
    needed |= names_in(size for port in used for size in port.spec.shape)
    needed |= names_in(size for r in graph.requirements for size in (r.left, r.right))
    bound = {size for port in used if not port.is_optional for size in port.spec.shape}
    unbound = {name for name in needed if Dim.named(name) not in bound}
    for index, port in enumerate(ports):
        is_needed = FIRST_VALUE + index in read or unbound & names_in(port.spec.shape)
        if not is_needed and any(not other.is_optional for other in used):
            ports[index] = replace(port, is_optional=True)
    model._entry.ports = tuple(ports)
    model._specialize()


class _Cutting(Inliner):
    keeps_unused = False

    def __init__(self, model: Model, places: Any, *, after: bool) -> None:
        super().__init__(model)
        self._places, self._after = places, after
        self._seen: dict[str, list[Any]] = {path: [] for path in deep_flatten(places)[0].values()}

    def call(self, call: Call) -> Any:
        if not isinstance(call.target, Layer):
            return super().call(call)
        inside = [path for path in self._seen if path.startswith(f"{call.path}.")]
        # Inlining would fix the layer's own dropout in its current train/eval mode.
        if inside and (not self.can_inline(call) or vars(call.target).get("dropout")):
            raise ValueError(
                f"{inside[0]} runs inside {describe(call.target, call.path)}, which cannot be "
                f"taken apart; cut at {call.path}, or read the value with a forward hook"
            )
        result = self.inline(call) if inside else super().call(call)
        if call.path in self._seen:
            first = (*call.args, *call.kwargs.values())[0]
            self._seen[call.path].append(result if self._after else first)
        return result

    def outputs(self, result: Any) -> Any:
        for call in self.module_calls:
            value = call.outputs if self._after else next(iter(call.inputs), None)
            if call.path in self._seen and value is not None:
                self._seen[call.path].append(value)
        for path, values in self._seen.items():
            if not values:
                raise ValueError(f"the model never calls {path}")
        found = {path: v[0] if len(v) == 1 else tuple(v) for path, v in self._seen.items()}
        return deep_new(self._places, found.__getitem__)
