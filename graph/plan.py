"""A faster way to run a model's steps, for when nothing is looking between its layers.

It calls each `forward` directly, and keeps feature maps channels-last from one convolution to the
next. Whatever has not said that it takes any layout gets a contiguous tensor.

A layer may also offer the plan these methods. A subclass with its own `forward` inherits none.

- `_in_sequence()`: the layers that it runs in turn, which the plan then runs itself.
- `_after(previous)`: one function that does the work of `previous` and then its own, or None.
- `_within_plan(takes_loose)`: a nested model's own plan.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from ..functional.containers import deep_new
from .graph import Graph
from .layer import Layer, attachments
from .rules import ignores_layout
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
        inputs = range(FIRST_VALUE, FIRST_VALUE + len(model._entry.ports))
        self._loose = set(inputs if takes_loose else ())
        for step in graph.steps:
            self._add(step, self._layers[step.name] if step.function is None else step.function)
        if graph.steps and not may_give_loose:
            self._make_contiguous(graph.output_slots, graph.steps[-1])
        self.gives_loose = not self._loose.isdisjoint(graph.output_slots)
        self.steps = with_releases(self._steps, graph.output_slots)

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
            opened = _offer(child, "_within_plan") or _offer(child, "_in_sequence")
            if opened or _layout(child) != "contiguous":
                self._watch(child)

    def _add(self, step: Step, target: Any) -> None:
        parts = _offer(target, "_in_sequence")
        if parts and parts() and not step.is_container:
            for part in parts():  # each after the first works on the result's slot
                self._add(step, part)
                step = _on_slot(step.writes[0], step)
            return

        gives_loose = not self._loose.isdisjoint(step.reads)
        function = target.forward if isinstance(target, Layer) else target
        if within_plan := _offer(target, "_within_plan"):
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
        self._append(replace(step, function=function), target)

    def _append(self, step: Step, target: Any) -> None:
        """Add a step, or join it to the one before if nothing else reads that one's result."""
        last, previous, self._previous = self._steps[-1:], self._previous, target
        after = _offer(target, "_after")
        if after and last and last[0].is_simple and step.is_simple and last[0].writes == step.reads:
            is_last_use = step.reads[0] in (*step.releases, *step.writes)
            if is_last_use and last[0].function == getattr(previous, "forward", previous):
                joined = None if _is_patched(previous) else after(previous)
                if joined is not None:
                    step = replace(self._steps.pop(), function=joined, writes=step.writes)
        self._steps.append(step)

    def _make_contiguous(self, slots: Iterable[int], near: Step) -> None:
        for slot in self._loose.intersection(slots):
            self._steps.append(replace(_on_slot(slot, near), function=to_contiguous))
            self._loose.discard(slot)


def _on_slot(slot: Any, near: Step) -> Step:
    return Step(near.name, None, (), {}, (slot,), (slot,), near.site)


def _is_patched(target: Any) -> bool:
    return isinstance(target, nn.Module) and "forward" in vars(target)


def _offer(target: Any, name: str) -> Callable[..., Any] | None:
    return getattr(target, name, None) if not _is_patched(target) else None


def _layout(target: Any) -> str:
    if isinstance(target, Layer):
        return "contiguous" if _is_patched(target) else target.memory_layout()
    return "any" if ignores_layout(target) else "contiguous"


def to_channels_last(x: Any) -> Any:
    # Only oneDNN's 2-D convolutions are measured to gain.
    if (
        type(x) is Tensor
        and x.ndim == 4
        and x.is_cpu
        and x.dtype in (torch.float32, torch.bfloat16)
    ):
        return x.to(memory_format=torch.channels_last)  # `contiguous` would skip a single channel
    return x


def into_channels_last(x: Any) -> Any:
    y = to_channels_last(x)
    if y is not x and y.requires_grad:
        y.register_hook(to_contiguous)  # the gradient goes back in the layout that it had
    return y


def to_contiguous(x: Any) -> Any:
    if not isinstance(x, Tensor):
        return deep_new(x, lambda leaf: to_contiguous(leaf) if torch.is_tensor(leaf) else leaf)
    if x.ndim != 4:
        return x.contiguous()
    if x.is_contiguous():
        # Both layouts may count as contiguous, but a convolution still tells them by the strides.
        return x.view(-1).view(x.shape) if 1 in x.shape[1:] else x
    if x.grad_fn is not None:
        x.register_hook(to_channels_last)  # on mixed layouts, backward kernels make large copies
    return x.contiguous()
