"""Names the first operation that makes a NaN, forward or backward."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.utils.hooks import RemovableHandle

from ...shapes.callsite import Site
from .findings import Report
from .stack import module_path, outward
from .step import Step, is_readable

_HINTS = {
    "log log2 log10 log1p sqrt rsqrt pow norm vector_norm std cdist": (
        "its input reaches zero or below: clamp it, or add a small epsilon"
    ),
    "div": "zero or infinity is divided by itself: add a small epsilon to the divisor",
    "softmax log_softmax multi_head_attention_forward": "a row may be wholly masked",
    "acos asin atanh": "clamp its input to just inside -1 and 1",
    "mean cross_entropy nll_loss": "there may be nothing to average, or every target is ignored",
}
# Uninitialized memory holds anything, so only these operators report a NaN in an operand.
_USES = ("linear", "conv", "embedding", "matmul", "addmm", "lstm", "gru", "batch_norm", "_loss")


class NanFinder:
    """Reads every result, and hooks every node of the backward graph, until it finds a NaN."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self.found = False
        self._hooks: weakref.WeakSet[_Hook] = weakref.WeakSet()
        self._given_nan = self._infinite = False
        self._earlier: set[Node] = set()

    def before(self, step: Step) -> None:
        """Read the operands, which an operation in place is about to overwrite."""
        if not self.found:
            self._given_nan = _holds_nan(step.tensors)
            self._infinite = any(bool(t.isinf().any()) for t in _readable(step.tensors))
            self._earlier = {t.grad_fn for t in step.tensors if t.grad_fn}

    def after(self, step: Step) -> None:
        earlier, self._earlier = self._earlier, set()
        if self.found or self.report.silences("nan", step.place):
            return
        path = module_path(outward(step.frame))
        call = f"{step.op}{f' in {path}' if path else ''}"
        given = ", ".join(map(str, step.records)) or "no tensor"
        if self._given_nan:
            if any(use in step.op for use in _USES) and _holds_nan(step.results):
                fact = f"{call} is given a NaN that no operation made, in one of {given}"
                self.announce(step.place, fact, "look at the data and the loaded weights")
        elif _holds_nan(step.results) and not _asks_for_nan(step):
            hint = _hint(step.op) or "an operand holds an infinity" * self._infinite
            self.announce(step.place, f"{call} makes the first NaN, from {given}", hint)
        fact = f"the backward pass of {call} makes the first NaN, from {given}"
        if all(map(is_readable, step.results)):
            self._hook_nodes([t.grad_fn for t in step.results], earlier, step, fact)

    def _hook_nodes(
        self, pending: list[Node | None], seen: set[Node], step: Step, fact: str
    ) -> None:
        """Hook the nodes that this call added to the graph, of which there may be many."""
        while pending:
            node = pending.pop()
            if node is not None and node not in seen and node.next_functions:
                seen.add(node)
                hook = _Hook(self, step.place, fact, _hint(step.op))
                hook.handle = node.register_hook(hook)
                self._hooks.add(hook)
                pending += [following for following, _ in node.next_functions]

    def announce(self, place: Site, fact: str, hint: str) -> None:
        self.found = True
        self.report.add("nan", place, f"{fact}\n  hint: {hint}" if hint else fact)

    def close(self) -> None:
        for hook in list(self._hooks):
            hook.handle.remove()


class _Hook:
    """Watches one node of the backward graph, which alone keeps it alive."""

    handle: RemovableHandle

    def __init__(self, finder: NanFinder, place: Site, fact: str, hint: str) -> None:
        self.finder = finder
        self.finding = (place, fact, hint)

    def __call__(self, made: Sequence[Tensor | None], given: Sequence[Tensor | None]) -> None:
        try:
            if not self.finder.found and _holds_nan(made) and not _holds_nan(given):
                self.finder.announce(*self.finding)
        except Exception as fault:
            self.finder.report.fault(fault)


def _readable(tensors: Iterable[Tensor | None]) -> list[Tensor]:
    return [t for t in tensors if t is not None and t.is_floating_point() and is_readable(t)]


def _holds_nan(tensors: Iterable[Tensor | None]) -> bool:
    return any(bool(torch.isnan(tensor).any()) for tensor in _readable(tensors))


def _asks_for_nan(step: Step) -> bool:
    """Whether a NaN in the result was put there on purpose, or is uninitialized memory."""
    values: list[Any] = [*step.args, *step.kwargs.values()]
    named = any(isinstance(value, float) and math.isnan(value) for value in values)
    return named or not step.tensors or "empty" in step.op or step.op in ("resize", "new", "view")


def _hint(op: str) -> str:
    return next((hint for ops, hint in _HINTS.items() if op in ops.split()), "")
