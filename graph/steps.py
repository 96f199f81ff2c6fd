"""A model's calls as a flat list of steps over numbered slots, and the loop that runs them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from operator import attrgetter
from types import FunctionType
from typing import Any

import torch

from ..functional.trees.containers import deep_new
from ..functional.trees.leaves import leaves_of
from ..shapes.callsite import Site
from ..shapes.dims import Dim, Size, evaluate, names_in
from ..shapes.errors import ShapeError, format_shape, printable
from ..shapes.expressions import Expression
from ..shapes.requirements import Requirement


class Slot:
    """Stands for a run-time value among a step's arguments."""

    def __init__(self, index: int) -> None:
        self.index = index

    def __repr__(self) -> str:
        return f"Slot({self.index})"


# The first slots hold the sizes of the named axes, the input's device and the model's dtype.
SIZES, DEVICE, DTYPE, FIRST_VALUE = range(4)

_FILLED = (Slot, Dim, Expression, slice)


@dataclass(frozen=True)
class NewSizes:
    """The data-dependent sizes in a step's results, and what to check once they are known."""

    places: tuple[tuple[str, int, int], ...]  # a name, and the slot and the axis to read it from
    shapes: tuple[tuple[int, tuple[Size, ...]], ...]  # each result's slot, and its composed shape
    requirements: dict[str, list[tuple[Requirement, tuple[str, ...]]]]  # by name; with all names
    totals: tuple[tuple[str, int, str], ...]  # a name, and the input that it is the count or sum of
    assumed: str  # what the composed shapes need of sizes that exist only inside the step

    def bind(self, step: Step, values: list[Any]) -> None:
        """Add the sizes to those of this call of the model, and check them."""
        sizes = values[SIZES] = dict(values[SIZES])  # calls on inputs of one shape share the dict
        for slot, composed in self.shapes:
            if values[slot].ndim != len(composed):
                raise self._misshapen(step, values[slot], composed, sizes)
        for name, slot, axis in self.places:
            if name not in sizes:
                sizes[name] = values[slot].shape[axis]
                for needed, names in self.requirements[name]:
                    if all(each in sizes for each in names) and not needed.is_met(sizes):
                        raise _unmet(step, values[slot], needed, sizes)
        for slot, composed in self.shapes:
            for size, formula in zip(values[slot].shape, composed, strict=True):
                if not Requirement(size, "==", formula).is_met(sizes):
                    raise self._misshapen(step, values[slot], composed, sizes)

    def rename(self, values: list[Any]) -> None:
        """When the step is made again on symbols, take the names that its results have now."""
        for name, slot, axis in self.places:
            shape = values[slot].shape  # a rewrite may have changed it
            values[SIZES][name] = shape[axis] if axis < len(shape) else Dim.named(name)

    def _misshapen(self, step: Step, y: Any, composed: Sequence[Size], sizes: Any) -> ShapeError:
        known = "".join(
            f", where {n} is {sizes[n]}" for n in sorted(names_in(composed)) if n in sizes
        )
        return ShapeError(
            f"{step.name} at {step.site} gave shape {format_shape(y.shape)}, but was composed to "
            f"give {format_shape(composed)}{known}",
            hint=f"that needs {self.assumed}, which values decide" if self.assumed else None,
        )


