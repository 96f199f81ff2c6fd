"""Applying transformations to some of the parameters."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from ..functional.trees.containers import deep_flatten
from ..functional.trees.nodes import Path, format_path
from ..functional.trees.paths import leaves_by_path, map_with_paths, with_leaves
from ..shapes.errors import unknown_name
from .arguments import recorded
from .base import (
    GradientTransformation,
    GradientTransformationExtraArgs,
    check_transformation,
    run,
)
from .stateless import set_to_zero, stateless

# A container of bools shaped like the parameters, in which one bool may stand for a whole branch,
# or a function from the parameters to such a container.
Mask: TypeAlias = Any


class MaskedState(NamedTuple):
    inner_state: Any


class PartitionState(NamedTuple):
    inner_states: Any


@recorded
def masked(
    inner: GradientTransformation, mask: Mask, *, mask_compatible_extra_args: bool = False
) -> GradientTransformationExtraArgs:
    """Apply `inner` where `mask` is true. The other updates pass through **unchanged**.

    Args:
        inner: It sees `None` in place of the other leaves, and keeps no state for them.
        mask: A container of bools, in which one bool may stand for a whole branch, or a function
            from the parameters to such a container.
        mask_compatible_extra_args: Whether to mask extra arguments shaped like the updates too.

    Examples:
        >>> tx = optimizers.masked(optimizers.scale(10.0), {"w": True, "b": False})
        >>> gradients = {"w": torch.tensor(1.0), "b": torch.tensor(1.0)}
        >>> tx.update(gradients, tx.init(gradients))[0]
        {'w': tensor(10.), 'b': tensor(1.)}
    """
    check_transformation("masked", inner)

    def init(params: Any) -> MaskedState:
        return MaskedState(inner.init(_only(params, selected("masked", mask, params))))

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        paths = selected("masked", mask, updates if params is None else params)
        updates, inner_state = _run_on(
            paths, inner, updates, state.inner_state, params, extra_args, mask_compatible_extra_args
        )
        return updates, MaskedState(inner_state)

    return GradientTransformationExtraArgs(init, update)


@recorded
def freeze(mask: Mask) -> GradientTransformation:
    """Make the updates exactly zero where `mask` is true.

    Unlike Optax's, it works at any position in a chain, even before weight decay.

    Examples:
        >>> tx = optimizers.chain(optimizers.freeze([True, False]), optimizers.adamw(0.5))
        >>> params = [torch.tensor(1.0), torch.tensor(0.0)]
        >>> tx.update([1.0, 1.0], tx.init(params), params)[0]
        [tensor(0.), tensor(-0.5000)]
    """
    zero = set_to_zero()

    def apply(updates: Any, params: Any) -> Any:
        paths = selected("freeze", mask, updates if params is None else params)
        return _run_on(paths, zero, updates, None, None, {}, False)[0]

    return stateless(apply)


@recorded
def partition(
    transforms: Mapping[Any, GradientTransformation],
    param_labels: Any,
    *,
    mask_compatible_extra_args: bool = False,
) -> GradientTransformationExtraArgs:
    """Give each parameter to the transformation that its label names.

    Args:
        transforms: A transformation for each label.
        param_labels: As the mask of `masked`, with labels in place of bools.
        mask_compatible_extra_args: As in `masked`.

    Examples:
        >>> rates = {"slow": optimizers.sgd(0.1), "fast": optimizers.sgd(1.0)}
        >>> tx = optimizers.partition(rates, {"body": "slow", "head": "fast"})
        >>> gradients = {"body": [1.0, 2.0], "head": 1.0}
        >>> tx.update(gradients, tx.init(gradients))[0]
        {'body': [tensor(-0.1000), tensor(-0.2000)], 'head': tensor(-1.)}
    """
    for tx in transforms.values():
        check_transformation("partition", tx)

    def members(tree: Any) -> dict[Hashable, list[Path]]:
        paths: dict[Hashable, list[Path]] = {label: [] for label in transforms}
        for path, label in _labels("partition", param_labels, tree).items():
            if label not in paths:
                raise unknown_name("partition label", label, map(str, transforms))
            paths[label].append(path)
        return paths

    def init(params: Any) -> PartitionState:
        paths = members(params)
        return PartitionState(
            {label: tx.init(_only(params, paths[label])) for label, tx in transforms.items()}
        )

    def update(updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        paths, states = members(updates if params is None else params), dict(state.inner_states)
        for label, tx in transforms.items():
            updates, states[label] = _run_on(
                paths[label],
                tx,
                updates,
                states[label],
                params,
                extra_args,
                mask_compatible_extra_args,
            )
        return updates, PartitionState(states)

    return GradientTransformationExtraArgs(init, update)


def selected(who: str, mask: Mask, tree: Any) -> list[Path]:
    """List the paths to the leaves of `tree` at which `mask` is true."""
    flags = _labels(who, mask, tree)
    for path, flag in flags.items():
        if not isinstance(flag, int | np.bool_):
            raise TypeError(
                f"{who}: a mask holds one bool for each parameter, but has "
                f"{type(flag).__name__} at {format_path(path)}"
            )
    return [path for path, flag in flags.items() if flag]


def _labels(who: str, labels: Any, tree: Any) -> dict[Path, Any]:
    """Find each leaf's label, which is at its own path or at that of a branch that holds it."""
    given = leaves_by_path(labels(tree) if callable(labels) else labels)
    found = {}
    for path in leaves_by_path(tree):
        branches = [path[:depth] for depth in range(len(path) + 1) if path[:depth] in given]
        if not branches:
            known = ", ".join([format_path(path) for path in given][:5]) or "nothing"
            raise ValueError(
                f"{who}: no entry covers the parameter {format_path(path)}; "
                f"the entries begin with {known}"
            )
        found[path] = given[branches[0]]
    return found


def _only(tree: Any, paths: Iterable[Path]) -> Any:
    kept = dict.fromkeys(paths)
    chosen = map_with_paths(lambda path, leaf: leaf if path in kept else None, tree)
    # A bare `None` would read as "no params were given".
    return () if chosen is None and tree is not None else chosen


def _run_on(
    paths: list[Path],
    tx: GradientTransformation,
    updates: Any,
    state: Any,
    params: Any,
    extra_args: dict[str, Any],
    mask_extra_args: bool,
) -> tuple[Any, Any]:
    """Run `tx` on the leaves at `paths`, and put its results among the other updates."""
    if mask_extra_args:
        structure = deep_flatten(updates)[1]
        extra_args = {
            name: _only(value, paths) if deep_flatten(value)[1] == structure else value
            for name, value in extra_args.items()
        }
    results, state = run(tx, _only(updates, paths), state, _only(params, paths), extra_args)
    changed, places = leaves_by_path(results), leaves_by_path(updates)
    for path in changed:
        if path not in places:
            raise ValueError(
                f"an inner step returned an update at {format_path(path)}, but was given none there"
            )
    return with_leaves(updates, changed), state
