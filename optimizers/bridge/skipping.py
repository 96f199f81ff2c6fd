"""Optimizer steps that a flag on the device can skip, so that the host need not wait to read it.

What is on the device, the parameters and their state, is left as it was by the kernels. What is on
the host, a group's `lr` and step counts, moves on as if no step were skipped, and is set back once
the flags have been read.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..arguments import factory_of
from ..base import GradientTransformation
from ..injection import Injected
from ..stateless import stateless, stateless_with_tree_map
from .hyperparameters import Group
from .optimizer import TransformationOptimizer
from .stepper import Condition
from .torch_skipping import TorchSkipper, holding, with_gradients


class Skipper:
    """Steps an optimizer unless a flag is set.

    Args:
        final: Whether every step after a skipped one is skipped too.
    """

    def __init__(self, optimizer: Optimizer, *, final: bool) -> None:
        self._optimizer, self._final = optimizer, final
        self._ours = optimizer if type(optimizer) is TransformationOptimizer else None
        self._takes_nan = self._ours is not None and _takes_nan(self._ours.transformation)
        self._torch = TorchSkipper(optimizer, final=final)
        self._steps = 0
        self._logs: dict[int, _GroupLog] = {}

    def step(self, skip: Tensor) -> bool:
        """Update the parameters, unless the boolean scalar `skip` is true.

        If that cannot be done without reading `skip`, do nothing and return False. The caller must
        then `settle` before it steps the optimizer itself.
        """
        optimizer = self._optimizer
        if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
            return False
        if (take := self._plan()) is None:
            return False
        conditions = [self._condition(group, skip) for group in optimizer.param_groups]
        self._steps += 1
        with holding(optimizer, "conditions", conditions):
            take(skip)
        return True

    def may_be_ahead(self) -> bool:
        """Whether a schedule in `param_groups` may be ahead of later updates, until `settle`."""
        return not self._final and bool(self._logs)

    def settle(self, skipped: Sequence[bool]) -> None:
        """Take the flags of the steps since the last call, and set back what the host counted."""
        for log in self._logs.values():
            updates = sum(not skipped[step] for step in log.before)
            if updates < len(log.before):
                log.group.update(list(log.before.values())[updates])
        self._torch.settle(skipped)
        self._steps, self._logs = 0, {}

    def _plan(self) -> Callable[[Tensor], None] | None:
        if (ours := self._ours) is None:
            return self._torch.plan(self._steps)
        if not self._takes_nan:
            return None
        groups = zip(ours.param_groups, ours.prepare(), strict=True)
        # After a skip the host's counts are ahead, and only a learning rate can make up for that.
        if self._final or all(is_fused or "state" not in group for group, is_fused in groups):
            return lambda _: ours.step()
        return None

    def _condition(self, group: Group, skip: Tensor) -> Condition:
        scheduled = not self._final and self._ours is not None and _counts_steps(group)
        if not (self._final or (scheduled and with_gradients(group))):
            return Condition(skip)
        log = self._logs.setdefault(id(group), _GroupLog(group))
        log.before[self._steps] = {key: _copied(key, value) for key, value in group.items()}
        return Condition(skip, log.rate if scheduled else None)


class _GroupLog:
    """A parameter group's entries before each step, had none been skipped."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self.before: dict[int, Group] = {}
        self._rates: list[Tensor] = []
        self._updates: Tensor | None = None

    def rate(self, planned: float, skip: Tensor) -> Tensor:
        """Note the rate that the host plans, and look up the one for the count of real updates."""
        if self._updates is None:
            self._updates = torch.zeros_like(skip, dtype=torch.int64)
        self._rates.append(torch.full_like(skip, planned, dtype=torch.float64))
        rate = torch.stack(self._rates).take(self._updates)
        self._updates = self._updates + ~skip
        return rate


def _counts_steps(group: Group) -> bool:
    return "lr_scale" in group or "state" in group


def _copied(key: str, value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()  # A scheduler changes a learning rate that is a tensor in place.
    return dict(value) if key == "state" else value


def _takes_nan(value: Any) -> bool:
    """Whether every step in `value` is known to run harmlessly on a gradient that is not finite."""
    if isinstance(value, Mapping):
        return all(map(_takes_nan, value.values()))
    if not isinstance(value, GradientTransformation):
        return True
    if isinstance(value, Injected):
        return _takes_nan(value.first())
    if value._recipe is None or factory_of(value) in (stateless, stateless_with_tree_map):
        return False  # The user wrote it.
    _, given, parts = value._recipe
    if given is None:
        return all(map(_takes_nan, parts or ()))
    # Muon's spectral norm takes an SVD, which raises an error on NaN.
    return given.get("preconditioning") != "spectral" and _takes_nan(given)
