"""Shows a transformation's arguments in `param_groups`, and rebuilds it when they change."""

from __future__ import annotations

from numbers import Real
from typing import Any

from ..arguments import arguments, factory_of, remake, steps
from ..base import GradientTransformation
from ..chains import chain
from ..leaves import Scalar
from ..masking import masked, selected
from ..moments import trace
from ..schedules import Schedule, value_at
from ..stateless import centralize, clip, clip_by_block_rms, clip_by_global_norm, identity, scale

Group = dict[str, Any]

# These need neither state nor parameters, so they can run once over the gradients of all groups.
_CLIPPING = (clip_by_global_norm, clip, clip_by_block_rms, centralize)

# The noise's key is stored in the state, so changing it in a group would have no effect.
_HIDDEN = ("key", "seed", "learning_rate")


class Hyperparameters:
    """Maps between a transformation's arguments and the entries of a parameter group.

    An argument is shown if it is a number and only one member of the chain has it.

    Attributes:
        clipping: The clipping and centring that the chain begins with.
        defaults: The entries that a new group starts with.
    """

    def __init__(self, transformation: GradientTransformation) -> None:
        self._parts = steps(transformation, named=True)
        self.clipping: list[GradientTransformation] = []
        while self._parts and factory_of(self._parts[0]) in _CLIPPING:
            self.clipping.append(self._parts.pop(0))

        owners: dict[str, list[tuple[int, str, Any]]] = {}
        for index, part in enumerate(self._parts):
            for name, value in arguments(part).items():
                key = "momentum" if factory_of(part) is trace and name == "decay" else name
                owners.setdefault(key, []).append((index, name, value))
        sole = {key: found[0] for key, found in owners.items() if len(found) == 1}
        self._shown = {
            key: (index, name, value)
            for key, (index, name, value) in sole.items()
            if key not in _HIDDEN and (_is_number(value) or (key == "momentum" and value is None))
        }

        self.defaults: Group = {"lr": 1.0}
        self._rate_owner: int | None = None
        self._schedule: Schedule | None = None
        index, _, rate = sole.get("learning_rate", (0, "", None))
        if callable(rate):
            self._rate_owner, self._schedule = index, rate
            self.defaults = {"lr": float(value_at(rate, 0)), "lr_scale": 1.0, "step": 0}
        elif _is_number(rate):
            self._rate_owner, self.defaults["lr"] = index, float(rate)
        for key, (_, _, value) in self._shown.items():
            self.defaults[key] = value if isinstance(value, int) else float(value or 0)
        if "b1" in self.defaults and "b2" in self.defaults:
            self.defaults["betas"] = (self.defaults.pop("b1"), self.defaults.pop("b2"))
        self._keys = [key for key in self.defaults if key not in ("lr", "lr_scale", "step")]

    def snapshot(self, group: Group) -> list[Any]:
        """Everything but the learning rate that `build` reads from `group`."""
        return [group[key] for key in self._keys]

    def build(self, group: Group, rate: Scalar) -> GradientTransformation:
        """Make the chain without its initial clipping, with `group`'s entries and `rate`."""
        entries = dict(group)
        if "betas" in self.defaults:
            entries["b1"], entries["b2"] = group["betas"]
        changes: list[dict[str, Any]] = [{} for _ in self._parts]
        for key, (index, name, original) in self._shown.items():
            if entries[key] != (original or 0):
                changes[index][name] = entries[key]
        if self._rate_owner is not None:
            changes[self._rate_owner]["learning_rate"] = rate
        parts = map(remake, self._parts, changes)
        return chain(*parts, scale(rate) if self._rate_owner is None and rate != 1 else identity())

    def complete(self, group: Group) -> None:
        """Check the entries of a new group, and set its `lr` if there is a schedule."""
        if self._schedule and "lr" in group:
            raise ValueError(
                "as_optimizer: the schedule sets lr, so give the group an lr_scale instead"
            )
        for key in ("lr_scale", "betas", "eps", "weight_decay", "momentum"):
            if key in group and key not in self.defaults:
                raise ValueError(
                    f"as_optimizer: a group sets {key!r}, which this transformation would ignore; "
                    f"it reads {', '.join(self.defaults)}"
                )
        if self._schedule:
            group["lr"] = self.defaults["lr"] * group.get("lr_scale", 1.0)

    def check_coverage(self, params: dict[Any, Any]) -> None:
        """Refuse a chain of masked optimizers that would add a raw gradient to a parameter."""
        if not all(factory_of(part) is masked for part in self._parts):
            return
        given = [arguments(part) for part in self._parts]
        inner = [step for each in given for step in steps(each["inner"], named=True)]
        if not any("learning_rate" in arguments(step) for step in inner):
            return
        covered = {path for each in given for path in selected("masked", each["mask"], params)}
        for key in params:
            if (key,) not in covered:
                raise ValueError(
                    f"as_optimizer: masked leaves out parameter {key!r}, whose gradient would be "
                    "added to it and raise the loss; use freeze to hold it still, or partition"
                )

    def check_saved(self, saved: Group) -> None:
        """Raise a `ValueError` if the group was saved by another kind of optimizer."""
        missing = [key for key in self.defaults if key not in saved]
        if "lr_scale" in saved and not self._schedule:
            raise ValueError("as_optimizer: the saved state follows a schedule, and this does not")
        if missing:
            raise ValueError(
                f"as_optimizer: the saved state has no {', '.join(missing)}, "
                "so it comes from another transformation"
            )

    def advance(self, group: Group) -> None:
        """Set `lr` to the schedule's next value. A change made by the user is kept as a factor."""
        if self._schedule is None:
            return
        planned, rate = float(value_at(self._schedule, group["step"])), float(group["lr"])
        if planned and rate != planned * group["lr_scale"]:
            if rate == 0 and group.get("initial_lr") == 0:
                raise ValueError(
                    "as_optimizer: a torch scheduler holds lr at 0, the first value of the "
                    "transformation's own schedule; use only one of the two"
                )
            group["lr_scale"] = rate / planned
        group["step"] += 1
        group["lr"] = float(value_at(self._schedule, group["step"])) * group["lr_scale"]


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)
