"""Steps one parameter group, with a fused kernel or else with the transformation's `update`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...functional.trees.paths import leaves_by_path
from ...shapes.errors import ShapeError, format_shape
from ..base import run
from ..leaves import Scalar, as_tensor, check_shape, widen
from ..masking import selected
from ..rounding import REMAINDER, full_precision, round_into, zero_remainder
from ..sharding import allow_plain_tensors, placed_like
from .fused import Kernel, can_fuse, recognise
from .hyperparameters import Group, Hyperparameters
from .state_layout import Entries, Key, Name, Position, assemble, take_apart, with_own_counts

State = dict[Tensor, dict[str, Any]]


class Condition(NamedTuple):
    """Makes a step depend on a flag that stays on the device.

    Attributes:
        skip: A boolean scalar. If it is true, the parameters and their own state stay as they are.
        rate: Maps the planned learning rate and `skip` to the rate to use.
    """

    skip: Tensor
    rate: Callable[[float, Tensor], Tensor] | None = None


class _Member(NamedTuple):
    key: Key
    entries: dict[str, Any]
    decays: bool


class Stepper:
    """Steps one group. It holds only caches: all values are in the group and `optimizer.state`.

    State that all parameters share, such as a schedule's count, is in `group["state"]`.

    Args:
        settings: Builds the transformation from the group's hyperparameters.
        offset: How many parameters the earlier groups hold.
    """

    def __init__(self, settings: Hyperparameters, offset: int) -> None:
        self._settings = settings
        self._offset = offset
        self._snapshot: list[Any] | None = None
        self._kernel: Kernel | None = None
        self._layout: Any = ()
        self._members: dict[int, _Member] = {}
        self._fusable = False

    @property
    def kernel(self) -> Kernel | None:
        """The fused kernel that steps the group, if there is one, as of the last `prepare`."""
        return self._kernel if self._fusable else None

    def step(
        self,
        group: Group,
        state: State,
        params: list[Tensor],
        gradients: list[Tensor],
        extra_args: dict[str, Any],
        condition: Condition | None,
    ) -> None:
        """Update `params`, which are those of the group that have a gradient."""
        members = self.prepare(group, state, params)
        kernel, planned = self.kernel, float(group["lr"])
        if kernel is not None:
            if kernel.schedule is not None:
                count = group["state"]["count"]
                planned *= float(kernel.schedule(count))
                group["state"]["count"] = count + 1
            planned *= kernel.rate
        skip = None if condition is None else condition.skip
        rate = condition.rate(planned, condition.skip) if condition and condition.rate else planned
        if kernel is None:
            self._step_unfused(group, members, params, gradients, extra_args, rate, skip)
        else:
            _, entries, decays = zip(*members, strict=True)
            kernel.step(zip(params, gradients, entries, decays, strict=True), rate, skip)
        self._settings.advance(group)

    def prepare(self, group: Group, state: State, params: list[Tensor]) -> list[_Member]:
        """Apply any change to the group's hyperparameters, and make state that `params` lack."""
        snapshot = self._settings.snapshot(group)
        if snapshot != self._snapshot:
            self._kernel = recognise(self._settings.build(group, 1.0))
            # A value that becomes nonzero can add a step to the chain, like `sgd`'s momentum.
            if [x == 0 for x in snapshot] != [x == 0 for x in self._snapshot or ()]:
                self._members = {}
            self._snapshot = snapshot

        members = []
        for param in params:
            member = self._members.get(id(param))
            if member is None or member.entries is not state.get(param):
                self.initialize(group, state)
                return [self._members[id(param)] for param in params]
            members.append(member)
        return members

    def initialize(self, group: Group, state: State, *, strict: bool = False) -> None:
        """Make state for every trainable parameter, and keep the values of any existing state.

        With `strict`, existing state must have exactly the entries that this transformation uses.
        """
        params = {
            key: param
            for key, param in zip(self._keys(group), group["params"], strict=True)
            if param.requires_grad or param.grad is not None or state.get(param)
        }
        self._settings.check_coverage(params)
        tx = self._settings.build(group, 1.0)
        with allow_plain_tensors(params.values()):
            first = with_own_counts(tx.init({key: widen(p) for key, p in params.items()}), params)
        self._layout, entries = take_apart(first)

        shared = _carry_over("the group", group.get("state"), entries.get(None, {}), strict)
        if shared:
            group["state"] = shared
        self._snapshot = self._settings.snapshot(group)
        kernel = self._kernel = recognise(tx)
        mask = True if kernel is None or kernel.decay_mask is None else kernel.decay_mask
        decaying = set(selected("add_decayed_weights", mask, params))
        self._fusable = all(map(can_fuse, params.values()))
        self._members = {}
        for key, param in params.items():
            fresh = entries.pop(key, {})
            if (remainder := zero_remainder(param)) is not None:
                fresh[REMAINDER] = remainder
            state[param] = _carry_over(f"parameter {key!r}", state.get(param), fresh, strict)
            self._members[id(param)] = _Member(key, state[param], (key,) in decaying)

    def _keys(self, group: Group) -> list[Key]:
        if "param_names" in group:
            return [Name(name) for name in group["param_names"]]
        return [Position(self._offset + index) for index in range(len(group["params"]))]

    def _step_unfused(
        self,
        group: Group,
        members: list[_Member],
        params: list[Tensor],
        gradients: list[Tensor],
        extra_args: dict[str, Any],
        rate: Scalar,
        skip: Tensor | None,
    ) -> None:
        keys = [member.key for member in members]
        by_key = dict(zip(keys, params, strict=True))
        stored: Entries = {m.key: m.entries for m in members}
        stored[None] = group.get("state", {})
        tx = self._settings.build(group, rate)

        with allow_plain_tensors(params):
            wide = dict(zip(keys, map(widen, gradients), strict=True))
            exact = {key: full_precision(param, stored[key]) for key, param in by_key.items()}
            updates, after = run(tx, wide, assemble(self._layout, stored), dict(exact), extra_args)
            entries = take_apart(after)[1]
            for owner in stored.keys() | entries.keys():
                before = [name for name in stored.get(owner, ()) if name != REMAINDER]
                if before != list(entries.get(owner, ())):
                    raise ValueError(
                        "as_optimizer: update must return a state with the structure that init "
                        f"gave it, but {before} became {list(entries.get(owner, ()))}"
                    )
            moves = _match(updates, by_key)

            inputs = {tensor.data_ptr() for tensor in (*params, *gradients)}
            for owner, values in entries.items():
                for name, value in values.items():
                    if isinstance(value, Tensor):
                        # Gradients and parameters change in place, so state must not alias them.
                        value = value.clone() if value.data_ptr() in inputs else value
                        value = placed_like(value, stored[owner][name])
                        if skip is not None and owner is not None:
                            value = torch.where(skip, stored[owner][name], value)
                    stored[owner][name] = value
            for key, update in moves.items():
                param = by_key[key]
                move = placed_like(update, param) if update.ndim else update
                if skip is not None:
                    move = torch.where(skip, -0.0, move)  # Adding 0.0 would change a -0.0.
                if exact[key] is param:
                    param.add_(move)
                else:
                    round_into(param, stored[key], (exact[key] + move).float())


