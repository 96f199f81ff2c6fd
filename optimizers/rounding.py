"""Keeps the rounding error of half-precision parameters, so that small updates add up.

A parameter plus that error, its remainder, is exactly the value it would have had in float32.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..functional.trees.containers import deep_new
from ..functional.trees.nodes import Path
from ..functional.trees.paths import leaves_by_path, map_with_paths, with_leaves
from .arguments import recorded
from .base import GradientTransformation
from .leaves import HALF, as_tensor, check_shape, require_params

# The remainder's key in `optimizer.state[param]`.
REMAINDER = "param_remainder"


class RemainderState(NamedTuple):
    remainder: Any


@recorded
def carry_remainder() -> GradientTransformation:
    """Keep the part of an update that `apply_updates` rounds away, and add it to a later update.

    End a chain with this if the parameters are float16 or bfloat16. It keeps a float32 tensor for
    each of those, and leaves other updates as they are. `as_optimizer` does not need it.

    Examples:
        >>> tx = optimizers.chain(optimizers.sgd(1e-3), optimizers.carry_remainder())
        >>> weight = torch.tensor(1.0, dtype=torch.bfloat16)
        >>> state = tx.init(weight)
        >>> for _ in range(200):
        ...     updates, state = tx.update(torch.ones_like(weight), state, weight)
        ...     weight = optimizers.apply_updates(weight, updates)
        >>> weight
        tensor(0.8008, dtype=torch.bfloat16)
    """

    def init(params: Any) -> RemainderState:
        return RemainderState(deep_new(params, lambda param: zero_remainder(as_tensor(param))))

    def update(updates: Any, state: Any, params: Any = None) -> tuple[Any, RemainderState]:
        require_params("carry_remainder", params)
        by_path, remainders = leaves_by_path(params), leaves_by_path(state.remainder)

        def carry(path: Path, leaf: Any) -> Tensor:
            update = as_tensor(leaf)
            if path not in remainders:
                return update
            param = as_tensor(by_path[path])
            check_shape("carry_remainder", path, update, param, "parameter")
            exact = _unrounded(param, remainders[path]) + update
            moved, remainders[path] = _rounded(exact, param.dtype)
            change = torch.where(param.isinf(), update, moved.float() - param.float())
            return change.to(update.dtype)

        results = map_with_paths(carry, updates)
        return results, RemainderState(with_leaves(state.remainder, remainders))

    return GradientTransformation(init, update)


def zero_remainder(param: Tensor) -> Tensor | None:
    """The initial remainder of a half-precision parameter. Other parameters have none."""
    return torch.zeros_like(param, dtype=torch.float32) if param.dtype in HALF else None


def full_precision(param: Tensor, entries: dict[str, Any]) -> Tensor:
    """`param` plus its remainder in float32 if it is in half precision, and else `param`."""
    if param.dtype not in HALF:
        return param
    if REMAINDER not in entries:  # The model was cast after the optimizer's first step.
        return param.float()
    return _unrounded(param, entries[REMAINDER].to(param.device))


def round_into(param: Tensor, entries: dict[str, Any], exact: Tensor) -> None:
    """Store a float32 value in a half-precision parameter and its remainder."""
    nearest, entries[REMAINDER] = _rounded(exact, param.dtype)
    param.copy_(nearest)


def _unrounded(param: Tensor, remainder: Tensor) -> Tensor:
    wide = param.float()
    exact = wide + remainder
    # A weight that was overwritten, as in pruning, must not keep its old value's remainder.
    return torch.where(exact.to(param.dtype) == param, exact, wide)


def _rounded(exact: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    nearest = exact.to(dtype)
    return nearest, (exact - nearest.float()).nan_to_num(0.0, 0.0, 0.0)
