"""The `torch.optim.Optimizer` that `as_optimizer` returns."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate, zip_longest
from typing import Any

import torch
from torch import Tensor

from ...functional.trees.nodes import format_keys
from ...shapes.errors import format_dtype
from ...shapes.torch_internals import disable_compiler
from ..base import GradientTransformation
from .clipping import run_clipping
from .hyperparameters import Group, Hyperparameters
from .stepper import Condition, State, Stepper


class TransformationOptimizer(torch.optim.Optimizer):
    """Applies a transformation to each group of parameters, in place."""

    # A `Skipper` sets one for each group, during its call to `step`.
    conditions: Sequence[Condition] = ()

    def __init__(self, transformation: GradientTransformation, params: Iterable[Any]) -> None:
        self.transformation = transformation
        self._settings = Hyperparameters(transformation)
        self._steppers: list[Stepper] = []
        super().__init__(params, dict(self._settings.defaults))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "transformation": self.transformation}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settings = Hyperparameters(self.transformation)
        self._steppers = self._new_steppers(self.param_groups)

    def add_param_group(self, param_group: Group) -> None:
        """Add parameters, with their own hyperparameters. A tied one is listed once."""
        group = dict(param_group)
        if not isinstance(group["params"], Tensor | set):
            items: dict[int, Any] = {}
            for item in group["params"]:
                param = item[1] if isinstance(item, tuple) else item
                if isinstance(param, Tensor) and param.is_complex():
                    kind = format_dtype(param.dtype)
                    raise TypeError(f"as_optimizer: parameters must be real, not {kind}")
                items.setdefault(id(param), item)
            group["params"] = list(items.values())
        self._settings.complete(group)
        super().add_param_group(group)
        names = group.get("param_names", ())
        if len(set(names)) < len(names):
            self.param_groups.pop()
            repeated = Counter(names).most_common(1)[0][0]
            raise ValueError(f"as_optimizer: two parameters are named {repeated!r}")
        offset = sum([len(earlier["params"]) for earlier in self.param_groups[:-1]])
        self._steppers.append(Stepper(self._settings, offset))
        # If `state` were empty, torch.distributed.checkpoint would take a step to fill it.
        self.state.update({param: {} for param in group["params"] if param.requires_grad})

    def step(self, closure: Callable[[], Any] | None = None, **extra_args: Any) -> Any:
        """Update the parameters that have a gradient, and return what `closure` returns."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            self._update(extra_args)
        return loss

    @disable_compiler  # The fused kernels cannot be traced.
    def _update(self, extra_args: dict[str, Any]) -> None:
        batches = []
        gradients: list[Tensor] = []
        for group, stepper, condition in zip_longest(
            self.param_groups, self._steppers, self.conditions
        ):
            params, start = [], len(gradients)
            for param in group["params"]:
                gradient = param.grad
                if gradient is None and _has_pending_gradient(self.state.get(param)):
                    gradient = torch.zeros_like(param)
                if gradient is not None:
                    params.append(param)
                    dense = gradient.layout is torch.strided
                    gradients.append(gradient if dense else gradient.to_dense())
            if params:
                batches.append((group, stepper, condition, params, slice(start, len(gradients))))

        if gradients and self._settings.clipping:
            gradients = run_clipping(self._settings.clipping, gradients)
        for group, stepper, condition, params, span in batches:
            stepper.step(group, self.state, params, gradients[span], extra_args, condition)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients."""
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        # On a small model, the `record_function` in torch's version costs more than this loop.
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def prepare(self) -> list[bool]:
        """Make any state that is missing, and say for each group whether it is fused."""
        with torch.no_grad():
            for group, stepper in zip(self.param_groups, self._steppers, strict=True):
                stepper.prepare(group, self.state, [p for p in group["params"] if p.requires_grad])
        return [stepper.kernel is not None for stepper in self._steppers]

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch's format, complete even before the first step."""
        self.prepare()
        return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Copy in what `state_dict` returned. If it does not fit, nothing is changed.

        Raises:
            ValueError: If the parameters' names or shapes, or the transformation, differ.
        """
        # Torch's own version matches by position, and rounds the state to the parameter's dtype.
        saved = dict(state_dict)
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            saved = before(self, saved) or saved

        state: State = defaultdict(dict, _saved_entries(saved, self.param_groups))
        groups = []
        for group, theirs in zip(self.param_groups, saved["param_groups"], strict=True):
            settings = {k: v for k, v in theirs.items() if k not in ("params", "param_names")}
            self._settings.check_saved(settings)
            kept = {key: value for key, value in group.items() if key != "state"}
            groups.append({**kept, **copy.deepcopy(settings)})
        steppers = self._new_steppers(groups)
        with torch.no_grad():
            for group, stepper in zip(groups, steppers, strict=True):
                stepper.initialize(group, state, strict=True)

        self.state, self._steppers = state, steppers  # type: ignore[assignment]
        for group, loaded in zip(self.param_groups, groups, strict=True):
            group.update(loaded)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _new_steppers(self, groups: list[Group]) -> list[Stepper]:
        offsets = accumulate([len(group["params"]) for group in groups[:-1]], initial=0)
        return [Stepper(self._settings, offset) for offset in offsets]


def _has_pending_gradient(entries: dict[str, Any] | None) -> bool:
    """Whether `MultiSteps` holds a gradient from an earlier call that it has yet to apply."""
    return entries is not None and "acc_grads" in entries and bool(entries["acc_grads"].any())


def _saved_entries(saved: dict[str, Any], groups: list[Group]) -> State:
    """Each parameter's saved state, matched by name if both sides have names, or by position."""
    if not {"state", "param_groups"} <= saved.keys():
        raise ValueError(
            "as_optimizer: expected an optimizer's state_dict, got one with "
            f"{format_keys(list(saved))}"
        )
    if len(saved["param_groups"]) != len(groups):
        raise ValueError(
            f"as_optimizer: the saved state has {len(saved['param_groups'])} parameter groups, "
            f"not {len(groups)}"
        )
    return {
        param: saved["state"][index]
        for group, theirs in zip(groups, saved["param_groups"], strict=True)
        for param, index in zip(group["params"], _indices(group, theirs), strict=True)
        if index in saved["state"]
    }


def _indices(group: Group, theirs: Group) -> list[Any]:
    """List the saved index of each of `group`'s parameters."""
    indices: list[Any] = theirs["params"]
    # torch.distributed.checkpoint has matched by name already, and gives names for indices.
    matched = any(isinstance(index, str) for index in indices)
    if matched or "param_names" not in group or "param_names" not in theirs:
        if len(indices) != len(group["params"]):
            raise ValueError(
                f"as_optimizer: a saved group has {len(indices)} parameters, "
                f"not {len(group['params'])}"
            )
        return indices

    names = group["param_names"]
    if names == theirs["param_names"]:
        return indices
    by_name = dict(zip(theirs["param_names"], indices, strict=True))
    sides = {"lacks": set(names) - by_name.keys(), "has the unknown": by_name.keys() - set(names)}
    facts = [f"{verb} {format_keys(sorted(found))}" for verb, found in sides.items() if found]
    if facts:
        raise ValueError(f"as_optimizer: the saved state {' and '.join(facts)}")
    return [by_name[name] for name in names]
