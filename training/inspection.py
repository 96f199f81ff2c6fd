"""Looks inside one pass for the mistakes that raise nothing. Later passes pay nothing for it."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as nnf
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils.weak import WeakIdKeyDictionary

from .. import debug
from ..shapes.errors import ShapeError, format_shape

_SQUASHES = frozenset({"sigmoid", "expit", "special_expit", "hardsigmoid", "softmax"})
_KEEPS_VALUES = frozenset(
    """getitem select squeeze unsqueeze view view_as reshape reshape_as flatten ravel transpose
    permute movedim contiguous clone detach to cpu float double type_as clamp clip""".split()  # noqa: SIM905
)
_BROADCASTING_LOSSES = (nnf.mse_loss, nnf.l1_loss, nnf.smooth_l1_loss, nnf.huber_loss)
_INNER = (f"{__package__}.", "contextlib")
_COMPARISONS = frozenset({"gt", "ge", "lt", "le", "greater", "less"})


class Inspector(TorchFunctionMode):
    """Follows which tensors are probabilities, by the operations that make and take them.

    Values would not tell, since an untrained model's logits often lie between 0 and 1.

    Attributes:
        cuts_at_zero: How often probabilities were compared with 0, as only logits should be.
        doubts: What to warn about.
    """

    def __init__(self) -> None:
        self._probabilities = WeakIdKeyDictionary()
        self.cuts_at_zero = 0
        self.doubts: list[str] = []

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if not torch.compiler.is_compiling() and func in _BROADCASTING_LOSSES:
            _refuse_broadcast(*args[:2])
        result = func(*args, **(kwargs or {}))
        if not torch.compiler.is_compiling() and args and isinstance(result, Tensor):
            self._follow(getattr(func, "__name__", "").strip("_"), args, kwargs or {}, result)
        return result

    def _follow(self, op: str, args: Sequence[Any], kwargs: dict[str, Any], result: Tensor) -> None:
        known = self._probabilities
        if op in _SQUASHES or (op in _KEEPS_VALUES and args[0] in known):
            known[result] = True
        elif op == "binary_cross_entropy":
            known[args[0]] = True
        elif op in _COMPARISONS and args[0] in known:
            self.cuts_at_zero += isinstance(args[-1], (int, float)) and args[-1] == 0
        elif op == "binary_cross_entropy_with_logits" and result.requires_grad and len(args) == 2:
            self._check_targets(args[1], kwargs.get("weight"), result)
        elif result is args[0]:
            known.pop(result, None)  # It was changed in place.

    def _check_targets(self, target: Tensor, weight: Tensor | None, losses: Tensor) -> None:
        def check(gradient: Tensor) -> None:
            # A target that is masked out, by a weight or afterwards, may hold any value.
            counts = (gradient if weight is None else gradient * weight) != 0
            outside = target[((target < -1e-4) | (target > 1 + 1e-4)) & counts]
            if len(outside):
                self.doubts.append(
                    f"binary_cross_entropy takes targets from 0 to 1, but gets {outside[0]:g}, so "
                    "the loss has no minimum\n  hint: for -1 and 1, pass (target > 0), or use "
                    "hinge or soft_margin; mask out a value that stands for a missing label"
                )

        if type(target) is Tensor:
            losses.register_hook(check)


def _refuse_broadcast(prediction: Tensor, target: Tensor) -> None:
    """torch only warns of it."""
    if prediction.shape != target.shape:
        raise ShapeError(
            f"the loss got a prediction {format_shape(prediction.shape)} and a target "
            f"{format_shape(target.shape)}",
            hint="it would broadcast them: squeeze or unsqueeze one to the other's shape",
        )


@contextlib.contextmanager
def inspected(*, watch: bool, speak: bool) -> Iterator[Inspector]:
    """Inspect the block, with `rv.watch` too if `watch`. If `speak`, warn of what was found."""
    watcher = debug.watch(quiet=True)
    with (
        watcher if watch and not _watched() else contextlib.nullcontext(),
        Inspector() as inspector,
    ):
        yield inspector
    if not speak:
        return
    for finding in watcher.findings:
        if finding.rule != "error":  # The program caught that error itself.
            message = f"[{finding.rule}] {finding.message}"
            warnings.warn_explicit(message, UserWarning, finding.file, finding.line)
    for doubt in dict.fromkeys(inspector.doubts):
        warn(doubt)


def warn(message: str) -> None:
    """Warn at the user's call of `fit` or `evaluate`."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INNER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def _watched() -> bool:
    """Whether the user's own watcher is on. It reports by itself, and has its own `ignore`."""
    modes = _get_current_function_mode_stack()
    return any(type(mode).__module__.startswith(debug.__name__) for mode in modes)
