"""Stops parts of a module from learning."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import nn

from ..graph.layer import Module
from .globs import matching
from .io.weights import require_built


def freeze(model: Module, *patterns: str) -> Module:
    """Stop the matching weights from training, in place, and return `model`.

    A frozen batch norm also keeps its statistics: it stays in eval mode after `model.train()`.

    Args:
        patterns: Globs over the paths of layers and weights, such as `"encoder"`, `"block_[01]*"`
            or `"*.bias"`. With none, everything is frozen. One that matches nothing is an error.

    Examples:
        >>> model = rv.Sequential("batch 4", L.Dense(8), L.Dense(2, name="head"))
        >>> [name for name, p in rv.freeze(model, "dense_*").named_parameters() if p.requires_grad]
        ['head.weight', 'head.bias']
    """
    parameters, norms = _chosen(model, patterns)
    for parameter in parameters:
        parameter.requires_grad_(False)
        parameter.grad = None  # or an optimizer that holds it would keep applying the last one
    for norm in norms:
        keep_statistics(norm)
    return model


def unfreeze(model: Module, *patterns: str) -> Module:
    """Undo `freeze` for the matching weights, or for all, in place, and return `model`.

    Examples:
        >>> model = rv.freeze(rv.Sequential("batch 4", L.Dense(8), L.Dense(2, name="head")))
        >>> rv.unfreeze(model, "head").head.weight.requires_grad
        True
    """
    parameters, norms = _chosen(model, patterns)
    for parameter in parameters:
        parameter.requires_grad_(parameter.is_floating_point() or parameter.is_complex())
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    for norm in filter(keeps_statistics, norms):
        del vars(norm)["train"]
        norm.train(parents.get(norm, norm).training)
    return model


def keep_statistics(norm: nn.Module) -> None:
    # Overriding `train` on the instance works for torch's norms too, and survives a copy or pickle.
    vars(norm)["train"] = partial(_stay_in_eval_mode, norm)
    norm.eval()


def keeps_statistics(module: nn.Module) -> bool:
    return getattr(vars(module).get("train"), "func", None) is _stay_in_eval_mode


def _stay_in_eval_mode(norm: nn.Module, mode: bool = True) -> nn.Module:
    return type(norm).train(norm, False)


def _chosen(model: nn.Module, patterns: Sequence[str]) -> tuple[list[nn.Parameter], set[nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected a module, then patterns; got {type(model).__name__}")
    require_built(model)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    modules = dict(model.named_modules(remove_duplicate=False))
    norms = {
        f"{path}.running_mean".lstrip("."): module
        for path, module in modules.items()
        if module._buffers.get("running_mean") is not None
    }
    chosen = matching(patterns, [*filter(None, modules), *parameters, *norms])
    return (
        [parameter for path, parameter in parameters.items() if path in chosen],
        {norm for path, norm in norms.items() if path in chosen},
    )
