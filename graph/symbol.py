"""Symbols, and the nodes that record how each was made."""

from __future__ import annotations

import itertools
import operator
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import nn

from ..functional.trees.containers import deep_new
from ..functional.trees.leaves import leaves_of
from ..ops.einops_backend import register_with_einops
from ..ops.table import is_torchs, operator_for
from ..shapes.broadcasting import axis_index
from ..shapes.callsite import Site, is_library, position_of
from ..shapes.dims import Dim, Size, product
from ..shapes.requirements import Requirement
from ..shapes.spec import Spec
from ..shapes.symbolic import Symbolic
from .autograd_functions import applied_by, by_forward

# The value of `symbol.device`. Passed as an argument, it means the input's device at run time.
INPUT_DEVICE = torch.device("cpu")

_serials = itertools.count()
_EINSUM = torch.functional.einsum.__code__

# Families of operators that only move values, and others that repeat exactly on the same input.
_REARRANGING = ("reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose")
_REPEATABLE = (*_REARRANGING, "elementwise", "reduction", "getitem", "cast")
_COMPARED_CALLS = 4  # how far back two masks are compared
_COMPARED_ARGUMENTS = 32


@dataclass(eq=False)
class Node:
    """One call of a layer or a function. An input's node has no target."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    site: Site
    specs: list[Spec | None] = field(default_factory=list)  # one for each leaf of the result
    is_container: bool = False
    scalars: dict[int, Any] = field(default_factory=dict)  # numbers and strings returned, by index
    requirements: list[Requirement] = field(default_factory=list)
    asserted: dict[int, list[Requirement]] = field(default_factory=dict)  # by index in `specs`
    inner: list[Node] = field(default_factory=list, repr=False)  # calls made by the target
    made_at: Site | None = None  # differs from `site` when Ranvier makes the call for the user
    grad_enabled: bool = field(default_factory=torch.is_grad_enabled)
    serial: int = field(default_factory=lambda: next(_serials))

    @property
    def inputs(self) -> list[Symbol]:
        return symbols_in((self.args, self.kwargs))


class _Composing(threading.local):
    def __init__(self) -> None:
        # The calls whose outputs are being inferred, outermost first. Only those made while this
        # is empty join a model; the rest happen again inside a forward when the model runs.
        self.stack: list[Node] = []
        self.dtype_asked_at: tuple[Any, ...] | None = None  # where the user last wrote `x.dtype`


composing = _Composing()


def _binary(function: Callable[..., Any]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return (
        lambda self, other: Symbolic.record(function, (self, other), {}),
        lambda self, other: Symbolic.record(function, (other, self), {}),
    )


def _equality(function: Callable[..., Any]) -> Callable[..., Any]:
    def compare(self: Symbol, other: Any) -> Any:
        if other is None or other is ... or isinstance(other, str):
            return NotImplemented
        return Symbolic.record(function, (self, other), {})

    return compare


def _unary(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self: Symbolic.record(function, (self,), {})


class _KnownToEinops(type):
    def __hash__(cls) -> int:
        # Einops looks a tensor's class up in a dict before it looks for a backend. That is the one
        # moment that comes after `import einops`, wherever in the program that stands.
        register_with_einops()
        return id(cls) // 16


class Symbol(Spec, Symbolic, metaclass=_KnownToEinops):
    """A tensor of a model that is being composed: a shape, a dtype and where it came from.

    Layers, operators, tensor methods and torch functions take symbols and give new ones.
    """

    __array_ufunc__ = None  # makes NumPy's operators defer to the reflected ones here
    device = INPUT_DEVICE

    def __init__(self, spec: Spec, node: Node, index: int = 0) -> None:
        super().__init__(spec.shape, spec.dtype)
        self.node, self.index = node, index
        self._totals: dict[tuple[str, str], tuple[Symbol, Dim]] = {}

    @property
    def dtype(self) -> torch.dtype:
        frame = sys._getframe(1)
        if not composing.stack and not is_library(frame):
            composing.dtype_asked_at = (frame.f_code, *position_of(frame))
        return self._dtype

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance(symbol, Tensor)` reads this, and some of torch's code asks nothing else."""
        frame = sys._getframe(1)
        if frame.f_code is _EINSUM:  # to tell whether it was given lists of axes
            return torch.Tensor
        if not composing.stack and (function := applied_by(frame)):
            refuse_unrecorded_caller()  # in torch 2.11, `checkpoint` applies a Function too
            raise TypeError(_loses_backward(function))
        return type(self)

    def require(self, requirements: Iterable[Requirement]) -> None:
        if not composing.stack:  # otherwise they belong to the layer whose forward asserts
            self.node.asserted.setdefault(self.index, []).extend(requirements)

    def size_from_values(self, what: str) -> Dim:
        """Masks that were computed alike share a name, as in `x[ids > 0] + y[ids > 0]`."""
        mask = self
        for _ in range(_COMPARED_CALLS):
            if _family(mask) in _REARRANGING and mask.dtype == mask.node.args[0].dtype:
                mask = mask.node.args[0]
        keeper = mask
        for _ in range(_COMPARED_CALLS):
            if _family(keeper) in _REPEATABLE:
                keeper = keeper.node.args[0]
        key = what, _recipe(mask, _COMPARED_CALLS)
        if key not in keeper._totals:  # with the mask, so that the ids in the key stay in use
            keeper._totals[key] = mask, super().size_from_values(what)
        return keeper._totals[key][1]

    def dim(self) -> int:
        refuse_unrecorded_caller()  # torch's modules ask this before they touch their statistics
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[axis_index(dim, self.shape)]

    def numel(self) -> Size:
        return product(self.shape)

    def is_floating_point(self) -> bool:
        return self.dtype.is_floating_point

    def is_complex(self) -> bool:
        return self.dtype.is_complex

    @property
    def T(self) -> Any:
        return self.permute(*reversed(range(self.ndim)))

    @property
    def mT(self) -> Any:
        return self.transpose(-2, -1)

    @property
    def mH(self) -> Any:
        return self.mT.conj()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"neither a symbol nor a tensor has an attribute {name!r}")
        method = getattr(torch.Tensor, name)
        if not callable(method) or name in ("item", "tolist", "numpy", "backward"):
            refuse_unrecorded_caller()
            raise AttributeError(f"{self} holds no values, so it has no .{name}")
        return lambda *args, **kwargs: Symbolic.record(method, (self, *args), kwargs)

    def __len__(self) -> int:
        return operator.index(self.size(0))

    def __iter__(self) -> Iterator[Symbol]:
        if not self.shape or not isinstance(self.shape[0], int):
            has_state = getattr(self.node.target, "return_state", None) is False
            fix = "; for the state too, pass return_state=True" * has_state
            raise TypeError(f"{self} is one tensor, with no fixed number of rows to unpack{fix}")
        return iter(list(self.unbind(0)))

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("a symbol cannot be changed in place; use torch.where or torch.cat")

    def _needs_values(self, *_: object, **__: object) -> NoReturn:
        refuse_unrecorded_caller()
        raise TypeError(
            f"{self} holds no values, so Python cannot branch on it or make it a number. Choose "
            "between values with torch.where, or between layers with L.Cond."
        )

    __bool__ = __int__ = __float__ = __array__ = __contains__ = _needs_values

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __matmul__, __rmatmul__ = _binary(operator.matmul)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lt__, __le__ = _binary(operator.lt)[0], _binary(operator.le)[0]
    __gt__, __ge__ = _binary(operator.gt)[0], _binary(operator.ge)[0]
    __eq__, __ne__ = _equality(operator.eq), _equality(operator.ne)
    __lshift__, __rshift__ = _binary(operator.lshift)[0], _binary(operator.rshift)[0]
    __getitem__ = _binary(operator.getitem)[0]
    __neg__, __pos__ = _unary(operator.neg), _unary(operator.pos)
    __abs__, __invert__ = _unary(operator.abs), _unary(operator.invert)
    __hash__ = object.__hash__


