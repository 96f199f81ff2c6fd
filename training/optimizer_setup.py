"""Gives `fit` a torch optimizer over the model's final parameters."""

from __future__ import annotations

from typing import Any

from torch import nn
from torch.optim import LBFGS, Optimizer

from .. import optimizers
from ..shapes.eager import is_sharded


class PendingOptimizer:
    """Checks the optimizer now, and binds it after FSDP or initialization replaces parameters."""

    def __init__(self, given: Any, model: nn.Module) -> None:
        if isinstance(given, LBFGS):
            raise TypeError("LBFGS evaluates the loss many times a step: write that loop by hand")
        if isinstance(given, Optimizer):
            names = {id(parameter): name for name, parameter in model.named_parameters()}
            groups = [group["params"] for group in given.param_groups]
            if foreign := sum(id(p) not in names for group in groups for p in group):
                raise ValueError(
                    f"the optimizer holds {foreign} parameters that are not the model's\n  hint: "
                    "make it from model.parameters(), and keep all that is trained in the model"
                )
            self._names = [[names[id(parameter)] for parameter in group] for group in groups]
        elif not isinstance(given, optimizers.GradientTransformation):
            raise TypeError(
                "expected a transformation such as optimizers.adamw(1e-3), or a torch optimizer "
                f"such as torch.optim.AdamW(model.parameters()), got {given!r}"
            )
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise ValueError("the model has no parameters to train: it has none, or all are frozen")
        self._given, self._model = given, model

    def bind(self) -> Optimizer:
        given = self._given
        if not isinstance(given, Optimizer):
            return optimizers.as_optimizer(given, self._model)
        current = dict(self._model.named_parameters(remove_duplicate=False))
        for group, names in zip(given.param_groups, self._names, strict=True):
            for index, name in enumerate(names):
                old, new = group["params"][index], current[name]
                if old is not new and given.state.get(old):
                    raise ValueError(
                        f"the optimizer has state for {name}, which was replaced when the model "
                        "was sharded or initialized\n  hint: pass a transformation instead"
                    )
                group["params"][index] = new
            if len(set(map(is_sharded, group["params"]))) > 1 and group.get("foreach", 0) is None:
                group["foreach"] = False  # Those kernels cannot mix DTensors and plain tensors.
        return given
