"""Runs a gradient transformation as a `torch.optim.Optimizer`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from ...functional.trees.paths import leaves_by_path
from ..base import GradientTransformation, check_transformation

if TYPE_CHECKING:
    from .optimizer import TransformationOptimizer

# What `torch.compile` and activation checkpointing add to the names of the parameters they wrap.
_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def as_optimizer(
    transformation: GradientTransformation,
    module_or_parameters: nn.Module | Mapping[str, Tensor] | Iterable[Any],
) -> TransformationOptimizer:
    """Make a `torch.optim.Optimizer` that applies `transformation` to parameters in place.

    The transformation and its masks see a dict from each parameter's name, or else its position,
    to the parameter. Those without a gradient are left out, and their state is unchanged.

    `param_groups` shows the numeric arguments, with torch's names `lr` and `betas`, and changes to
    them take effect. If the chain has no single learning rate, `lr` is a multiplier that starts at
    1. Keywords given to `step` go to the transformation as extra arguments.

    Args:
        transformation: Chains that amount to SGD, Adam or AdamW run in torch's fused kernels.
        module_or_parameters: A module, a dict of tensors, or whatever torch's optimizers take.
            Nested keys are joined with dots. Given names, `load_state_dict` matches by them.

    Examples:
        >>> model = nn.Linear(4, 2)
        >>> optimizer = optimizers.as_optimizer(optimizers.adamw(1e-3), model)
        >>> model(torch.ones(4)).sum().backward()
        >>> optimizer.step()
        >>> optimizer.param_groups[0]["lr"], list(optimizer.state[model.bias])
        (0.001, ['count', 'mu', 'nu'])
    """
    from .optimizer import TransformationOptimizer  # Imported late, to keep imports fast.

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
        source = [(".".join(map(str, path)), x) for path, x in leaves_by_path(source).items()]
    return TransformationOptimizer(transformation, source)
