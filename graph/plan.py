"""A faster way to run a model's steps, for when nothing is looking between its layers.

It calls each `forward` directly, and keeps feature maps channels-last from one convolution to the
next. Whatever has not said that it takes any layout gets a contiguous tensor.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from .graph import Graph
from .layer import Layer
from .rules import ignores_layout
from .steps import FIRST_VALUE, Step, with_releases

_forward = attrgetter("forward")
_attachments = attrgetter(
    "_forward_pre_hooks",
    "_forward_hooks",
    "_backward_pre_hooks",
    "_backward_hooks",
    "_compiled_call_impl",
)


class Plan:
    """The steps that `model` runs while `is_current` and `is_unobserved`.

    Args:
        nested: The model runs inside another's plan, which may give and take any layout.
    """

    def __init__(self, model: nn.Module, graph: Graph, *, nested: bool = False) -> None:
        self.layers = model._modules
        self._watched: list[nn.Module] = []
        self._parents: list[dict[str, Any]] = []
        self._watch(model)
        self._members = self._current_members()

        self._graph = graph
        self._steps: list[Step] = []
        # Slots that may be channels-last, and those of them that surely are.
        self._loose = {
            s for s in range(FIRST_VALUE, len(graph.specs)) if nested and self._is_map(s)
        }
        self._converted: set[int] = set()
        for step in graph.steps:
            self._loose.difference_update(step.writes)
            self._add(step)
        if not nested and graph.steps:
            self._make_contiguous(graph.output_slots, graph.steps[-1])
        self.steps = with_releases(self._steps, graph.output_slots)

    def is_current(self, model: nn.Module) -> bool:
        """Whether the model still holds the layers that this plan calls."""
        return model._modules is self.layers and self._current_members() == self._members

    def is_unobserved(self) -> bool:
        """Whether no hook would miss its call or see the layout."""
        return not (
            any(chain.from_iterable(map(_attachments, self._watched)))
            or torch_module._has_any_global_hook()
            or torch._C._are_functorch_transforms_active()
            or torch._C._get_tracing_state()
        )

    def _current_members(self) -> list[Any]:
        children = chain.from_iterable(map(dict.values, self._parents))
        return [*children, *map(_forward, self._watched)]

    def _watch(self, parent: nn.Module) -> None:
        if parent._modules:
            self._parents.append(parent._modules)
        for child in parent.children():
            self._watched.append(child)
            if hasattr(child, "plan_within") or _layout(child) != "contiguous":
                self._watch(child)

    def _add(self, step: Step) -> None:
        layer: Any = self.layers[step.name] if step.function is None else None
        if layer is None:
            layout = "any" if ignores_layout(step.function) else "contiguous"
        else:
            layout = _layout(layer)
            if hasattr(layer, "plan_within"):
                step = replace(step, function=layer.plan_within())
                layout = "any"
                self._loose.update(s for s in step.writes if s is not None and self._is_map(s))
            elif isinstance(layer, Layer):
                step = replace(step, function=layer.forward)

        if layout == "contiguous":
            self._make_contiguous(step.reads, step)
        elif layout == "channels_last":
            for slot in filter(self._is_map, step.reads[:1]):
                self._make_channels_last(slot, step)
        self._steps.append(step)
        if not self._loose.isdisjoint(step.reads):
            written = [slot for slot in step.writes if slot is not None]
            self._loose.update(written)
            if step.reads[0] in self._converted and layer is not None:
                self._converted.update(written)

    def _is_map(self, slot: int) -> bool:
        spec = self._graph.specs[slot]
        return spec is not None and spec.ndim == 4

    def _make_channels_last(self, slot: int, near: Step) -> None:
        if slot not in self._converted:
            self._convert(to_channels_last, slot, near)
            self._loose.add(slot)
            self._converted.add(slot)

    def _make_contiguous(self, slots: Any, near: Step) -> None:
        for slot in slots:
            if slot in self._loose:
                self._convert(to_contiguous, slot, near)
                self._loose.discard(slot)
                self._converted.discard(slot)

    def _convert(self, function: Callable[..., Any], slot: int, near: Step) -> None:
        self._steps.append(Step(near.name, function, (), {}, (slot,), (slot,), near.site))


def _layout(module: Any) -> str:
    return module.memory_layout() if isinstance(module, Layer) else "contiguous"


def to_channels_last(x: Tensor) -> Tensor:
    # Only oneDNN's convolutions are measured to gain. `contiguous` would skip a single channel.
    if x.is_cpu and x.dtype in (torch.float32, torch.bfloat16):
        return x.to(memory_format=torch.channels_last)
    return x


def to_contiguous(x: Tensor | None) -> Tensor | None:
    if x is None:
        return None
    if 1 in x.shape[1:]:
        # Both layouts count as contiguous here, but a convolution still tells them by the strides.
        return x.contiguous().view(-1).view(x.shape)
    return x.contiguous()
