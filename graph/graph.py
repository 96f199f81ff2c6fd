"""Flattens the nodes between a model's inputs and outputs into plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..functional.trees.containers import deep_flatten, deep_new
from ..functional.trees.leaves import leaves_of
from ..functional.trees.nodes import format_path
from ..ops.table import operation_name
from ..shapes.dims import names_in
from ..shapes.errors import format_shape
from ..shapes.requirements import Requirement
from ..shapes.spec import Spec
from .constants import MODEL_DTYPE
from .data_dependent import names_made_by, with_new_sizes, with_size_sources
from .errors.history import label_of
from .errors.unsupported_calls import refuse_partial_no_grad
from .inputs import Input
from .layer import Layer, name_layers
from .steps import DEVICE, DTYPE, FIRST_VALUE, Slot, Step, fill, with_releases
from .submodules.by_mode import ByMode
from .symbol import INPUT_DEVICE, Node, Symbol, ancestry, symbols_in

_CASTS = ("float", "double", "half", "bfloat16")


class ModuleCall(NamedTuple):
    """The slots that went into and came out of a torch module whose `forward` became steps."""

    path: str
    inputs: list[Any]
    outputs: Any


@dataclass(frozen=True)
class Graph:
    """What a model computes. It holds no layer, tensor or symbol, so it copies and pickles freely.

    The inputs fill the slots from `FIRST_VALUE`, in order.
    """

    steps: tuple[Step, ...]
    specs: tuple[Spec | None, ...]  # for each slot
    outputs: Any  # a container of slots
    constants: dict[int, str]  # slot, and the name of the model's buffer that fills it
    fixed_dtype: frozenset[str]  # the constants whose dtype `model.to(dtype)` leaves alone
    requirements: tuple[Requirement, ...]
    asserted: dict[int, tuple[Requirement, ...]]  # the requirements from assertions, by slot
    weights: tuple[tuple[int, str], ...] = ()  # slot, and the path of the parameter or buffer
    module_calls: tuple[ModuleCall, ...] = ()
    depends_on_mode: bool = False  # some steps run only in training, or only in evaluation

    @property
    def output_slots(self) -> list[int]:
        return [slot.index for slot in leaves_of(self.outputs)]

    def value_slots(self, inputs: int) -> list[int]:
        """The slots of the inputs, the constants, the weights and the steps' results, in turn."""
        return [
            *range(FIRST_VALUE, FIRST_VALUE + inputs),
            *self.constants,
            *(slot for slot, _ in self.weights),
            *(slot for step in self.steps for slot in step.writes if slot is not None),
        ]

    def run_on_symbols(
        self,
        inputs: Sequence[Any],
        tensors: Mapping[str, Any],
        sizes: Any,
        dtype: Any,
        call: Callable[[Step, tuple[Any, ...], dict[str, Any]], Sequence[Any]],
    ) -> list[Any]:
        """The value of every slot. `call` is given each step, and returns its result's leaves.

        `tensors` holds the constants and the weights, by name.
        """
        values = [sizes, INPUT_DEVICE, dtype, *inputs]
        values += [None] * (len(self.specs) - len(values))
        for index, name in (*self.constants.items(), *self.weights):
            values[index] = tensors[name]
        for step in self.steps:
            leaves = call(step, *fill((step.args, step.kwargs), values))
            for slot, leaf in zip(step.writes, leaves, strict=True):
                if slot is not None:
                    values[slot] = leaf
            if step.new_sizes is not None:
                step.new_sizes.rename(values)
        return values


