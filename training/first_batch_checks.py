"""Watches the torch calls of the first batch for silent mistakes. Later batches run unwatched."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Iterator

from torch import Tensor
from torch.nn import functional as nnf

from ..debug.observer import Observer, TorchCall
from ..debug.watcher.findings import Report
from ..debug.watcher.step import Step
from ..debug.watcher.tracker import Tracker
from ..shapes import axis_names
from ..shapes.errors import ShapeError, format_shape

_BROADCASTING_LOSSES = (nnf.mse_loss, nnf.l1_loss, nnf.smooth_l1_loss, nnf.huber_loss)
_INNER = (f"{__package__}.", "contextlib")


class Inspector:
    """Checks losses and metrics, using the watcher to know which tensors are probabilities.

    Their values do not show that, since an untrained model's logits often lie between 0 and 1.

    Attributes:
        zero_thresholds: How often probabilities were compared with 0, as only logits should be.
        warnings: What to warn about.
    """

    def __init__(self) -> None:
        self.zero_thresholds = 0
        self.warnings: list[str] = []

    def check(self, step: Step) -> None:
        if step.op == "binary_cross_entropy":
            step.first.squashed = True
        elif step.op in ("gt", "ge", "lt", "le") and len(step.records) == 1:
            self.zero_thresholds += step.first.squashed and step.args[1:] == (0,)
        elif step.op == "binary_cross_entropy_with_logits" and step.results[0].requires_grad:
            self._check_targets(
                step.arguments["target"], step.kwargs.get("weight"), step.results[0]
            )

    def _check_targets(self, target: Tensor, weight: Tensor | None, losses: Tensor) -> None:
        def check(gradient: Tensor) -> None:
            # A target that is masked out, by a weight or afterwards, may hold any value.
            counts = (gradient if weight is None else gradient * weight) != 0
            outside = target[((target < -1e-4) | (target > 1 + 1e-4)) & counts]
            if len(outside):
                self.warnings.append(
                    f"binary_cross_entropy takes targets from 0 to 1, but gets {outside[0]:g}, so "
                    "the loss has no minimum\n  hint: for -1 and 1, pass (target > 0), or use "
                    "hinge or soft_margin; mask out a value that stands for a missing label"
                )

        losses.register_hook(check)


def _refuse_broadcast(call: TorchCall) -> None:
    """Raise if one of torch's regression losses would broadcast, where torch only warns."""
    if call.function not in _BROADCASTING_LOSSES:
        return
    prediction, target = call.args[:2]
    if prediction.shape != target.shape:
        raise ShapeError(
            f"the loss got a prediction {format_shape(prediction.shape)} and a target "
            f"{format_shape(target.shape)}",
            hint="it would broadcast them: squeeze or unsqueeze one to the other's shape",
        )


@contextlib.contextmanager
def inspected(*, watch: bool, warns: bool) -> Iterator[Inspector]:
    """Check the block's calls. Warn only if `warns`, and of the watcher's findings if `watch`."""
    watch = watch and not axis_names.listeners  # the user's own watcher reports by itself
    report, inspector = Report((), quiet=True), Inspector()
    tracker = Tracker(report, nan=False, checks=[inspector.check])
    try:
        with tracker.following(), Observer(_refuse_broadcast):
            yield inspector
    finally:
        tracker.table.clear()
    if not warns:
        return
    for finding in report.findings() if watch else ():
        if finding.rule != "error":  # The program caught that error itself.
            message = f"[{finding.rule}] {finding.message}"
            warnings.warn_explicit(message, UserWarning, finding.file, finding.line)
    for message in dict.fromkeys(inspector.warnings):
        warn(message)


def warn(message: str) -> None:
    """Warn at the user's call of `fit` or `evaluate`."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_INNER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
