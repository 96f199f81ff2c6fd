"""Running transformations one after another."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..functional.trees.paths import leaves_by_path, with_leaves
from .arguments import factory_of, steps
from .base import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    Recipe,
    check_transformation,
    run,
    with_own_cache,
)
from .leaves import HALF, cast_like
from .masking import freeze


def chain(*args: GradientTransformation) -> GradientTransformationExtraArgs:
    """Run transformations in order. The state is the tuple of their states.

    Extra keywords go to every member that takes them, and `params` is left out when it is `None`.
    Half-precision updates stay in float32 from the first member to the last.

    Examples:
        >>> tx = optimizers.chain(optimizers.clip(1.0), optimizers.scale(-0.5))
        >>> tx.update(torch.tensor([4.0, -0.5]), tx.init(None))[0]
        tensor([-0.5000,  0.2500])
    """
    for tx in args:
        check_transformation("chain", tx)
    # Momentum, noise or decay after a `freeze` would move its parameters again.
    freezes = [step for tx in args[:-1] for step in steps(tx) if factory_of(step) is freeze]

    def init(params: Any) -> tuple[Any, ...]:
        return tuple([tx.init(params) for tx in args])

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        if not isinstance(state, tuple | list) or len(state) != len(args):
            raise ValueError(
                f"chain: expected the {len(args)} states from its init; "
                "the call is update(updates, state, params)"
            )
        leaves = leaves_by_path(updates)
        half = {at: x for at, x in leaves.items() if isinstance(x, Tensor) and x.dtype in HALF}
        if half:
            updates = with_leaves(updates, {path: leaf.float() for path, leaf in half.items()})

        states = list(state)
        for index, tx in enumerate(args):
            updates, states[index] = run(tx, updates, state[index], params, extra_args)
        for step in freezes:
            updates, _ = run(step, updates, None, params, {})

        return cast_like(updates, half) if half else updates, tuple(states)

    chained = GradientTransformationExtraArgs(init, with_own_cache(update))
    chained._recipe = Recipe(chain, None, args)
    return chained
