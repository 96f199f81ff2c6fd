"""Looks up and calls losses and metrics, and finds the sum and count behind each value."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ...functional.losses import ctc, margin, metrics, standard
from ...functional.losses.totals import Ledger, Tally
from ...shapes.errors import ShapeError, format_shape, unknown_name
from ..data.batches import Batch
from .torch_losses import torch_tally

LossName = Literal[
    "binary_cross_entropy", "categorical_hinge", "cosine_similarity_loss", "cross_entropy", "ctc",
    "hinge", "huber", "kl_divergence", "log_cosh", "margin_ranking", "mean_absolute_error",
    "mean_squared_error", "poisson", "soft_margin",
]  # fmt: skip
MetricName = Literal[
    LossName, "accuracy", "false_negatives", "false_positives", "precision", "recall",
    "sensitivity", "specificity", "top_k_accuracy", "true_negatives", "true_positives",
]  # fmt: skip

Function = Callable[[Any, Any], Any]
Loss = LossName | Function | Mapping[str, LossName | Function]
Metric = MetricName | Function
Metrics = Metric | Iterable[Metric] | Mapping[str, Metric] | nn.ModuleDict | None


def _defined_in(*modules: ModuleType) -> dict[str, Function]:
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if getattr(value, "__module__", None) == module.__name__ and not name.startswith("_")
    }


LOSSES = _defined_in(standard, margin, ctc)
METRICS = {**LOSSES, **_defined_in(metrics)}
THRESHOLDED = [f for f in METRICS.values() if "threshold" in inspect.signature(f).parameters]

# Other libraries' names that are too far from ours for the nearest spelling to be right.
_SPELLED_OUT = {
    "mse": "mean_squared_error",
    "mae": "mean_absolute_error",
    "bce": "binary_cross_entropy",
    "categorical_crossentropy": "cross_entropy",
    "sparse_categorical_crossentropy": "cross_entropy",
}


class Term(NamedTuple):
    """One batch's value of a loss or a metric, and the sum and count behind it."""

    value: Tensor
    tally: Tally


class Objective:
    """A loss, as named terms with weights. A lone scalar is the term "loss".

    Attributes:
        modules: The modules that the loss is made of, which may have state.
        has_terms: Whether the loss has returned a dict.
    """

    def __init__(self, loss: Loss, weights: Mapping[str, float] | None) -> None:
        given = loss.items() if isinstance(loss, Mapping) else [("loss", loss)]
        self._functions = {name: _function("loss", part, LOSSES) for name, part in given}
        self._per_output = isinstance(loss, Mapping)
        roots = [part for part in self._functions.values() if isinstance(part, nn.Module)]
        self.modules = [module for root in roots for module in root.modules()]
        self.has_terms = False
        if not isinstance(weights, Mapping | None):
            raise TypeError(f"expected loss_weights to be a dict by name, got {weights!r}")
        self.weights = dict(weights or {})

    def terms(self, outputs: Any, batch: Batch) -> dict[str, Term]:
        with Ledger() as ledger:
            if self._per_output:
                result = _per_output(self._functions, outputs, batch.targets)
            else:
                result = self._functions["loss"](outputs, batch.targets)
        self.has_terms |= isinstance(result, Mapping)
        named = {"loss": result} if not isinstance(result, Mapping) else result
        if not named or ("loss" in named and len(named) > 1):
            raise ValueError(
                f"the loss returned the names {list(named)}, but needs at least one term, and "
                "'loss' is the name of their sum"
            )
        for name in self.weights:
            if name not in named:
                raise unknown_name("name in loss_weights", name, named)
        for name, value in named.items():
            if not isinstance(value, Tensor):
                raise TypeError(f"expected {name!r} to be a tensor, got {type(value).__name__}")
        terms, targets = {}, batch.targets
        for name, value in named.items():
            target = targets[name] if self._per_output and targets is not None else targets
            terms[name] = _term(name, value, ledger, self._functions.get(name), target, batch)
        return terms

    def total(self, values: Mapping[str, Any]) -> Any:
        """The weighted sum of the terms' tensors or numbers."""
        weights = self.weights
        first, *rest = (weights[k] * v if k in weights else v for k, v in values.items())
        return sum(rest, first)

    def logs(self, values: Mapping[str, float]) -> dict[str, float]:
        """The weighted sum as "loss", and then the terms."""
        return {"loss": self.total(values)} | {k: v for k, v in values.items() if k != "loss"}


