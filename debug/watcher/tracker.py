"""The torch function mode that sees every call, and keeps its own faults from the program."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...runtime.batch_norm import batch_norm
from ...shapes import names
from . import (  # noqa: F401  Importing these registers their functions.
    diagnoses_losses,
    ops_index,
    ops_layers,
    ops_losses,
    ops_pointwise,
    ops_product,
    ops_reduce,
    ops_reshape,
)
from .axes import fresh
from .failures import Failures
from .findings import Report
from .nans import NanFinder
from .records import Table
from .rule_pairing import check_names
from .stack import swaps_tensors, updates_weights
from .step import FAMILIES, Family, Step, tensors_in

_PLAIN = (Tensor, nn.Parameter)
_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_SYNONYMS = {
    **{f"__{side}{name}__": name for name in _OPERATORS.split() for side in "ri"},
    **dict.fromkeys(["truediv", "divide", "true_divide"], "div"),
    "subtract": "sub",
    "multiply": "mul",
}
# These make no tensor and come by the thousand.
_QUERIES = frozenset(
    """shape size dim ndim dtype device numel stride len is_contiguous is_floating_point is_complex
    is_sparse is_cuda is_nested is_meta is_leaf layout grad grad_fn set hash repr format
    _set_grad_enabled data_ptr""".split()  # noqa: SIM905
)


class Tracker(TorchFunctionMode):
    """Follows the axes of one thread's tensors from `start` to `stop`."""

    def __init__(self, report: Report, *, nan: bool) -> None:
        self.report = report
        self.table = Table()
        self.failures = Failures(self.table, report)
        self.nans = NanFinder(report) if nan else None
        self.thread = threading.get_ident()

    def start(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]
        names.listeners.append(self.lend_names)

    def stop(self, error: BaseException | None) -> None:
        names.listeners.remove(self.lend_names)
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        self.guarded(self.failures.escaped, error)
        self.guarded(self.report.settle)
        if self.nans:
            self.nans.close()
        self.table.clear()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        call = self.guarded(self.before, func, types, args, kwargs)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            if call:
                self.guarded(self.failures.raised, call[0], error)
            # The traceback should end at the user's line, as it does unwatched.
            error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
            raise
        if call:
            self.guarded(self.after, *call, result)
        return result

    def guarded(self, work: Callable[..., Any], *args: Any) -> Any:
        try:
            return work(*args)
        except Exception as fault:
            self.report.fault(fault)
            return None

    def before(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> tuple[Step, Family | None] | None:
        op, follow = _identify(func)
        frame = sys._getframe(3)
        if swaps_tensors(frame):
            self.table.forget(tensors_in(args))
            return None
        if op in _QUERIES or (updates_weights(frame) and not self.nans):
            return None
        if any(kind not in _PLAIN for kind in types) or torch._C._is_tracing():
            return None
        step = Step(op, args, kwargs, frame, self.table, self.report)
        if not all(map(_is_plain, step.tensors)):
            return None
        if op == "backward" and not kwargs.get("retain_graph"):
            self.report.settle()
        step.read_operands()
        if self.nans:
            self.nans.before(step)
        return step, follow

    def after(self, step: Step, follow: Family | None, result: Any) -> None:
        results = step.tensors[:1] if step.op == "setitem" else tensors_in([result])
        if not results or not all(map(_is_plain, results)):
            return
        step.read_results(results)
        self.failures.succeeded()
        if self.nans:
            self.nans.after(step)
        if follow and all(tensor.numel() for tensor in results):
            follow(step)
        # Whatever no family accounts for gets new axes, or if changed in place keeps its own.
        for i, tensor in enumerate(results):
            known = self.table.find(tensor)
            if not (known and follow):
                step.computed(known.axes if known else fresh(tensor.shape, step.event), (), i)

    def lend_names(self, tensor: Any, given: Sequence[str | None]) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == self.thread:
            self.guarded(self._take_names, tensor, given)

    def _take_names(self, tensor: Any, given: Sequence[str | None]) -> None:
        if _is_plain(tensor) and not torch._C._is_tracing():
            step = Step("the pattern", [tensor], {}, sys._getframe(), self.table, self.report)
            step.read_operands()
            check_names(step, given)
            for position, name in enumerate(given):
                if name:
                    step.first.axes[position].call(name, position)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) in _PLAIN and not tensor.is_nested


@functools.lru_cache(maxsize=4096)
def _identify(func: Any) -> tuple[str, Family | None]:
    """One name for every spelling of an operation, and its family if it has one."""
    func = nn.functional.batch_norm if func is batch_norm else func
    name = getattr(func, "__name__", "operation")
    if name == "__get__":
        name = getattr(func.__self__, "__name__", name)
    if name not in _QUERIES:
        name = _SYNONYMS.get(name, name).strip("_")
    name = _SYNONYMS.get(name, name).removeprefix("special_").removeprefix("linalg_")
    home = getattr(func, "__module__", None) or "torch"
    is_torch = home.partition(".")[0] == "torch" and not home.startswith("torch._ops")
    return name, FAMILIES.get(name) if is_torch else None
