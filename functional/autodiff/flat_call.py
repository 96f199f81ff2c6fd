"""Wraps a function of containers as a function of flat tuples of tensors, for `torch.func`."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from ...shapes.compiler import with_own_code
from ...shapes.errors import ShapeError, format_dtype, format_shape
from ...shapes.torch_internals import are_transforms_active
from ..creation.conversion import NUMERIC, as_tensor, floating, plain
from ..trees.containers import Structure, deep_flatten, deep_merge, deep_unflatten
from ..trees.nodes import Path, format_path
from ..trees.paths import leaves_by_path
from .modules import call_isolated

Argnums = int | Sequence[int]
Tensors = tuple[Tensor, ...]
Result = TypeVar("Result")

_SEVERAL = (tuple, list, range, np.ndarray)


def checked_argnums(argnums: Argnums, count: int) -> list[int]:
    """List the indices in `argnums`, each of which must be one of `count` arguments."""
    given = argnums if isinstance(argnums, _SEVERAL) else [argnums]
    indices = [plain(index) for index in given]
    for index in indices:
        if not isinstance(index, int) or isinstance(index, bool):
            raise TypeError(f"argnums must be an integer or a sequence of them, got {argnums!r}")
        if not 0 <= index < count:
            arguments = f"{count} positional argument{'' if count == 1 else 's'}"
            raise ValueError(f"argnums {index} is out of range for a call with {arguments}")
    return indices


def select_gradients_by_argnums(gradients: Any, args: Sequence[Any], argnums: Argnums) -> Any:
    """Pick out the gradients that `argnums` asks for: one for an int, a tuple for a sequence.

    Args:
        gradients: One gradient for each of `args`. With one argument, that argument's, unwrapped.
        args: The function's positional arguments.
        argnums: Indices into `args`. One that is negative or too large is a `ValueError`.

    Examples:
        >>> F.select_gradients_by_argnums(("dx", "dy"), ("x", "y"), [1])
        ('dy',)
    """
    indices = checked_argnums(argnums, len(args))
    each = (gradients,) if len(args) == 1 else gradients
    if len(each) != len(args):
        raise ValueError(f"expected a gradient for each of {len(args)} arguments, got {len(each)}")
    return tuple([each[i] for i in indices]) if isinstance(argnums, _SEVERAL) else each[indices[0]]


class FlatCall:
    """A call of `fn`, as a function of the leaves of the arguments that `argnums` picks.

    `run` returns the output's leaves, as floats, and as `aux` every tensor in `fn`'s own output
    and `aux`. It remembers the containers, so that the other methods can rebuild them.

    Attributes:
        primals: The leaves to differentiate with respect to.
    """

    output_structure: Structure
    _returned: tuple[dict[Path, Any], Structure]

    def __init__(
        self,
        who: str,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: dict[str, Any],
        argnums: Argnums,
        has_aux: bool,
        *,
        first_order: bool = False,
        check_output: Callable[[Any], None] | None = None,
    ) -> None:
        self.who, self.fn, self.args, self.kwargs = who, fn, args, kwargs
        self.argnums, self.has_aux = argnums, has_aux
        self.check_output = check_output
        # Fused kernels work only if no outer transform differentiates or vmaps the backward pass.
        self.fused = first_order and not are_transforms_active()

        chosen = {index: args[index] for index in checked_argnums(argnums, len(args))}
        leaves, self._chosen = deep_flatten(chosen)
        if not leaves:
            raise ValueError(f"{who}: argnums {argnums} picks nothing to differentiate")
        self.primals = tuple([self._primal(path, leaf) for path, leaf in leaves.items()])

    def run(self, *primals: Tensor) -> tuple[Tensors, Tensors]:
        chosen = deep_unflatten(self._chosen, primals)
        args = [chosen.get(index, arg) for index, arg in enumerate(self.args)]
        output, aux = call_isolated(self.fn, args, self.kwargs, fused=self.fused), None
        if self.has_aux:
            if not isinstance(output, (tuple, list)) or len(output) != 2:
                got = type(output).__name__
                got += f" of length {len(output)}" if isinstance(output, (tuple, list)) else ""
                raise ValueError(f"{self.who}: has_aux needs a pair (output, aux), got {got}")
            output, aux = output
        if self.check_output is not None:
            self.check_output(output)

        leaves, self.output_structure = deep_flatten(output)
        if not leaves:
            raise ValueError(f"{self.who}: the function returned nothing to differentiate")
        if not any(isinstance(leaf, Tensor) for leaf in leaves.values()):
            raise not_a_tensor(self.who, *next(iter(leaves.items())))
        self._returned = deep_flatten((output, aux))
        aux_tensors = [leaf for leaf in self._returned[0].values() if isinstance(leaf, Tensor)]
        outputs = [self._output(path, leaf) for path, leaf in leaves.items()]
        return tuple(outputs), tuple(aux_tensors)

    def pull(self) -> tuple[Tensors, Callable[[Tensors], Tensors], Tensors]:
        """Run in reverse mode. Return the output's leaves, the pullback and the aux tensors."""
        results: Any = torch.func.vjp(self.run, *self.primals, has_aux=True)
        outputs, pullback, aux_tensors = results
        return outputs, pullback, aux_tensors

    def pushforward(self) -> Callable[[Tensors], Any]:
        """Make the function from tangents to the output's tangents and the aux tensors."""
        if not torch.compiler.is_compiling():
            return self._push
        # torch.compile fails on forward mode through batch norm. A pullback is linear, so
        # the vjp of the pullback is the jvp.
        outputs, pullback, aux_tensors = self.pull()
        transposed = torch.func.vjp(pullback, tuple([torch.zeros_like(x) for x in outputs]))[1]
        return lambda tangents: (transposed(tangents)[0], aux_tensors)

    def output_and_aux(self, aux_tensors: Tensors) -> tuple[Any, Any]:
        """Rebuild the function's output and `aux` from the aux tensors of the transform."""
        leaves, structure = self._returned
        tensors = iter(aux_tensors)
        restored = [next(tensors) if isinstance(x, Tensor) else x for x in leaves.values()]
        output, aux = deep_unflatten(structure, restored)
        return output, aux

    def per_argument(self, leaves: Iterable[Tensor]) -> Any:
        """Put one tensor for each primal into the containers of the arguments in `argnums`."""
        chosen = deep_unflatten(self._chosen, leaves)
        each = [chosen[index] for index in checked_argnums(self.argnums, len(self.args))]
        return tuple(each) if isinstance(self.argnums, _SEVERAL) else each[0]

    def directions(self, kind: str, given: Any, tree: Any, likes: Tensors) -> Tensors:
        """Flatten tangents or cotangents in the order of `tree`, and cast them as `likes`."""
        leaves = leaves_by_path(deep_merge(tree, given, lambda _, direction: direction))
        directions = []
        for (path, leaf), like in zip(leaves.items(), likes, strict=True):
            direction = as_tensor(leaf, dtype=like.dtype, device=like.device)
            if direction.shape != like.shape:
                wanted, got = format_shape(like.shape), format_shape(direction.shape)
                fact = f"expected a {kind} of shape {wanted}{at(path)}, got {got}"
                raise ShapeError(fact, who=self.who)
            directions.append(direction)
        return tuple(directions)

    def check_real(self, kind: str, tensors: Tensors) -> None:
        """Refuse complex values, since half of their derivative would be lost."""
        if any(tensor.is_complex() for tensor in tensors):
            hint = "split complex ones with view_as_real"
            raise TypeError(f"{self.who}: expected real {kind}; {hint}")

    def _push(self, tangents: Tensors) -> tuple[Tensors, Tensors]:
        def on_copies(*primals: Tensor) -> tuple[Tensors, Tensors]:
            # Unlike reverse mode, forward mode would let `fn` change its arguments in place.
            return self.run(*[primal.clone() for primal in primals])

        # A tangent takes its primal's strides, so an expanded primal could not hold one.
        primals = tuple([primal.contiguous() for primal in self.primals])
        results: Any = torch.func.jvp(on_copies, primals, tangents, has_aux=True)
        outputs, pushed, aux_tensors = results
        # torch makes a scalar's tangent float64 when it meets a Python number.
        return tuple([x.to(y.dtype) for x, y in zip(pushed, outputs, strict=True)]), aux_tensors

    def _primal(self, path: Path, leaf: Any) -> Tensor:
        got = type(leaf).__name__
        if isinstance(leaf, (Tensor, *NUMERIC)):
            tensor = as_tensor(leaf)
            if tensor.dtype == floating(tensor.dtype):
                return tensor
            got = format_dtype(tensor.dtype)
        hint = "; as_function gives a module's parameters" if isinstance(leaf, nn.Module) else ""
        raise TypeError(
            f"{self.who}: argument {path[0]}{at(path[1:])} is {got}, "
            f"but only floating values can be differentiated{hint}"
        )

    def _output(self, path: Path, leaf: Any) -> Tensor:
        if not isinstance(leaf, (Tensor, *NUMERIC)):
            raise not_a_tensor(self.who, path, leaf)
        tensor = as_tensor(leaf)
        return tensor.to(floating(tensor.dtype))


def not_a_tensor(who: str, path: Path, leaf: Any) -> TypeError:
    """The error for an output that is not a tensor, and so has no derivative."""
    fix = "return it as aux, with has_aux=True"
    if isinstance(leaf, NUMERIC):
        fix = f"its derivative would be 0, so leave out .item(), float() and NumPy, or {fix}"
    return TypeError(f"{who}: the output{at(path)} is {type(leaf).__name__}, not a tensor; {fix}")


def at(path: Path) -> str:
    """`" at ['w']"` for a leaf in a container, and `""` for a bare one."""
    return f" at {format_path(path)}" if path else ""


def transformed(who: str, fn: object, call: Callable[..., Result]) -> Callable[..., Result]:
    """Name `call` after the transform that made it and the function it transforms."""
    if not callable(fn):
        raise TypeError(f"{who}: expected a function or a module, got {type(fn).__name__}")
    if torch.compiler.is_compiling():
        return call
    return with_own_code(call, f"{who}_of_{getattr(fn, '__name__', type(fn).__name__)}")
