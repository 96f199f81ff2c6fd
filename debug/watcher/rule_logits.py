"""Probabilities where logits belong, and either where log-probabilities do."""

from __future__ import annotations

from dataclasses import dataclass

from .axes import Axes, Axis, Event
from .records import Kind, Record, Suspicion
from .step import Step

_PROBABILITIES = (Kind.PROBABILITIES, Kind.SIGMOID)


@dataclass(frozen=True)
class Twice(Suspicion):
    """A sigmoid of what were probabilities already, which is wrong if it is the prediction."""

    first: Event

    def judged(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if prediction.source is self.event:
            _report(step, self.event, self.first)


def suspect_sigmoid(step: Step, given: Record, result: Record) -> None:
    if given.kind in _PROBABILITIES:
        result.suspect(Twice(step.event, given.source))


def check_normalized(step: Step, record: Record, axis: Axis) -> None:
    """Report a softmax or `logsumexp` along an axis that a softmax has already normalized."""
    if record.kind is Kind.PROBABILITIES and record.over is axis and axis.size > 1:
        _report(step, step.event, record.source)


def check_loss(step: Step, prediction: Record) -> None:
    """Check that a loss gets what it takes: logits or log-probabilities."""
    op, kind, source = step.op, prediction.kind, prediction.source
    if op in ("cross_entropy", "binary_cross_entropy_with_logits") and kind in _PROBABILITIES:
        _report(step, step.event, source)
    elif op in ("nll_loss", "kl_div", "ctc_loss") and kind in (*_PROBABILITIES, Kind.LOGITS):
        what = "raw logits" if kind is Kind.LOGITS else "probabilities"
        step.flag(
            "logits",
            f"{op} takes log-probabilities, but gets {what} from {source}",
            "apply log_softmax to the logits" + ", or use cross_entropy" * (op == "nll_loss"),
            causes=[source],
        )


def _report(step: Step, taker: Event, source: Event) -> None:
    fact = f"{taker.op} takes logits, but gets probabilities from {source}"
    hint = f"remove that {source.op} and pass the logits"
    step.flag("logits", fact, hint, at=taker, causes=[source])
