"""Adds up losses and metrics over batches and processes, to the value they have on all the data."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from ...functional.losses.metrics import accuracy
from ...functional.trees.containers import deep_new
from ...optimizers.leaves import widen
from ..data.batches import Batch
from ..distributed.cluster import Cluster
from ..first_batch_checks import Inspector
from ..history import require_distinct
from . import scalars
from .stateful_metrics import StatefulMetric
from .terms import THRESHOLDED, Function, Objective, Term, measure


class Sums:
    """A running total and count for each name, in float64. Adding causes no GPU sync."""

    def __init__(self) -> None:
        self.totals: dict[str, Any] = {}
        self.counts: dict[str, Any] = {}  # A name that is not here is a sum, and not a ratio.

    def add(self, terms: Mapping[str, Term]) -> None:
        for name, (_, (total, count)) in terms.items():
            self.totals[name] = self.totals.get(name, 0) + scalars.kept(total)
            if count is not None:
                self.counts[name] = self.counts.get(name, 0) + scalars.kept(count)

    def values(self, cluster: Cluster) -> dict[str, Any]:
        """The values over all the processes, left on their device."""
        totals, counts = self.totals, self.counts
        if cluster.size > 1 and totals:
            local = scalars.stacked([*totals.values(), *counts.values()], cluster.device)
            sums = iter(cluster.sum(local))
            totals, counts = ({name: next(sums) for name in table} for table in (totals, counts))
        divisors = {name: count + (count == 0) for name, count in counts.items()}
        return {k: v / divisors[k] if k in divisors else v for k, v in totals.items()}

    def compute(self, cluster: Cluster) -> dict[str, float]:
        values = self.values(cluster)
        return dict(zip(values, scalars.read(list(values.values())), strict=True))

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = deep_new({"totals": self.totals, "counts": self.counts}, float)
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.totals, self.counts = state["totals"], state["counts"]


class Meters:
    """The loss and the metrics of one pass over the data."""

    def __init__(
        self, objective: Objective | None, metrics: Mapping[str, Function], cluster: Cluster
    ) -> None:
        self.objective, self.cluster = objective, cluster
        self._names = list(metrics)
        self._functions: dict[str, Function] = {}
        self._stateful: dict[str, StatefulMetric] = {}
        for name, metric in metrics.items():
            if isinstance(metric, nn.Module) and hasattr(metric, "compute"):
                self._stateful[name] = StatefulMetric(name, metric, cluster)
            else:
                self._functions[name] = metric
        self.reset()

    def reset(self) -> None:
        self._losses, self._metrics = Sums(), Sums()
        for stateful in self._stateful.values():
            stateful.metric.reset()

    def update(
        self,
        outputs: Any,
        batch: Batch,
        losses: Mapping[str, Term],
        inspector: Inspector | None = None,
    ) -> None:
        """Add a batch. With an `inspector`, also check that the metrics suit the outputs."""
        self._losses.add(losses)
        if not self._names:
            return
        outputs = deep_new(outputs, lambda x: widen(x.detach()) if isinstance(x, Tensor) else x)
        for name, function in self._functions.items():
            cuts = inspector.zero_thresholds if inspector else 0
            term = measure(name, function, outputs, batch)
            if inspector and inspector.zero_thresholds > cuts:
                term = measure(name, self._for_probabilities(name, inspector), outputs, batch)
            if inspector and function is accuracy and _multi_label(outputs, batch.targets):
                inspector.warnings.append(
                    f"the metric {name!r} picks one class per sample, but some targets have none "
                    "or several\n  hint: use functools.partial(F.accuracy, threshold=0.0) for a "
                    "yes or no per label, or threshold=0.5 on probabilities"
                )
            self._metrics.add({name: term})
        for stateful in self._stateful.values() if batch.samples else ():
            stateful.metric.update(outputs, batch.targets)

    def names(self) -> list[str]:
        """The names of the loss, its terms so far, and the metrics."""
        losses = list({"loss": 0, **self._losses.totals}) if self.objective else []
        for name in self._names:
            if name in losses:
                raise ValueError(f"{name!r} names both a metric and a loss: rename one of them")
        return losses + self._names

    def compute(self) -> dict[str, float]:
        """The values so far, over all the processes, each of which must call this."""
        values: list[tuple[str, float]] = []
        if self.objective is not None:
            values += self.objective.logs(self._losses.compute(self.cluster)).items()
        functions = self._metrics.compute(self.cluster) if self._functions else {}
        for name in self._names:
            if name in functions:
                values.append((name, functions[name]))
            elif name in self._stateful:
                values += self._stateful[name].compute()
        require_distinct(name for name, _ in values)
        return dict(values)

    def state_dict(self) -> dict[str, Any]:
        states = [stateful.state_dict() for stateful in self._stateful.values()]
        return {
            "losses": self._losses.state_dict(),
            "metrics": self._metrics.state_dict(),
            "torchmetrics": {path: part for state in states for path, part in state.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._losses.load_state_dict(state["losses"])
        self._metrics.load_state_dict(state["metrics"])
        for stateful in self._stateful.values():
            stateful.load_state_dict(state["torchmetrics"])

    def _for_probabilities(self, name: str, inspector: Inspector) -> Function:
        """Switch a built-in metric's default threshold to 0.5. Warn about any other metric."""
        function = self._functions[name]
        preset: Any = functools.partial(function)
        if preset.func in THRESHOLDED and "threshold" not in preset.keywords:
            function = self._functions[name] = functools.partial(preset, threshold=0.5)
        else:
            inspector.warnings.append(
                f"the metric {name!r} compares probabilities with 0, the threshold for logits\n"
                "  hint: use threshold=0.5"
            )
        return function


def _multi_label(outputs: Tensor, targets: Tensor) -> bool:
    """Whether `accuracy` would take `targets` for class probabilities, which they are not."""
    rows = (
        outputs.is_floating_point()
        and outputs.shape == targets.shape
        and targets.ndim == 2
        and targets.shape[1] > 1
    )
    return rows and bool(((targets.sum(1) - 1).abs() > 0.1).any())
