"""Probabilities where logits belong, and either where log-probabilities do."""

from collections.abc import Sequence
from dataclasses import dataclass

from ....ops.signature import Removal
from ....shapes.errors import format_shape
from ..axes import Axes, Event
from ..records import Kind, Record, Suspicion
from ..step import Step
from .subscriptions import check

_PROBABILITIES = (Kind.PROBABILITIES, Kind.SIGMOID)


@dataclass(frozen=True)
class SecondSigmoid(Suspicion):
    """A sigmoid of what were probabilities already, which is wrong if it is the prediction."""

    first: Event

    def on_loss(self, step: Step, prediction: Record, target: Record, samples: Axes) -> None:
        if prediction.source is self.event:
            _report(step, self.event, self.first)


@dataclass(frozen=True)
class MissingLog(Suspicion):
    """An unreduced `nll_loss` of values that are not logarithms. It may be meant as a gather."""

    fact: str
    hint: str

    def on_elementwise(self, step: Step, operands: Sequence[Record]) -> Suspicion | None:
        is_weighting = step.op == "mul" and sum(each.learned for each in operands) == 1
        return self if is_weighting else None

    def on_removal(self, step: Step, record: Record, axes: Axes, removal: Removal) -> None:
        if removal is Removal.SUMMED:
            step.flag("logits", self.fact, self.hint, at=self.event)


@check("sigmoid")
def _sigmoid(step: Step) -> None:
    if step.first.kind in _PROBABILITIES:
        step.result.suspect(SecondSigmoid(step.event, step.first.source))


@check("softmax logsumexp", "logits")
def _normalized_again(step: Step) -> None:
    """Report a softmax or `logsumexp` along an axis that a softmax has already normalized."""
    x = step.first
    if x.kind is Kind.PROBABILITIES and step.removed == (x.over,) and step.removed[0].size > 1:
        _report(step, step.event, x.source)


@check("log_sigmoid cross_entropy binary_cross_entropy_with_logits")
def _takes_logits(step: Step) -> None:
    if step.first.kind in _PROBABILITIES:
        _report(step, step.event, step.first.source)


@check("nll_loss kl_div ctc_loss")
def _takes_log_probabilities(step: Step) -> None:
    prediction = step.first
    op, kind, source = step.op, prediction.kind, prediction.source
    if kind in (*_PROBABILITIES, Kind.LOGITS):
        what = "raw logits" if kind is Kind.LOGITS else "probabilities"
        fact = f"{op} takes log-probabilities, but gets {prediction} {what} from {source}"
        hint = "apply log_softmax to the logits" + ", or use cross_entropy" * (op == "nll_loss")
        if op == "nll_loss" and step.event.after:
            step.result.suspect(MissingLog(step.event, fact, hint))
        else:
            step.flag("logits", fact, hint, causes=[source])
    elif op == "kl_div":
        _check_divergence_target(step, step.operand("target"))


def _check_divergence_target(step: Step, target: Record) -> None:
    logged = bool(step.kwargs.get("log_target"))
    if target.kind is (Kind.PROBABILITIES if logged else Kind.LOG_PROBABILITIES):
        step.flag(
            "logits",
            f"kl_div with log_target={logged} gets a target of {'log-' * (not logged)}"
            f"probabilities from {target.source}",
            f"pass log_target={not logged}",
            causes=[target.source],
        )


def _report(step: Step, taker: Event, source: Event) -> None:
    shape = format_shape(taker.before or ())
    fact = f"{taker.op} takes logits, but gets {shape} probabilities from {source}"
    hint = f"remove that {source.op} and pass the logits"
    step.flag("logits", fact, hint, at=taker, causes=[source])
