"""Records calls on `Value`s. Shapes come from the rules that composing uses, and nothing is run."""

from __future__ import annotations

import copy
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .... import layers as L
from ....functional.trees.containers import deep_new
from ....functional.trees.leaves import leaves_of, tensors_in
from ....graph import Layer, Symbol
from ....graph.data_dependent import Renaming, name_new_sizes
from ....graph.inference import infer
from ....graph.symbol import INPUT_DEVICE, Node, composing
from ....ops.table import operation_name
from ....shapes.callsite import user_site
from ....shapes.dims import names_in
from ....shapes.errors import ShapeError
from ....shapes.requirements import collecting
from ....shapes.spec import Spec
from ...io import allowlist
from ..errors import KEEP_AS_LAYER, ConversionError, UnsavableCall
from ..members import Members
from ..operations import RANDOM_FILLS, assign, check_all, updated
from .trace import Call, Trace, Value, hashable, identity, map_arguments, shape_and_dtype

_RANDOM = """
    rand randn randint randperm rand_like randn_like randint_like bernoulli multinomial normal
    poisson gumbel_softmax dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout
""".split()  # noqa: SIM905
LOOP_HINT = f"loop over every index, or have the loop add to a tensor in place, or {KEEP_AS_LAYER}"


class Memo:
    """What the traces of one module share: inferred shapes, and the numbers for `Value.key`."""

    def __init__(self) -> None:
        self.inferred: dict[Hashable, Any] = {}
        self._keys: dict[Hashable, int] = {}

    def key(self, description: Hashable) -> int:
        return self._keys.setdefault(description, len(self._keys))


