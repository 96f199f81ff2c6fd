"""What one traced call of `forward` did, as plain data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from ....functional.trees.containers import deep_flatten
from ....functional.trees.leaves import leaves_of
from ....graph.graph import ModuleCall
from ....graph.symbol import Node, Symbol
from ....shapes.callsite import Site
from ....shapes.dims import Dim
from ....shapes.requirements import Requirement
from ....shapes.spec import Spec
from .sizes import Comparison


class Value(Spec):
    """A tensor's contents at one moment of a trace.

    Attributes:
        source: The call that made it, or an input's position, or a weight's path.
        key: Equal for two values, of any traces of one module, that are computed in the same way.
        has_gradient: It depends differentiably on a parameter or a floating input.
        is_constant: It depends on no input, size, random draw or entry of the `state_dict`.
        symbol: Stands for it in shape rules, which look back to see if two masks are the same.
        iteration: The iteration of a loop over nonzero entries that made it, and that alone may
            use it.
    """

    def __init__(
        self, spec: Any, source: Call | int | str, key: int, has_gradient: bool, is_constant: bool
    ) -> None:
        super().__init__(spec.shape, spec.dtype)
        self.source, self.key, self.is_constant = source, key, is_constant
        self.symbol = Symbol(spec, Node(None, (), {}, Site("", 0)))
        self.iteration: Hashable = None
        self.has_gradient = has_gradient and (spec.dtype.is_floating_point or spec.dtype.is_complex)


@dataclass(eq=False)
class Call:
    """A call of a function or a layer, with `Value`s for tensors.

    Attributes:
        module: The path of the module whose `forward` made it.
        place: Tells it from the other calls of its trace, and finds it in another trace.
        has_effect: It draws random numbers, updates a buffer or checks values.
    """

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    module: str
    place: Hashable
    has_effect: bool = False
    autocast: bool = False
    results: list[Value] = field(default_factory=list)

    @property
    def inputs(self) -> list[Value]:
        return values_in((self.args, self.kwargs))


@dataclass(frozen=True)
class Limit:
    """An argument that is `torch.finfo(dtype).min`, or another of those, for the model's dtype."""

    name: str
    factor: float = 1.0


def identity(x: Any) -> Any:
    """Recorded where a tensor enters or leaves a module, so that two traces can be joined there."""
    return x


@dataclass(eq=False)
class Trace:
    """The calls of one run, in order, and what they assumed.

    Attributes:
        random_branches: The comparisons of a random draw that the code branched on, and whether
            each was true.
        skipped: For a value that a random branch may skip: the branch, and what takes its place.
        in_eval_mode: The layers that were called in eval mode.
        custom_functions: Where it ran the `forward` of a `torch.autograd.Function`.
        index_loops: How many loops over a vector's nonzero entries it ran.
    """

    calls: list[Call] = field(default_factory=list)
    outputs: Any = None
    module_calls: list[ModuleCall] = field(default_factory=list)
    comparisons: list[Comparison] = field(default_factory=list)
    requirements: list[Requirement] = field(default_factory=list)
    random_branches: dict[Value, bool] = field(default_factory=dict)
    skipped: dict[Value, tuple[Value, Value]] = field(default_factory=dict)
    in_eval_mode: set[Any] = field(default_factory=set)
    custom_functions: list[Site] = field(default_factory=list)
    index_loops: int = 0

    def computes_as(self, other: Trace) -> bool:
        """Whether the two make the same outputs in the same way."""
        return _output_keys(self.outputs) == _output_keys(other.outputs)


def _output_keys(outputs: Any) -> dict[Any, int]:
    return {path: value.key for path, value in deep_flatten(outputs)[0].items()}


def values_in(tree: Any) -> list[Value]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Value)]


def ancestors(values: Iterable[Value]) -> set[Value]:
    """`values`, and all that they are computed from."""
    seen = set(values)
    waiting = list(seen)
    while waiting:
        if isinstance(call := waiting.pop().source, Call):
            new = set(call.inputs) - seen
            seen |= new
            waiting += new
    return seen


def map_arguments(tree: Any, function: Callable[[Any], Any]) -> Any:
    """Like `deep_new`, but it also looks into slices, and makes a `torch.Size` a tuple."""
    if isinstance(tree, slice):
        return slice(*map_arguments((tree.start, tree.stop, tree.step), function))
    if isinstance(tree, tuple | list):
        items = [map_arguments(item, function) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    if type(tree) is dict:
        return {key: map_arguments(item, function) for key, item in tree.items()}
    return function(tree)


def hashable(tree: Any, of_value: Callable[[Value], Hashable]) -> Hashable:
    """Arguments as a dict key, in which 1, 1.0 and True differ."""
    if isinstance(tree, slice):
        return slice, hashable((tree.start, tree.stop, tree.step), of_value)
    if isinstance(tree, tuple | list | dict):
        items = tree.items() if isinstance(tree, dict) else tree
        return type(tree), *(hashable(item, of_value) for item in items)
    if isinstance(tree, Value):
        return Value, of_value(tree)
    return tree if isinstance(tree, Dim) else repr(tree)


def shape_and_dtype(value: Spec) -> Hashable:
    return value.shape, value.dtype


def pair_calls(
    first: Trace, second: Trace, match: Callable[[Call, Call], bool]
) -> dict[Call, Call]:
    """For each call of `first`, the one at its place in `second` if they `match`, in one order."""
    positions = {call.place: position for position, call in enumerate(second.calls)}
    pairs, reached = {}, -1
    for call in first.calls:
        position = positions.get(call.place, -1)
        if position > reached and match(call, second.calls[position]):
            pairs[call], reached = second.calls[position], position
    return pairs


def are_alike(a: Call, b: Call) -> bool:
    """Whether two calls differ at most in the values of their tensors."""
    arguments = [hashable((call.args, call.kwargs), shape_and_dtype) for call in (a, b)]
    return a.target is b.target and arguments[0] == arguments[1]
