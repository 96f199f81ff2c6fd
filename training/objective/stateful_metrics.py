"""Wraps a torchmetrics object, to save its state and to gather it across processes."""

from __future__ import annotations

import copy
import functools
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..distributed.cluster import Cluster


class StatefulMetric:
    """A copy of `metric`, since training and validation each need one of their own."""

    def __init__(self, name: str, metric: nn.Module, cluster: Cluster) -> None:
        self._name, self._cluster = name, cluster
        self.metric: Any = copy.deepcopy(metric).to(cluster.device)
        # Wrappers and collections hold metrics, and a collection has no state but theirs.
        modules = self.metric.named_modules(prefix=name)
        self._parts = {path: part for path, part in modules if hasattr(part, "add_state")}
        self._initial = {path: dict(vars(part)) for path, part in self._parts.items()}
        self._synced = [
            part
            for part in self._parts.values()
            if cluster.size > 1 and part.sync_on_compute and part.dist_sync_fn is None
        ]
        for part in self._synced:
            part.dist_sync_fn = functools.partial(self._gather, part)

    def compute(self) -> list[tuple[str, float]]:
        """The named values over all the processes. Call `reset` before the next `update`."""
        # torchmetrics gathers lists item by item, which fails if a process has had fewer batches.
        for part in self._synced:
            for field, items in part.metric_state.items():
                if isinstance(items, list):
                    gathered = self._cluster.gather(items)
                    setattr(part, field, [item for items in gathered for item in items])
        with warnings.catch_warnings():
            # A process that had no samples has called no update.
            warnings.filterwarnings("ignore", "The ``compute`` method")
            return list(_scalars(self._name, self.metric.compute()))

    def state_dict(self) -> dict[str, Any]:
        """Each metric's `metric_state`, and any number or tensor attribute that has changed."""
        return {
            path: part.metric_state
            | {
                field: value
                for field, value in vars(part).items()
                if type(value) in (int, float, Tensor)
                and value is not self._initial[path].get(field)
            }
            for path, part in self._parts.items()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for path, part in self._parts.items():
            for field, value in state.get(path, {}).items():
                setattr(part, field, value)
        self.metric.to(self._cluster.device)

    def _gather(self, part: Any, tensor: Tensor, group: Any = None) -> list[Tensor]:
        if not any(tensor is state for state in part.metric_state.values()):
            return [tensor]  # It comes from a list, which holds every process's items by now.
        # A state that was never updated may still be a scalar.
        return list(torch.broadcast_tensors(*self._cluster.gather(tensor)))


def _scalars(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """Spell out a result with several numbers, such as a score per class, as `name_0`, `name_1`."""
    value = value.tolist() if isinstance(value, Tensor) else value
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _scalars(f"{name}_{key}", item)
    else:
        yield name, float(value)