def _match(updates: Any, params: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Find each parameter's update. All are checked before any is applied."""
    by_path: dict[Any, Tensor] = {(key,): param for key, param in params.items()}
    moves: dict[Any, Tensor] = {}
    for path, leaf in leaves_by_path(updates).items():
        if path not in by_path:
            raise ValueError("as_optimizer: update must return a dict with the keys it was given")
        update = as_tensor(leaf)
        if update.ndim:
            check_shape("as_optimizer", path, update, by_path[path], "parameter")
        moves[path[0]] = update
    return moves


def _carry_over(
    whose: str, old: Mapping[str, Any] | None, fresh: dict[str, Any], strict: bool
) -> dict[str, Any]:
    """Copy `old` values into tensors with the dtype, device and layout of the `fresh` ones."""
    old = old or {}
    # Only half-precision parameters have a remainder, and it starts at zero if none was saved.
    saved, kept = (sorted(entries.keys() - {REMAINDER}) for entries in (old, fresh))
    if strict and saved and saved != kept:
        raise ValueError(
            f"as_optimizer: the saved state of {whose} holds {saved}, "
            f"but this transformation keeps {kept}"
        )
    result = {}
    for name, like in fresh.items():
        value = old.get(name, like)
        if isinstance(value, Tensor) and isinstance(like, Tensor):
            if value.shape != like.shape:
                raise ShapeError(
                    f"the saved {name} of {whose} has shape {format_shape(value.shape)}, "
                    f"not {format_shape(like.shape)}",
                    who="as_optimizer",
                )
            value = torch.empty_like(like).copy_(placed_like(value, like))
        result[name] = value
    return result
