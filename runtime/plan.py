"""A faster version of a model's steps, which it runs in eager mode when no hook is registered.

A plan calls torch's kernels directly in place of built-in layers (see `passes.py`), and keeps
feature maps channels-last from one convolution to the next. A layer gets a contiguous tensor unless
its `memory_layout` allows another.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import torch
from torch import nn

from .. import layers as L
from ..graph.layer import HOOKS, has_hooks, is_patched, layout_of, name_in
from ..graph.model import Model
from ..graph.steps import FIRST_VALUE, Slot, Step, with_releases
from ..graph.submodules.container import containers_in
from ..graph.submodules.paths import ByPath
from ..graph.symbol import composing
from ..shapes.eager import is_tracing
from ..shapes.torch_internals import are_transforms_active, has_global_hooks
from .elementwise import elementwise_kernel, identity
from .layouts import has_writable_alias, ignores_layout, into_channels_last, to_contiguous
from .passes import Binder, Kernel, Pooled, is_unmodified

_class_forward = attrgetter("__class__.forward")


def steps_for(model: Model) -> Sequence[Step]:
    """The steps that this call of `model` should run."""
    if _is_observed():
        return plain_steps(model)
    plan: Plan | None = model._plans.get(model.training)
    if plan is None or not plan.is_current(model):
        plan = model._plans[model.training] = Plan(model)
    return plan.steps


def run_chain(model: Model, x: Any) -> Any:
    """`model(x)` if the model is sequential and has accepted this shape and dtype before, or None.

    For a small model, `Module.__call__` and the numbered slots cost as much as the arithmetic.
    """
    plan: Plan | None = model._plans.get(model.training)
    if plan is None or not plan.is_chain or _is_observed() or has_hooks(model):
        return None
    if "forward" in model.__dict__ or not (plan.is_current(model) and model._has_accepted(x)):
        return None
    held = [x]  # a local variable would keep each value alive throughout the next step
    try:
        for step in plan.steps:
            held.append(step.function(held.pop()))  # type: ignore[misc]
    except Exception as error:
        step.note(error)
        name_in(error, model)
        raise
    return held.pop()


def plain_steps(model: Model) -> Sequence[Step]:
    steps, graph = model._steps_in_mode(), model._graph
    return steps if steps is graph.steps else with_releases(steps, graph.output_slots)


def _is_observed() -> bool:
    """True under a global module hook, `torch.func` or tracing, or while composing a model."""
    return bool(composing.stack or has_global_hooks() or are_transforms_active() or is_tracing())


class Plan:
    """A model's `steps`, which are right for as long as no layer's class or attributes change."""

    def __init__(self, model: Model) -> None:
        binder = Binder()
        schedule = _Schedule(model, binder)
        copies = "channels_last" in map(layout_of, binder.modules)
        is_plain = any(map(has_hooks, binder.modules)) or (copies and has_writable_alias(model))
        self.steps = plain_steps(model) if is_plain else schedule.steps
        self.is_chain = not is_plain and _is_one_chain(model, self.steps)
        self._class, self._layers = type(model), dict(model._modules)
        self._modules = list(binder.modules)
        self._forwards = [*map(_class_forward, self._modules)]
        self._attributes = [vars(module) for module in binder.modules]
        self._snapshots = [_snapshot(module) for module in binder.modules]

    def is_current(self, model: Model) -> bool:
        if (
            type(model) is not self._class
            or [*map(_class_forward, self._modules)] != self._forwards
        ):
            return False
        try:
            return model._modules == self._layers and self._attributes == self._snapshots
        except (RuntimeError, ValueError):  # one tensor or array has taken another's place
            return False


class _Schedule:
    """Turns a graph's steps into calls of kernels, with changes of layout between them.

    Args:
        nested: The model runs inside another's plan, so its outputs may stay channels-last.
        channels_last: Its inputs may be channels-last.
    """

    def __init__(
        self, model: Model, bind: Binder, *, nested: bool = False, channels_last: bool = False
    ) -> None:
        graph, self._bind = model._graph, bind
        self._steps: list[Step] = []
        self._kernels: list[Kernel] = []  # one for each step
        inputs = range(FIRST_VALUE, FIRST_VALUE + len(model._entry.ports))
        self._channels_last = set(inputs if channels_last else ())  # the slots that may be so
        bind.modules.update(dict.fromkeys(m for path, m in containers_in(model) if path))
        for step in model._steps_in_mode():
            self._add(step, step.function or ByPath(model)[step.name])
        if graph.steps and not nested:
            self._make_contiguous(graph.output_slots, graph.steps[-1])
        self.gives_channels_last = not self._channels_last.isdisjoint(graph.output_slots)
        self.steps = with_releases(self._steps, graph.output_slots)

    def _add(self, step: Step, target: Any) -> None:
        channels_last = not self._channels_last.isdisjoint(step.reads)
        is_chain = type(target) is L.Chain and target._order and is_unmodified(target)
        if is_chain and not step.is_container and step.new_sizes is None:
            self._bind.modules[target] = None
            for position in range(len(target._order)):
                self._add(step, target[position])
                step = _on_slot(step.writes[0], step)  # the next works on this one's result
            return

        if _is_graph(target) and not has_writable_alias(target):
            self._bind.modules[target] = None
            inner = _Schedule(target, self._bind, nested=True, channels_last=channels_last)
            kernel = Kernel(lambda *args, **kwargs: target._run(inner.steps, args, kwargs))
            channels_last = inner.gives_channels_last
        else:
            if isinstance(target, nn.Module):
                kernel, layout = self._bind(target), layout_of(target)
            else:
                kernel = elementwise_kernel(target, target)
                layout = "any" if ignores_layout(step) else "contiguous"
            if layout == "contiguous":
                self._make_contiguous(step.reads, step)
                channels_last = False
            elif layout == "channels_last" and step.reads:
                self._append(_on_slot(step.reads[0], step), Kernel(into_channels_last))
                self._channels_last.add(step.reads[0])
                channels_last = True

        written = {slot for slot in step.writes if slot is not None}
        self._channels_last -= written
        self._channels_last |= written if channels_last else set()
        if type(target) is L.MaxPool and target.dilation == 1 and is_unmodified(target):
            self._append_max_pool(step, target, kernel)
        else:
            self._append(step, kernel)

    def _append(self, step: Step, kernel: Kernel) -> None:
        self._steps.append(replace(step, function=kernel.after(self._sole_source(step))))
        self._kernels.append(kernel)

    def _append_max_pool(self, step: Step, layer: L.MaxPool, pool: Kernel) -> None:
        """It goes before a ReLU or a batch norm, which then has fewer values to work on."""
        source = self._sole_source(step)
        if source.before_relu is not None:
            last = self._pop()
            if source.before_relu is identity:
                step = replace(step, reads=last.reads, releases=last.releases + step.reads)
            else:
                self._append(last, Kernel(source.before_relu))
            self._append_max_pool(step, layer, pool)
            self._append(_on_slot(step.writes[0], last), Kernel(torch.relu))
        elif source.with_max_pool is not None:
            self._append(self._pop(), source.with_max_pool(layer))
            self._append(step, Kernel(lambda y: y.tensor if type(y) is Pooled else pool.run(y)))
        else:
            self._append(step, pool)

    def _pop(self) -> Step:
        self._kernels.pop()
        return self._steps.pop()

    def _sole_source(self, step: Step) -> Kernel:
        """The last step's kernel, if `step` takes just its result and nothing else needs that."""
        if self._steps and step.reads:
            last, is_done = self._steps[-1], step.reads[0] in step.releases + step.writes
            if last.is_simple and step.is_simple and last.writes == step.reads and is_done:
                return self._kernels[-1]
        return Kernel(identity)

    def _make_contiguous(self, slots: Iterable[int], near: Step) -> None:
        for slot in self._channels_last.intersection(slots):
            self._append(_on_slot(slot, near), Kernel(to_contiguous))
            self._channels_last.discard(slot)


def _is_one_chain(model: Model, steps: Sequence[Step]) -> bool:
    """Whether one tensor goes in, and each step turns the last one's result into the next."""
    entry, output, slots = model._entry, model._graph.outputs, (FIRST_VALUE,)
    for step in steps:
        if step.reads != slots or not step.is_simple or step.is_container:
            return False
        slots = step.writes  # type: ignore[assignment]
    is_last = isinstance(output, Slot) and (output.index,) == slots
    return is_last and entry.arguments == (0,) and _is_graph(model)


def _is_graph(target: Any) -> bool:
    """Whether `target` is a model whose `forward` does nothing but run its steps."""
    declared = vars(type(target)).get("_declared_class")  # None after `__class__` is assigned
    return declared is not None and declared.forward is Model.forward and not is_patched(target)


def _on_slot(slot: Any, near: Step) -> Step:
    return Step(near.name, None, (), {}, (slot,), (slot,), near.site)


def _snapshot(module: nn.Module) -> dict[str, Any]:
    """A module's attributes, with copies of its hooks, its children and any list of options."""
    return {
        name: value.copy() if name in (*HOOKS, "_modules") or type(value) is list else value
        for name, value in vars(module).items()
    }