def measure(name: str, metric: Function, outputs: Any, batch: Batch) -> Term:
    """Call a metric that is a function."""
    with Ledger() as ledger:
        value = metric(outputs, batch.targets)
    if not isinstance(value, Tensor):
        if not hasattr(value, "__float__"):
            raise TypeError(f"expected {name!r} to be a number, got {type(value).__name__}")
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    return _term(name, value, ledger, metric, batch.targets, batch)


def named_metrics(given: Metrics) -> dict[str, Function]:
    """Look up the metrics that are given by name, and name those that are not."""
    if isinstance(given, (Mapping, nn.ModuleDict)):
        pairs = list(given.items())
    else:
        listed = [given] if isinstance(given, str) or callable(given) else given or ()
        pairs = [pair for metric in listed for pair in _named(metric)]
    found: dict[str, Function] = {}
    for name, metric in pairs:
        if name in found or not isinstance(name, str) or name == "<lambda>":
            raise ValueError(
                f"each metric needs a name of its own, and {name!r} is not one\n"
                "  hint: pass a dict, as in metrics={'top_3': ...}"
            )
        found[name] = _function("metric", metric, METRICS)
    return found


def _per_output(functions: Mapping[str, Function], outputs: Any, targets: Any) -> dict[str, Any]:
    """Apply a loss to each of some keys of dict outputs and targets."""
    values = {}
    for key, function in functions.items():
        output = _entry("output", outputs, key)
        target = None if targets is None else _entry("target", targets, key)
        try:
            values[key] = function(output, target)
        except Exception as error:
            error.add_note(f"  in the loss of output {key!r}")
            raise
    return values


def _entry(kind: str, container: Any, key: str) -> Any:
    if not isinstance(container, Mapping):
        raise TypeError(
            f"a dict of losses needs a dict of {kind}s, got {type(container).__name__}\n  hint: or "
            "return the terms from a function, as in lambda outputs, targets: {'digit': ...}"
        )
    if key not in container:
        raise unknown_name(kind, key, map(str, container))
    return container[key]


def _named(metric: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(metric, nn.ModuleDict):
        return metric.items()
    function = metric.func if isinstance(metric, functools.partial) else metric
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", type(function).__name__).lower()
    return [(metric if isinstance(metric, str) else getattr(function, "__name__", words), metric)]


def _function(kind: str, given: Any, known: Mapping[str, Function]) -> Function:
    if isinstance(given, str):
        if given not in known:
            if given in _SPELLED_OUT:
                raise ValueError(f"unknown {kind} {given!r}; did you mean {_SPELLED_OUT[given]!r}?")
            raise unknown_name(kind, given, known)
        return known[given]
    if isinstance(given, type):
        raise TypeError(f"expected a {kind}, got its class\n  hint: pass {given.__name__}(...)")
    if not callable(given):
        raise TypeError(f"expected the {kind} to be a name or a function, got {given!r}")
    if type(given) is nn.CrossEntropyLoss:
        # The same numbers, with the count of kept targets that exact means need.
        options = ("weight", "ignore_index", "label_smoothing", "reduction")
        settings = {option: getattr(given, option) for option in options}
        return functools.partial(standard.cross_entropy, dim=1, **settings)
    function: Function = given
    return function


def _term(name: str, value: Tensor, ledger: Ledger, loss: Any, target: Any, batch: Batch) -> Term:
    """Find the sum and the count behind `value`, which `loss` returned for `target`."""
    if value.ndim:
        raise ShapeError(
            f"expected {name!r} to be a scalar, got {format_shape(value.shape)}",
            hint="take its mean",
        )

    tally = ledger.find(value) or torch_tally(loss, value, target)
    if not batch.samples:
        summed = tally is not None and tally.count is None
        tally = Tally(torch.zeros_like(value), None if summed else 0)
    elif tally is None:
        # Nothing is known about this value, so assume that it is a mean over the samples.
        wide = value.detach().to(torch.promote_types(value.dtype, torch.float32))
        tally = Tally(wide * batch.samples, batch.samples)
    return Term(value, tally)
