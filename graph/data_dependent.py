"""Sizes that depend on values, such as the length of `x[keep]`, from a call to a model's steps.

While composing, each has a `DataDependentName`, which no other size shares. A model gives them
plain names of its own, and reads each from the result of the step that makes it.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from ..functional.trees.containers import deep_new
from ..functional.trees.leaves import leaves_of
from ..shapes.dims import (
    DataDependentName,
    Dim,
    data_dependent_names,
    data_dependent_size,
    evaluate,
    name_of,
    names_in,
)
from ..shapes.errors import ShapeError
from ..shapes.requirements import Requirement
from ..shapes.spec import Spec
from .steps import NewSizes, Slot, Step, fill, with_releases
from .symbol import Node, Symbol, ancestry, composing

_CHOICES = 16


class Renaming(dict[str, Any]):
    """The sizes to put in place of some names. Any other name stands for itself."""

    def __missing__(self, name: str) -> Any:
        return Dim.named(name)

    def spec(self, spec: Spec) -> Spec:
        return Spec([evaluate(size, self) for size in spec.shape], spec.dtype)

    def requirement(self, needed: Requirement) -> Requirement:
        return replace(needed, left=evaluate(needed.left, self), right=evaluate(needed.right, self))


class PlainNames(Renaming):
    """Calls data-dependent sizes `n`, `n_1` and so on as it meets them, avoiding inputs' names."""

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self._taken = set(names_in(_sizes_in(inputs)))
        self._counter = itertools.count(1)

    def __missing__(self, name: str) -> Any:
        if not isinstance(name, DataDependentName):
            return Dim.named(name)
        plain = name.stem
        while plain in self._taken:
            plain = f"{name.stem}_{next(self._counter)}"
        self._taken.add(plain)
        return self.setdefault(name, Dim.named(plain))


def name_new_sizes(node: Node, result: Any) -> Any:
    """`result`, in which each size that the call's arguments lack has a name of its own."""
    new = names_in(_sizes_in(result)) - _given_to(node)
    if not new:
        return result
    # A shape rule has called a size "n". At another call it may be another number.
    declared = sorted(new - data_dependent_names(map(Dim.named, new)))
    renaming = Renaming({name: data_dependent_size(name, declared=True) for name in declared})
    result = deep_new(result, lambda v: renaming.spec(v) if isinstance(v, Spec) else v)
    node.requirements = [*map(renaming.requirement, node.requirements)]
    if composing.stack:
        return result

    # A model sees only the result, and cannot tell `n` and `m` from an axis of size `n+m`.
    visible = _given_to(node) | {name_of(size) for size in _sizes_in(result)}

    def readable(size: Any) -> Any:
        hidden = sorted(data_dependent_names([size]) - visible)
        return hidden[0].formulas.setdefault(size, data_dependent_size()) if hidden else size

    result = deep_new(
        result, lambda v: Spec(map(readable, v.shape), v.dtype) if isinstance(v, Spec) else v
    )
    for name in _made(node, [v for v in leaves_of(result) if isinstance(v, Spec)]):
        name.sources.append(node)
    return result


def add_hint(error: ShapeError) -> None:
    """Say why two sizes do not agree, if one of them depends on values."""
    sizes = [x.shape[axis] for x, axis in error.blame if isinstance(x, Symbol)]
    if error.hint is None and len(sizes) > 1 and (names := data_dependent_names(sizes)):
        error.hint = (
            f"{min(names)} depends on values, so it agrees only with itself; select with the same "
            "mask on both sides, or state the size with .reshape, which the model then checks"
        )


def with_size_sources(nodes: list[Node]) -> list[Node]:
    """`nodes`, and any call that they need only for a size, as `x / x[keep].shape[0]` does."""
    known = set(nodes)
    waiting = list(nodes)
    while waiting:
        user = waiting.pop()
        for name in sorted(_borrowed_by(user)):
            if any(source in known and source.serial < user.serial for source in name.sources):
                continue
            earlier = [source for source in name.sources if source.serial < user.serial]
            if not earlier:
                raise ValueError(
                    f"the call at {user.site} uses {name}, a number that a layer works out from "
                    "values; have that layer return it as a tensor"
                )
            # Prefer a source that needs no further input.
            choices = (ancestry([source], known) for source in earlier[-_CHOICES:])
            added = min(choices, key=lambda more: sum(node.target is None for node in more))
            known.update(added)
            waiting += added
    return nodes if len(known) == len(nodes) else ancestry(known)


def names_made_by(nodes: Iterable[Node]) -> frozenset[DataDependentName]:
    return data_dependent_names(size for node in nodes for size in _sizes_in(node.specs))