@dataclass(frozen=True)
class Step:
    """One call of `function`, or if that is None, of the model's current submodule `name`."""

    name: str
    function: Callable[..., Any] | None
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reads: tuple[int, ...]
    writes: tuple[int | None, ...]  # for each leaf of the result; None if it is not a tensor
    site: Site
    is_container: bool = False
    scalars: tuple[tuple[int, Any], ...] = ()  # non-tensor results, by index; must not change
    is_simple: bool = True  # its arguments are exactly the slots in `reads`
    releases: tuple[int, ...] = ()
    new_sizes: NewSizes | None = None
    # `function` in a tuple: torch 2.11's compiler would bind a tensor method to the step itself.
    boxed: tuple[Callable[..., Any] | None] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        vars(self)["boxed"] = (self.function,)

    def note(self, error: Exception) -> None:
        """Add a note to `error` that names this step."""
        error.add_note(f"in {printable(self.name)}, composed at {self.site}")

    def __getstate__(self) -> dict[str, Any]:
        # Some of torch's functions are closures, which pickle finds only by their public name.
        function = _public_names().get(id(self.function), self.function)
        return {**vars(self), "function": function, "boxed": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if isinstance(state["function"], str):
            vars(self)["function"] = attrgetter(state["function"])(torch)
        self.__post_init__()


@cache
def _public_names() -> dict[int, str]:
    owners = {name: attrgetter(name)(torch) for name in ("Tensor", "functional", "nn.functional")}
    return {
        id(value): f"{prefix}.{name}"
        for prefix, owner in owners.items()
        for name, value in vars(owner).items()
        if isinstance(value, FunctionType)
    }


def with_releases(steps: Sequence[Step], kept: Iterable[int]) -> tuple[Step, ...]:
    """Have each step drop the values that nothing after it reads."""
    needed = {*kept, *range(FIRST_VALUE)}
    result = []
    for step in reversed(steps):
        touched = {slot for slot in (*step.reads, *step.writes) if slot is not None}
        result.append(replace(step, releases=tuple(sorted(touched - needed))))
        needed |= touched
    return tuple(reversed(result))


def run(steps: Sequence[Step], values: list[Any], layers: Any) -> None:
    """Fill in `values`, which starts with the inputs and ends with the outputs."""
    for step in steps:
        function = step.boxed[0] if step.boxed[0] is not None else layers[step.name]
        try:
            if not step.is_simple:
                result = function(*fill(step.args, values), **fill(step.kwargs, values))
            elif len(step.reads) == 1:
                result = function(_take_argument(step, values))
            else:
                result = function(*[values[slot] for slot in step.reads])
        except Exception as error:
            if not torch.compiler.is_compiling():
                step.note(error)
            raise
        if step.is_container:
            _store(step, result, values)
        else:
            values[step.writes[0]] = result  # type: ignore[index]
        del result
        if step.new_sizes is not None:
            step.new_sizes.bind(step, values)
        for slot in step.releases:
            values[slot] = None


def fill(template: Any, values: Sequence[Any]) -> Any:
    """Put values in place of the slots and named sizes in `template`."""
    kind = type(template)
    if kind is Slot:
        return values[template.index]
    if kind is tuple or kind is list:
        return kind([fill(item, values) for item in template])
    if kind is dict:
        return {key: fill(item, values) for key, item in template.items()}
    if kind is Dim or kind is Expression:
        return evaluate(template, values[SIZES])
    if kind is slice:
        return slice(*fill([template.start, template.stop, template.step], values))
    if template is None or kind in (int, float, bool, str):
        return template
    return deep_new(template, lambda v: fill(v, values) if type(v) in _FILLED else v)


def _unmet(step: Step, y: Any, needed: Requirement, sizes: Any) -> ShapeError:
    known = " and ".join(f"{name} is {sizes[name]}" for name in sorted(needed.names))
    return ShapeError(
        f"{step.name} at {step.site} gave shape {format_shape(y.shape)} for these values, so "
        f"{known}, but {needed.needed_by} needs {needed}"
    )


def _take_argument(step: Step, values: list[Any]) -> Any:
    """Take a step's only argument. On its last use, clear the slot so the callee can free it."""
    slot = step.reads[0]
    value = values[slot]
    if slot in step.releases or slot in step.writes:
        values[slot] = None
    return value


def _store(step: Step, result: Any, values: list[Any]) -> None:
    leaves = leaves_of(result)
    if len(leaves) != len(step.writes):
        raise RuntimeError(
            f"{step.name} returned {len(leaves)} values, but {len(step.writes)} when composed"
        )
    for index, composed in step.scalars:
        if leaves[index] != composed:
            raise RuntimeError(
                f"{step.name} returned {leaves[index]!r}, but {composed!r} when composed, and the "
                "model holds that as a constant. Return a value that can change as a tensor."
            )
    for slot, leaf in zip(step.writes, leaves, strict=True):
        if slot is not None:
            values[slot] = leaf
