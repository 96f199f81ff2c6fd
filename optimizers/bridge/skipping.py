"""Optimizer steps that a flag on the device can skip, so that the host need not wait to read it.

What is on the device, the parameters and their state, is left as it was by the kernels. What is on
the host, a group's `lr` and step counts, moves on as if no step were skipped, and is set back once
the flags have been read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ...shapes.torch_internals import GLOBAL_STEP_HOOKS
from ..arguments import factory_of
from ..base import GradientTransformation
from ..injection import Injected
from ..stateless import stateless, stateless_with_tree_map
from .hyperparameters import Group
from .optimizer import TransformationOptimizer
from .stepper import Condition


class Skipper:
    """Steps an optimizer unless a flag is set. There is a subclass for each kind of optimizer.

    Args:
        final: Whether every step after a skipped one is skipped too.
    """

    def __init__(self, optimizer: Optimizer, *, final: bool) -> None:
        self._optimizer, self._final = optimizer, final
        self._steps = 0  # since `settle`
        self._logs: dict[int, _GroupLog] = {}

    def step(self, skip: Tensor) -> bool:
        """Update the parameters, unless the boolean scalar `skip` is true.

        If that cannot be done without reading `skip`, do nothing and return False. The caller must
        then `settle` before it steps the optimizer itself.
        """
        if _is_hooked(self._optimizer) or (take := self._plan()) is None:
            return False
        for group in self._optimizer.param_groups if self._final else ():
            self._log(group)
        take(skip)
        self._steps += 1
        return True

    def may_be_ahead(self) -> bool:
        """Whether a schedule in `param_groups` may be ahead of later updates, until `settle`."""
        return not self._final and bool(self._logs)

    def settle(self, skipped: Sequence[bool]) -> None:
        """Take the flags of the steps since the last call, and set back what the host counted."""
        for log in self._logs.values():
            log.go_back(sum(not skipped[step] for step in log.before))
        self._steps, self._logs = 0, {}

    def _plan(self) -> Callable[[Tensor], None] | None:
        """A function that takes the next step unless its flag is set, if there can be one."""
        raise NotImplementedError

    def _log(self, group: Group) -> _GroupLog:
        log = self._logs.setdefault(id(group), _GroupLog(group))
        log.before[self._steps] = {key: _copied(key, value) for key, value in group.items()}
        return log


class TransformationSkipper(Skipper):
    """For an optimizer from `as_optimizer`."""

    _optimizer: TransformationOptimizer

    def __init__(self, optimizer: TransformationOptimizer, *, final: bool) -> None:
        super().__init__(optimizer, final=final)
        self._takes_nan = _takes_nan(optimizer.transformation)

    def _plan(self) -> Callable[[Tensor], None] | None:
        if not self._takes_nan:
            return None
        groups = zip(self._optimizer.param_groups, self._optimizer.prepare(), strict=True)
        # After a skip the host's counts are ahead, and only a learning rate can make up for that.
        if self._final or all(is_fused or "state" not in group for group, is_fused in groups):
            return self._take
        return None

    def _take(self, skip: Tensor) -> None:
        conditions = [self._condition(group, skip) for group in self._optimizer.param_groups]
        with holding(self._optimizer, "conditions", conditions):
            self._optimizer.step()

    def _condition(self, group: Group, skip: Tensor) -> Condition:
        counts_steps = "lr_scale" in group or "state" in group
        if self._final or not (counts_steps and with_gradients(group)):
            return Condition(skip)
        return Condition(skip, self._log(group).rate)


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

    def go_back(self, updates: int) -> None:
        """Give the group the entries that it had after this many of the steps."""
        if updates < len(self.before):
            for key, old in list(self.before.values())[updates].items():
                now = self.group.get(key)
                self.group[key] = now.copy_(old) if isinstance(now, Tensor) else old


def with_gradients(group: Group) -> list[Tensor]:
    return [param for param in group["params"] if param.grad is not None]


@contextlib.contextmanager
def holding(optimizer: Optimizer, name: str, value: object) -> Iterator[None]:
    """Give `optimizer` an attribute for a while."""
    setattr(optimizer, name, value)
    try:
        yield
    finally:
        delattr(optimizer, name)


def _is_hooked(optimizer: Optimizer) -> bool:
    """Whether other code runs with each step, apart from the wrapper that a scheduler adds."""
    own = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    step = vars(optimizer).get("step")
    is_wrapped = step is not None and getattr(step, "__wrapped__", None) is not type(optimizer).step
    return is_wrapped or any((*own, *GLOBAL_STEP_HOOKS))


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