class Flattener:
    """Makes the `graph`, and gathers the `layers`, `constants` and `weights` that it names."""

    def __init__(self, inputs: list[Input], outputs: Any) -> None:
        nodes = with_size_sources(ancestry([*(x.node for x in inputs), *_output_nodes(outputs)]))
        refuse_partial_no_grad(nodes)
        self.layers = name_layers(node.target for node in nodes)
        self.constants: dict[str, torch.Tensor] = {}
        self.weights: dict[str, torch.Tensor] = {}
        self._names = names_in(size for x in inputs for size in x.shape)
        self._specs: list[Spec | None] = [None] * FIRST_VALUE
        self._slots: dict[Any, int] = {}
        self._constant_slots: dict[int, str] = {}
        self._names |= names_made_by(nodes)
        self._absent = {x.node for x in inputs if x.default is None}

        for x in inputs:
            self._new_slot((x.node, 0), Spec(x.shape, x.dtype))
        steps, weights = [], []
        requirements: list[Requirement] = []
        asserted = {}
        for node in nodes:
            if node.target is not None:
                steps.append(self._step(node))
            elif "path" in node.kwargs:
                self.weights[node.kwargs["path"]] = node.kwargs["tensor"]
                weights.append((self._new_slot((node, 0), node.specs[0]), node.kwargs["path"]))  # type: ignore[arg-type]
            elif (node, 0) not in self._slots:
                name = node.kwargs.get("name") or format_shape(node.specs[0].shape)  # type: ignore[union-attr]
                raise ValueError(
                    f"an output is not connected to the model's inputs: it needs the input {name} "
                    f"made at {node.site}, which is not among them"
                )
            for needed in node.requirements:
                requirements.append(needed.of(f"{label_of(node, self.layers)} at {node.site}"))
            for index, claims in node.asserted.items():
                asserted[self._slots[node, index]] = self._checkable(claims)
                requirements += claims

        template = deep_new(outputs, self._template)
        self.graph = Graph(
            with_releases(steps, (slot.index for slot in leaves_of(template))),
            tuple(self._specs),
            template,
            self._constant_slots,
            _fixed_dtype(steps, self._constant_slots),
            self._checkable(requirements),
            asserted,
            tuple(weights),
            depends_on_mode=any(isinstance(layer, ByMode) for layer in self.layers),
        )
        self.graph = with_new_sizes(self.graph, nodes, inputs)

    def _checkable(self, requirements: list[Requirement]) -> tuple[Requirement, ...]:
        """The requirements on this model's own axes, without duplicates."""
        distinct: dict[tuple[Any, ...], Requirement] = {}
        for needed in requirements:
            if needed.names <= self._names:
                distinct.setdefault((needed.left, needed.relation, needed.right), needed)
        return tuple(distinct.values())

    def _step(self, node: Node) -> Step:
        is_layer = isinstance(node.target, Layer)
        name = self.layers[node.target] if is_layer else operation_name(node.target)
        if not is_layer and any(x.node in self._absent for x in node.inputs):
            raise ValueError(
                f"{name} at {node.site} takes an input whose default is None, which only a layer "
                "can take; give that input a number or a tensor as its default"
            )
        for leaf in leaves_of((node.args, node.kwargs)):
            if not names_in([leaf]) <= self._names:
                raise ValueError(f"{name} at {node.site} uses {leaf}, which no input's shape gives")

        args, kwargs = deep_new((node.args, node.kwargs), self._template)
        return Step(
            name,
            None if is_layer else node.target,
            args,
            kwargs,
            reads=tuple(v.index for v in leaves_of((args, kwargs)) if isinstance(v, Slot)),
            writes=tuple(
                None if spec is None else self._new_slot((node, index), spec)
                for index, spec in enumerate(node.specs)
            ),
            site=node.site,
            is_container=node.is_container,
            scalars=tuple(node.scalars.items()),
            is_simple=not kwargs and all(isinstance(arg, Slot) for arg in args),
        )

    def _template(self, leaf: Any) -> Any:
        if isinstance(leaf, Symbol):
            return Slot(self._slots[leaf.node, leaf.index])
        if isinstance(leaf, torch.Tensor):
            if id(leaf) not in self._slots:
                name = f"constant_{len(self.constants)}"
                self.constants[name] = leaf.clone()
                self._constant_slots[self._new_slot(id(leaf), Spec(leaf.shape, leaf.dtype))] = name
            return Slot(self._slots[id(leaf)])
        if leaf is INPUT_DEVICE:
            return Slot(DEVICE)
        return Slot(DTYPE) if leaf is MODEL_DTYPE else leaf

    def _new_slot(self, key: Any, spec: Spec) -> int:
        self._slots[key] = len(self._specs)
        self._specs.append(spec)
        return self._slots[key]


def _fixed_dtype(steps: list[Step], constants: dict[int, str]) -> frozenset[str]:
    """The constants that are used only with values of an explicit dtype, such as `x.float()`."""
    chosen: set[int | None] = set()
    follows: set[int] = set()
    for step in steps:
        dtypes = [v for v in leaves_of((step.args, step.kwargs)) if isinstance(v, torch.dtype)]
        is_cast = step.name in _CASTS or any(dtype.is_floating_point for dtype in dtypes)
        sources = step.reads[1:] if step.name in ("to", "type_as") else step.reads
        if step.function is not None and (is_cast or not chosen.isdisjoint(sources)):
            chosen.update(step.writes)
        else:
            follows.update(step.reads)
    read = {slot for step in steps for slot in step.reads}
    return frozenset(name for slot, name in constants.items() if slot in read - follows)


def _output_nodes(outputs: Any) -> list[Node]:
    leaves = deep_flatten(outputs)[0]
    if not leaves:
        raise ValueError("a model needs at least one output")
    for path, leaf in leaves.items():
        if not isinstance(leaf, Symbol):
            where = f"the output at {format_path(path)}" if path else "the output"
            uncalled = "; call the layer on a symbol" if isinstance(leaf, Layer) else ""
            raise TypeError(
                f"{where} is a {type(leaf).__name__}, not a symbol, so it is not connected to the "
                f"inputs{uncalled}"
            )
    return [symbol.node for symbol in symbols_in(outputs)]
