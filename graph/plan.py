"""A faster way to run a model's steps, for when nothing is looking between its layers.

It calls each `forward` directly, and keeps feature maps channels-last from one convolution to the
next. Whatever has not said that it takes any layout gets a contiguous tensor.

A layer may also offer the plan these methods. A subclass with its own `forward` inherits none.

- `_in_sequence()`: the layers that it runs in turn, which the plan then runs itself.
- `_after(previous)`: one function that does the work of `previous` and then its own, or None.
- `_within_plan(takes_loose)`: a nested model's own plan.
- `_is_per_sample()`: whether it treats each sample alone in any mode, keeps nothing, and gives its
  result in new memory. It may then be run on slices of a batch, an empty one included.
- `_overwriting()`: a `forward` that may put its result in the memory of its second argument.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

from .graph import Graph
from .layer import Layer, attachments
from .layouts import into_channels_last, to_contiguous
from .rules import ignores_layout
from .slicing import sliced
from .steps import FIRST_VALUE, Step, with_releases

_forward = attrgetter("forward")


class Plan:
    """The steps that `model` runs while `is_current` and `is_unobserved`.

    A value is *loose* if it may be channels-last.

    Args:
        takes_loose: The model runs inside another's plan, and its inputs are loose.
        may_give_loose: Likewise for its outputs.
    """

    def __init__(
        self, model: Any, *, takes_loose: bool = False, may_give_loose: bool = False
    ) -> None:
        graph: Graph = model._graph
        self._layers = model._modules
        self._watched: list[nn.Module] = []
        self._tables: list[dict[str, Any]] = []
        self._watch(model)
        self._members = self._current_members()

        self._steps: list[Step] = []
        self._previous: Any = None
        self._per_sample: dict[Any, Callable[[], bool]] = {into_channels_last: lambda: True}
        self._overwriting: dict[Any, Callable[..., Any]] = {}
        inputs = range(FIRST_VALUE, FIRST_VALUE + len(model._entry.ports))
        self._loose = set(inputs if takes_loose else ())
        for step in graph.steps:
            self._add(step, self._layers[step.name] if step.function is None else step.function)
        if graph.steps and not may_give_loose:
            self._make_contiguous(graph.output_slots, graph.steps[-1])
        self.gives_loose = not self._loose.isdisjoint(graph.output_slots)
        self.steps = with_releases(self._steps, graph.output_slots)

    def steps_for(self, model: nn.Module) -> tuple[Step, ...]:
        """Steps that slice the batch and reuse memory, unless the weights are being trained."""
        if self._inferring is None or (torch.is_grad_enabled() and _learns(model)):
            return self.steps
        return self._inferring

    def is_current(self, model: nn.Module) -> bool:
        """Whether the model still holds the layers that this plan calls."""
        return model._modules is self._layers and self._current_members() == self._members

    def is_unobserved(self) -> bool:
        """Whether no hook or tracer would miss a call or see the layout."""
        return not (
            any(chain.from_iterable(map(attachments, self._watched)))
            or torch_module._has_any_global_hook()
            or torch._C._are_functorch_transforms_active()
            or torch._C._get_tracing_state()
        )

    def _current_members(self) -> list[Any]:
        children = chain.from_iterable(map(dict.values, self._tables))
        return [*children, *map(_forward, self._watched)]

    def _watch(self, parent: nn.Module) -> None:
        if parent._modules:
            self._tables.append(parent._modules)
        for child in parent.children():
            self._watched.append(child)
            opened = offer(child, "_within_plan") or offer(child, "_in_sequence")
            if opened or _layout(child) != "contiguous":
                self._watch(child)

    def _add(self, step: Step, target: Any) -> None:
        parts = offer(target, "_in_sequence")
        if parts and parts() and not step.is_container:
            for part in parts():  # each after the first works on the result's slot
                self._add(step, part)
                step = _on_slot(step.writes[0], step)
            return

        gives_loose = not self._loose.isdisjoint(step.reads)
        function = target.forward if isinstance(target, Layer) else target
        if within_plan := offer(target, "_within_plan"):
            function, gives_loose = within_plan(gives_loose)
        elif _layout(target) == "contiguous":
            self._make_contiguous(step.reads, step)
            gives_loose = False
        elif _layout(target) == "channels_last" and step.reads:
            self._steps.append(replace(_on_slot(step.reads[0], step), function=into_channels_last))
            self._loose.add(step.reads[0])
            gives_loose = True

        written = {slot for slot in step.writes if slot is not None}
        (self._loose.update if gives_loose else self._loose.difference_update)(written)
        if is_per_sample := offer(target, "_is_per_sample"):
            self._per_sample[function] = is_per_sample
            if overwriting := offer(target, "_overwriting"):
                self._overwriting[function] = overwriting()
                self._per_sample[self._overwriting[function]] = is_per_sample
        self._append(replace(step, function=function), target)

    def _append(self, step: Step, target: Any) -> None:
        """Add a step, or join it to the one before if nothing else reads that one's result."""
        last, previous, self._previous = self._steps[-1:], self._previous, target
        after = offer(target, "_after")
        if after and last and last[0].is_simple and step.is_simple and last[0].writes == step.reads:
            is_last_use = step.reads[0] in (*step.releases, *step.writes)
            if is_last_use and last[0].function == getattr(previous, "forward", previous):
                joined = None if is_patched(previous) else after(previous)
                if joined is not None:
                    both, known = (last[0], step), self._per_sample
                    known[joined] = lambda: all(_holds(known, each) for each in both)
                    step = replace(self._steps.pop(), function=joined, writes=step.writes)
        self._steps.append(step)

    @cached_property
    def _inferring(self) -> tuple[Step, ...] | None:
        """The steps for inference, if they differ. A nested model's plan is never asked."""
        steps = sliced([*self._reusing_memory()], partial(_holds, self._per_sample))
        return None if steps == self.steps else steps

    def _reusing_memory(self) -> Iterator[Step]:
        """The steps, overwriting at its last use a value of which nothing else can hold a view."""
        private: set[int | None] = set()  # made by a per-sample layer, and read only by such
        for step in self.steps:
            takes_two = step.is_simple and len(set(step.reads)) == 2
            if takes_two and step.reads[1] in private.intersection(step.releases):
                step = replace(step, function=self._overwriting.get(step.function, step.function))
            if not _holds(self._per_sample, step):
                private.difference_update(step.reads, step.writes)
            elif step.function is not into_channels_last:  # which may return its argument
                private.update(step.writes)
            yield step

    def _make_contiguous(self, slots: Iterable[int], near: Step) -> None:
        for slot in self._loose.intersection(slots):
            self._steps.append(replace(_on_slot(slot, near), function=to_contiguous))
            self._loose.discard(slot)


def _on_slot(slot: Any, near: Step) -> Step:
    return Step(near.name, None, (), {}, (slot,), (slot,), near.site)


def _holds(promises: dict[Any, Callable[[], bool]], step: Step) -> bool:
    return step.function in promises and promises[step.function]()


def _learns(model: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in model.parameters())


def is_patched(target: Any) -> bool:
    """Whether `target` is a module that has been given a `forward` of its own."""
    return isinstance(target, nn.Module) and "forward" in vars(target)


def offer(target: Any, name: str) -> Callable[..., Any] | None:
    return getattr(target, name, None) if not is_patched(target) else None


def _layout(target: Any) -> str:
    if isinstance(target, Layer):
        return "contiguous" if is_patched(target) else target.memory_layout()
    return "any" if ignores_layout(target) else "contiguous"