class Recorder:
    """Adds calls to `trace`.

    Args:
        dtype: Takes the place of the module's dtype.
        fixed: Take the places of some of the inputs' named sizes.

    Attributes:
        modules: The paths of the modules whose `forward` is running, outermost first.
        iteration: In a loop over nonzero entries, its number and the index. `is_run` is then
            whether that entry is not zero.
    """

    def __init__(
        self, members: Members, memo: Memo, dtype: torch.dtype, fixed: dict[str, int]
    ) -> None:
        self.members, self.dtype, self._memo = members, dtype, memo
        self._fixed = Renaming(fixed)
        self.trace, self.modules = Trace(), [""]
        self.iteration: Hashable = None
        self.is_run: Value | None = None
        self._counts: Counter[Hashable] = Counter()

    def start_again(self) -> None:
        """Start the trace of a further call, which may use the values of the last one."""
        self.trace, self._counts = Trace(), Counter()

    @contextmanager
    def inside(self, path: str) -> Iterator[None]:
        """Count the block's calls as those of the module at `path`."""
        self.modules.append(path)
        try:
            yield
        finally:
            self.modules.pop()

    def input(self, position: int, spec: Spec) -> Value:
        spec = self._in_dtype(self._fixed.spec(spec))
        return Value(spec, position, self._memo.key(position), True, False)

    def weight(self, tensor: Tensor) -> Value:
        path = self.members.path_of(tensor)
        is_learned, is_saved = isinstance(tensor, nn.Parameter), id(tensor) in self.members.saved
        return Value(self._in_dtype(tensor), path, self._memo.key(path), is_learned, not is_saved)

    def read_from_copy(self, buffer: Value) -> Value:
        """Make the calls that read `buffer` read a copy, which a later write leaves as it was.

        Returns a new value for the buffer itself.
        """
        itself, place = copy.copy(buffer), (torch.clone, buffer.source)
        buffer.source = Call(torch.clone, (itself,), {}, user_site(), "", place, results=[buffer])
        self.trace.calls.insert(0, buffer.source)
        return itself

    def _in_dtype(self, x: Any) -> Spec:
        return Spec(x.shape, self.dtype if x.dtype == self.members.dtype else x.dtype)

    def __call__(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a call, and return its result with a `Value` for each tensor."""
        return self.record(target, args, kwargs)

    def record(
        self,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        *,
        label: Hashable = None,
        has_effect: bool = False,
    ) -> Any:
        """`label` finds the call in another trace where its target may differ."""
        site, module, name = user_site(), self.modules[-1], operation_name(target)
        place = (module, label or target, site, self.iteration)
        self._counts[place] += 1
        has_effect |= target in (assign, check_all) or (
            target is updated and args[1] in RANDOM_FILLS
        )
        has_effect |= name in _RANDOM and not isinstance(target, Layer)
        autocast = all(map(torch.is_autocast_enabled, self.members.device_types))
        call = Call(target, args, kwargs, site, module, (place, self._counts[place]))
        call.has_effect, call.autocast = has_effect, autocast
        self.trace.calls.append(call)

        given = call.inputs
        if target is identity or (target is Tensor.to and args[1:] == (given[0].dtype,)):
            call.results.append(copy.copy(given[0]))
            call.results[0].source = call
            return call.results[0]
        if any(x.iteration not in (None, self.iteration) for x in given):
            fact = "it uses a tensor that a loop over nonzero entries may not have made"
            raise ConversionError(fact, LOOP_HINT)
        return self._results(call, given)

    def _results(self, call: Call, given: list[Value]) -> Any:
        target, arguments = call.target, (call.args, call.kwargs)
        args, kwargs = map_arguments(arguments, lambda x: x.symbol if isinstance(x, Value) else x)
        node = Node(target, args, kwargs, call.site)
        result = self._infer(call, node)
        self._counts["effects"] += call.has_effect
        draw = self._counts["effects"] * call.has_effect
        how = self._memo.key((target, hashable(arguments, lambda x: x.key), draw))

        is_layer = isinstance(target, Layer)
        has_gradient = is_layer or any(x.has_gradient for x in given)
        has_gradient &= operation_name(target) != "detach"
        is_constant = all(x.is_constant for x in given) and not (is_layer or call.has_effect)
        is_constant = is_constant and not names_in(leaves_of(arguments))

        def as_value(leaf: Any) -> Any:
            if not isinstance(leaf, Spec):
                return leaf
            spec = self._in_dtype(leaf) if isinstance(target, L.Embedding) else leaf
            position = len(call.results)
            value = Value(spec, call, self._memo.key((how, position)), has_gradient, is_constant)
            value.symbol, value.iteration = Symbol(spec, node, position), self.iteration
            call.results.append(value)
            return value

        return deep_new(result, as_value)

    def _infer(self, call: Call, node: Node) -> Any:
        inferred = self._memo.inferred
        key = call.target, hashable((call.args, call.kwargs), shape_and_dtype)
        found = inferred.get(key) or inferred.get((key, call.place))
        if found is None:
            found = _infer(node)
            # A size that depends on values has a name for each call, but the same in each trace.
            is_general = _names(found[0]) <= _names((call.args, call.kwargs))
            inferred[key if is_general else (key, call.place)] = found
        who = f"{operation_name(call.target)} at {call.site}"
        self.trace.requirements += [requirement.of(who) for requirement in found[1]]
        return found[0]

    def if_run(self, new: Value, old: Value) -> Value:
        """What a tensor holds after a write, which a loop over nonzero entries may skip."""
        if self.iteration is None or old.iteration is not None:
            return new
        chosen: Value = self(torch.where, self.is_run, new, old)
        chosen.iteration = None
        return chosen

    def evaluate(self, value: Value) -> Tensor:
        """Compute a constant."""
        tensors: dict[Value, Tensor] = {}

        def real(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return self.members.device if leaf is INPUT_DEVICE else leaf
            if isinstance(call := leaf.source, str):
                return self.members.tensors[call].to(leaf.dtype)
            if leaf not in tensors and isinstance(call, Call):
                args, kwargs = map_arguments((call.args, call.kwargs), real)
                results = tensors_in(call.target(*args, **kwargs))
                tensors.update(zip(call.results, results, strict=True))
            return tensors[leaf]

        return real(value)  # type: ignore[no-any-return]


def _infer(node: Node) -> tuple[Any, list[Any]]:
    name = operation_name(node.target)
    if not isinstance(node.target, Layer) and not allowlist.is_operation(node.target):
        raise UnsavableCall(name)
    composing.stack.append(node)
    try:
        with collecting() as node.requirements:
            result = infer(node.target, node.args, node.kwargs)
        return name_new_sizes(node, result), node.requirements
    except (ShapeError, TypeError) as error:
        hint = f"correct the patterns or give a named axis a size, or {KEEP_AS_LAYER}"
        raise ConversionError(f"{name}: {getattr(error, 'fact', error)}", hint) from error
    finally:
        composing.stack.pop()


def _names(tree: Any) -> frozenset[str]:
    leaves = leaves_of(tree)
    return names_in([*leaves, *(n for x in leaves if isinstance(x, Spec) for n in x.shape)])
