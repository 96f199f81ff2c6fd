"""Follows and checks each torch call, and never lets its own errors reach the program."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from ...functional.trees.leaves import tensors_in
from ...ops.aten import is_pointwise
from ...ops.table import OPERATORS, is_torchs, operator_for, plain_name
from ...runtime.batch_norm import batch_norm, batch_norm_max_pool2d
from ...runtime.weight_gradient import conv2d
from ...shapes import ShapeError, axis_names
from ...shapes.eager import is_tracing
from ..observer import Observer, TorchCall
from .axes import ALWAYS, Scope, fresh, unify
from .changes import note_changes
from .checks.subscriptions import PATTERN, checks_for
from .failures import Failures
from .findings import Report
from .followers import follow
from .followers.signature import signature_of
from .names import Scopes, annotated, lend_einops_names
from .nans import NanFinder
from .records import Table
from .stack import module_name, outward, swaps_tensors, updates_weights
from .step import Check, Step, is_readable

_HOUSEKEEPING = ("torch.nn.init", "ranvier.training.")  # no axes of the user's pass through these
_SHAPE_QUERIES = frozenset({"shape", "size", "dim", "ndim", "len"})
# These return no tensor and are called very often, so they are skipped.
_QUERIES = frozenset(
    """dtype device numel stride is_contiguous is_floating_point is_complex
    is_sparse is_cuda is_nested is_meta is_leaf layout grad grad_fn set hash repr format
    set_grad_enabled data_ptr""".split()  # noqa: SIM905
)
# The runtime's own kernels, which take the arguments of torch's.
_STANDS_FOR = {
    id(batch_norm): nn.functional.batch_norm,
    id(batch_norm_max_pool2d): torch.max_pool2d,
    id(conv2d): nn.functional.conv2d,
}

_following: list[Tracker] = []


def current_tracker() -> Tracker | None:
    """The innermost tracker that is following this thread."""
    return next((each for each in _following[::-1] if each.thread == threading.get_ident()), None)


class Tracker:
    """Follows the axes of one thread's tensors inside `following`.

    Args:
        checks: Are run after every call that gives tensors, once those have their records.
        table: What an earlier tracker knew of the tensors, to carry on from.
    """

    def __init__(
        self, report: Report, *, nan: bool, checks: Sequence[Check] = (), table: Table | None = None
    ) -> None:
        self.report, self.checks = report, checks
        self.table = table or Table()
        self.scopes = Scopes()
        self.failures = Failures(self.table, report)
        self.nans = NanFinder(report) if nan else None
        self.thread = threading.get_ident()

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Follow the calls in a block. What is known of each tensor lasts into the next block."""
        _following.append(self)
        axis_names.listeners.append(self._on_names)
        registered = partial(self._guarded, self.table.constructors.registered)
        try:
            with (
                register_module_parameter_registration_hook(registered),
                Observer(partial(self._guarded, self._before)),
            ):
                yield
        except Exception as error:
            self._guarded(self.failures.escaped, error)
            raise
        finally:
            _following.remove(self)
            axis_names.listeners.remove(self._on_names)
            self._guarded(self.report.settle)
            self.scopes.end_all_but(())
            if self.nans:
                self.nans.close()

    def _guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as fault:
            self.report.fault(fault)
            return None

    def _before(self, call: TorchCall) -> Any:
        function, args, kwargs, frame = call
        if swaps_tensors(frame):
            self.table.forget(tensors_in(args))
            return None
        name = plain_name(function)
        if name in _QUERIES or (updates_weights(frame) and not self.nans):
            return None
        if torch.compiler.is_compiling() or is_tracing():
            return None
        if name in _SHAPE_QUERIES:
            if Table.holds(args[0]) and not module_name(frame).startswith("torch."):
                self.failures.asked(args[0], frame)
            return None
        operator = operator_for(_STANDS_FOR.get(id(function), function), args, kwargs)
        step = Step(name, operator, args, kwargs, frame, self.table, self.report)
        if skipped := [type(tensor) for tensor in step.tensors if not Table.holds(tensor)]:
            self.report.skipped.setdefault(skipped[0], step.place)
            return None
        if name == "backward" and not kwargs.get("retain_graph"):
            self.report.settle()
        self.scopes.end_all_but(outward(frame))
        for tensor, names, scope in annotated(step, self.scopes):
            self._take_names(tensor, names, scope)
        step.read_operands()
        if operator and function.__name__ == f"{name}_":  # it may be about to change the shape
            with contextlib.suppress(Exception):
                signature_of(step)
        if self.nans:
            self.nans.before(step)
        return partial(self._guarded, self._after, function, step)

    def _after(self, function: Any, step: Step, result: Any, error: Exception | None) -> None:
        if error is not None:
            self.failures.raised(step, error)
            return
        results = step.tensors[:1] if step.op == "setitem" else tensors_in(result)
        if not results or not all(map(Table.holds, results)):
            return
        step.read_results(results)
        self.failures.succeeded(step)
        if self.nans:
            self.nans.after(step)
        if step.operator is None and _is_elementwise(function, step):
            step.operator = OPERATORS["pointwise"]
        if step.operator and all(tensor.numel() for tensor in results):
            with contextlib.suppress(ShapeError):  # torch takes a form that the table does not
                follow(step)
        if step.made:
            lend_einops_names(step, self.scopes)
            self._check(step)
        elif any(record.axes for record in step.records) and any(y.ndim for y in results):
            in_place = results[0] is step.tensors[0] and step.event.after == step.event.before
            is_empty = not all(tensor.numel() for tensor in results)  # as for an idle expert
            if not (in_place or is_empty or module_name(step.frame).startswith(_HOUSEKEEPING)):
                self.report.unfollowed.setdefault(step.op, step.place)
        # Whatever was not followed gets new axes, or if changed in place keeps its own.
        for i, tensor in enumerate(results):
            if i not in step.made:
                known = self.table.find(tensor)
                step.computed(known.axes if known else fresh(tensor.shape, step.event), (), i)
        note_changes(step)
        for check in self.checks:
            check(step)

    def _check(self, step: Step) -> None:
        for check in checks_for(step):
            check(step)
        if not step.flagged:
            for pair in step.pairs:
                unify(*pair)

    def _on_names(self, tensor: Any, given: Sequence[str | None]) -> None:
        """Receive the axis names from an assertion, an annotation or a model's input."""
        if not torch.compiler.is_compiling() and threading.get_ident() == self.thread:
            self._guarded(self._take_names, tensor, given, ALWAYS)

    def _take_names(self, tensor: Any, given: Sequence[str | None], scope: Scope) -> None:
        if Table.holds(tensor) and not is_tracing():
            frame = sys._getframe(1)  # this frame would be in a cycle, and keep every caller alive
            self.scopes.end_all_but(outward(frame))
            step = Step(PATTERN, None, [tensor, given], {}, frame, self.table, self.report)
            step.read_operands()
            self._check(step)
            for position, (axis, name) in enumerate(zip(step.first.axes, given, strict=True)):
                if name:
                    axis.set_name(name, position, scope)
                if name and scope is ALWAYS:
                    axis.root.called = name, step.place


def _is_elementwise(function: Any, step: Step) -> bool:
    """Whether one of torch's functions that has no entry is elementwise."""
    if not (step.tensors and is_torchs(function) and all(map(is_readable, step.tensors))):
        return False
    after = step.event.after
    pairs = (zip(record.shape[::-1], after[::-1], strict=False) for record in step.records)
    could_be = all(size in (1, wanted) for each in pairs for size, wanted in each)
    return could_be and is_pointwise(function, step.args, step.kwargs)
