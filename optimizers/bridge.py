"""Runs a gradient transformation as a `torch.optim.Optimizer`."""

from __future__ import annotations

import copy
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo  # `torch.compiler.disable` would import dynamo now.

from ..functional.containers import deep_flatten
from ..shapes.errors import format_dtype
from .base import GradientTransformation, check_transformation
from .fused import clipped
from .leaves import widen
from .plain import clip_by_global_norm
from .recipes import arguments, maker
from .restoring import saved_entries
from .settings import Group, Settings
from .sharding import mixing
from .stepper import State, Stepper

# What `torch.compile` and activation checkpointing add to the names of the parameters they wrap.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def as_optimizer(
    transformation: GradientTransformation,
    module_or_parameters: nn.Module | Mapping[str, Tensor] | Iterable[Any],
) -> torch.optim.Optimizer:
    """Make a `torch.optim.Optimizer` that applies `transformation` to parameters in place.

    The transformation and its masks see a dict from each parameter's name, or else its position,
    to the parameter. Those without a gradient are left out, and their state stands still.

    `param_groups` shows the numeric arguments, with torch's names `lr` and `betas`, and changes to
    them take effect. If the chain has no single learning rate, `lr` is a multiplier that starts at
    1. Keywords given to `step` go to the transformation as extra arguments.

    Args:
        transformation: Chains that amount to SGD, Adam or AdamW run in torch's fused kernels.
        module_or_parameters: A module, a dict of tensors, or whatever torch's optimizers take.
            Nested keys are joined with dots. Given names, `load_state_dict` matches by them.

    Example:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = optimizers.as_optimizer(optimizers.adamw(1e-3), model)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.param_groups[0]["lr"], list(optimizer.state[model.bias])
        (0.001, ['count', 'mu', 'nu'])
    """
    check_transformation("as_optimizer", transformation)
    source: Any = module_or_parameters
    if isinstance(source, nn.parallel.DistributedDataParallel | nn.DataParallel):
        source = source.module
    if isinstance(source, nn.Module):
        source = [
            (".".join([part for part in name.split(".") if part not in _WRAPPERS]), param)
            for name, param in source.named_parameters()
        ]
    elif isinstance(source, Mapping):
        source = [(".".join(map(str, path)), x) for path, x in deep_flatten(source)[0].items()]
    return TransformationOptimizer(transformation, source)


class TransformationOptimizer(torch.optim.Optimizer):
    """What `as_optimizer` returns."""

    def __init__(self, transformation: GradientTransformation, params: Iterable[Any]) -> None:
        self.transformation = transformation
        self._settings = Settings(transformation)
        self._steppers: list[Stepper] = []
        super().__init__(params, dict(self._settings.defaults))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "transformation": self.transformation}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._settings = Settings(self.transformation)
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
        self._steppers.append(self._new_steppers(self.param_groups)[-1])
        # Were `state` empty, torch.distributed.checkpoint would take a step in order to fill it.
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

    @_disable_dynamo  # The fused kernels cannot be traced.
    def _update(self, extra_args: dict[str, Any]) -> None:
        batches = []
        gradients: list[Tensor] = []
        for group, stepper in zip(self.param_groups, self._steppers, strict=True):
            params, start = [], len(gradients)
            for param in group["params"]:
                gradient = param.grad
                if gradient is None and _has_accumulated(self.state.get(param)):
                    gradient = torch.zeros_like(param)
                if gradient is not None:
                    params.append(param)
                    dense = gradient.layout is torch.strided
                    gradients.append(gradient if dense else gradient.to_dense())
            if params:
                batches.append((group, stepper, params, slice(start, len(gradients))))

        if gradients and self._settings.preparations:
            gradients = _prepare(self._settings.preparations, gradients)
        for group, stepper, params, span in batches:
            stepper.step(group, self.state, params, gradients[span], extra_args)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients."""
        if not set_to_none:
            super().zero_grad(set_to_none)
            return
        # On a small model, the profiler's range in torch's own version costs more than this loop.
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Return the state in torch's format, complete even before the first step."""
        with torch.no_grad():
            for group, stepper in zip(self.param_groups, self._steppers, strict=True):
                stepper.prepare(group, self.state, [p for p in group["params"] if p.requires_grad])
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

        state: State = defaultdict(dict, saved_entries(saved, self.param_groups))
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
        sizes = [len(group["params"]) for group in groups]
        return [Stepper(self._settings, sum(sizes[:index])) for index in range(len(sizes))]


def _has_accumulated(entries: dict[str, Any] | None) -> bool:
    """Whether `MultiSteps` holds a gradient from an earlier call that it has yet to apply."""
    return entries is not None and "acc_grads" in entries and bool(entries["acc_grads"].any())


def _prepare(preparations: list[GradientTransformation], gradients: list[Tensor]) -> list[Tensor]:
    gradients = [widen(gradient) for gradient in gradients]
    for step in preparations:
        if maker(step) is clip_by_global_norm:
            gradients = clipped(gradients, arguments(step)["max_norm"])
        else:
            with mixing(gradients):
                gradients, _ = step.update(gradients, None)
    return gradients