def with_new_sizes(graph: Any, nodes: Sequence[Node], inputs: Sequence[Symbol]) -> Any:
    """`graph` with plain names for its data-dependent sizes, and steps that bind them."""
    calls = [node for node in nodes if node.target is not None]
    known = names_made_by(calls)
    if not known and not any(_assumed_by(node, known) for node in calls):
        return graph
    binder = _Binder(graph, inputs, known)
    steps = [*map(binder.step, calls, graph.steps)]
    rename = binder.plain.requirement
    return replace(
        graph,
        steps=with_releases(steps, graph.output_slots),
        specs=binder.specs,
        requirements=tuple(r for r in graph.requirements if known.isdisjoint(r.names)),
        asserted={slot: tuple(map(rename, claims)) for slot, claims in graph.asserted.items()},
    )


class _Binder:
    """Rewrites a graph's steps, in order."""

    def __init__(self, graph: Any, inputs: Sequence[Symbol], known: frozenset[str]) -> None:
        self.plain = PlainNames(inputs)
        self.specs = tuple(spec and self.plain.spec(spec) for spec in graph.specs)
        self._known, self._composed = known, graph.specs
        self._values = [self.plain, *map(Slot, range(1, len(graph.specs)))]  # as `fill` takes them
        self._slots: dict[str, int] = {}  # for each name, the latest result that it is read from
        self._totals = {
            name_of(x.size_from_values(what)): (index, what)
            for index, x in enumerate(inputs)
            for what in ("count_nonzero", "sum")
        }
        self._requirements = defaultdict[str, list[Any]](list)
        for needed in graph.requirements:
            for name in needed.names & known:
                renamed = self.plain.requirement(needed)
                self._requirements[name].append((renamed, tuple(sorted(renamed.names))))

    def step(self, node: Node, step: Step) -> Step:
        args, kwargs = fill((step.args, step.kwargs), self._values)
        # To read the result that gives a size keeps its step in the model, and ahead of this one.
        reads = (*step.reads, *(self._slots[name] for name in sorted(_borrowed_by(node))))
        step = replace(step, args=args, kwargs=kwargs, reads=reads)

        slots = [slot for slot in step.writes if slot is not None]
        made = _made(node, [self._composed[slot] for slot in slots])
        assumed = _assumed_by(node, self._known)
        if not made and not assumed:
            return step
        self._slots |= {name: slots[index] for name, (index, _) in made.items()}
        plain = {name: str(self.plain[name]) for name in made}
        new_sizes = NewSizes(
            tuple((plain[name], slots[index], axis) for name, (index, axis) in made.items()),
            tuple((slot, self.specs[slot].shape) for slot in slots),
            {plain[name]: self._requirements[name] for name in made},
            tuple((plain[name], *self._totals[name]) for name in made if name in self._totals),
            " and ".join(str(self.plain.requirement(needed)) for needed in assumed),
        )
        return replace(step, new_sizes=new_sizes, is_simple=False)


def sizes_for_a_call(steps: Iterable[Step], given: Sequence[Any]) -> dict[str, Dim]:
    """What one call of a model on the symbols `given` has for the model's data-dependent sizes."""
    sizes = {}
    for new in (step.new_sizes for step in steps if step.new_sizes is not None):
        for name, *_ in new.places:
            sizes[name] = data_dependent_size(re.sub(r"_\d+$", "", name))
        for name, index, what in new.totals:
            if isinstance(given[index], Spec):
                sizes[name] = given[index].size_from_values(what)
    return sizes


def _sizes_in(tree: Any) -> list[Any]:
    return [size for v in leaves_of(tree) for size in (v.shape if isinstance(v, Spec) else [v])]


def _given_to(node: Node) -> frozenset[str]:
    return names_in(_sizes_in((node.args, node.kwargs)))


def _made(node: Node, results: Sequence[Spec]) -> dict[DataDependentName, tuple[int, int]]:
    """The sizes that a call makes, each with a result and an axis that it can be read from."""
    given = _given_to(node)
    return {
        name: (index, axis)
        for index, spec in enumerate(results)
        for axis, name in enumerate(map(name_of, spec.shape))
        if isinstance(name, DataDependentName) and name not in given
    }


def _borrowed_by(node: Node) -> frozenset[DataDependentName]:
    """The data-dependent sizes that a call is given as numbers, and not in any tensor's shape."""
    leaves = leaves_of((node.args, node.kwargs))
    numbers = data_dependent_names(leaves)
    return numbers and numbers - names_in(_sizes_in([v for v in leaves if isinstance(v, Spec)]))


def _assumed_by(node: Node, known: frozenset[str]) -> list[Requirement]:
    """A call's requirements on sizes that exist only inside it, so that no model can check them."""
    return [r for r in node.requirements if data_dependent_names((r.left, r.right)) - known]