def symbols_in(tree: Any) -> list[Symbol]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, Symbol)]


def _family(x: Symbol) -> str | None:
    """The family of the torch operator that made `x` from a few symbols, if it has a rule."""
    node = x.node
    if not (is_torchs(node.target) and node.args and isinstance(node.args[0], Symbol)):
        return None
    if len(leaves_of((node.args, node.kwargs))) > _COMPARED_ARGUMENTS or len(node.inputs) > 3:
        return None
    entry = operator_for(node.target, node.args, node.kwargs)
    return entry.family if entry and entry.dtype is not None else None


def _recipe(x: Any, depth: int) -> str:
    """Text that is the same for two values only if they are certainly equal."""
    if not isinstance(x, Symbol) or depth == 0 or _family(x) not in _REPEATABLE:
        return f"<{id(x)}>" if isinstance(x, Symbol | torch.Tensor) else repr(x)
    arguments = deep_new((x.node.args, x.node.kwargs), lambda leaf: _recipe(leaf, depth - 1))
    return f"{id(x.node.target)}{arguments}[{x.index}]"


def ancestry(nodes: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """`nodes` and all that they depend on, back to `known`, in the order that they were made."""
    seen = set(nodes)
    waiting = list(seen)
    while waiting:
        for symbol in waiting.pop().inputs:
            if symbol.node not in seen and symbol.node not in known:
                seen.add(symbol.node)
                waiting.append(symbol.node)
    return sorted(seen, key=lambda node: node.serial)


def refuse_unrecorded_caller() -> None:
    """Raise if a symbol is used in code whose behaviour would be lost, as in a torch module."""
    if composing.stack:
        return
    frame, problem = sys._getframe(1), None
    # `Function.apply` turns gradients off. From torch 2.14 it has no frame, so look for `forward`.
    functions = {} if torch.is_grad_enabled() else by_forward()
    while frame.f_back is not None:
        code = frame.f_code
        if code in functions:
            problem = _loses_backward(functions[code])
        elif frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            problem = (
                "checkpoint on a symbol would recompute nothing when the model runs. Call it in "
                "the forward of a custom layer."
            )
        elif frame.f_globals.get("__name__", "").startswith("torch.distributions"):
            problem = (
                "torch.distributions does not take symbols. Put it in an L.Lambda, or write a "
                "normal sample as mean + std * torch.randn_like(std)."
            )
        elif code.co_name in ("forward", "_call_impl"):
            local = dict(frame.f_locals)
            given = [local.get(name) for name in code.co_varnames[1 : code.co_argcount + 2]]
            if isinstance(local.get("self"), nn.Module) and symbols_in(given):
                problem = (
                    f"{type(local['self']).__name__} is a plain torch module: called on a symbol, "
                    "its parameters and its train/eval mode would not join the model. "
                    "Write L.Wrap(module)(x)."
                )
        frame = frame.f_back
    if problem is not None:
        raise TypeError(problem)


def _loses_backward(function: type) -> str:
    name = function.__name__
    return f"{name} would lose its backward here. Write L.Lambda({name}.apply)(x)."
