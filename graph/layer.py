"""The base class of every layer, built in or not."""

from __future__ import annotations

import inspect
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Literal, ParamSpec, Protocol, Self, TypeAlias, TypeVar, cast

import torch
from torch import nn

from ..functional.operation import holds_symbolic
from ..shapes.callsite import Site, user_site
from ..shapes.compiler import Function, with_own_code
from ..shapes.errors import ShapeError, printable
from ..shapes.signatures import signature_of
from ..shapes.symbolic import Symbolic
from .errors.misuse import explaining_misuse
from .weight import Weight

Layout: TypeAlias = Literal["contiguous", "any", "channels_last"]
Module = TypeVar("Module", bound=nn.Module)
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result", covariant=True)

# These describe a class's own `forward`, so a subclass with another one does not inherit them.
ABOUT_FORWARD = ("output_shape", "memory_layout")

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_attachments = attrgetter(*HOOKS, "_compiled_call_impl")


class _Tracing(threading.local):
    # While a torch module runs on fake tensors, the layers that it calls are sent here.
    delegate: Callable[[Layer, tuple[Any, ...], dict[str, Any]], Any] | None = None


tracing = _Tracing()


class HasForward(Protocol[Arguments, Result]):
    """Lets a type checker give the call of a layer the signature of that layer's `forward`."""

    def forward(self, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result: ...


def typed_as(forward: Function) -> Callable[[Any], Function]:
    """Give `__call__` every overload of `forward`. Through `HasForward` it gets only the first."""
    return lambda call: cast(Function, call)


class _QuickParameter:
    """Reads a parameter five times faster than the fallback to `Module.__getattr__`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, layer: Layer | None, owner: type | None = None) -> Any:
        if layer is None:
            return self
        parameter = layer._parameters.get(self.name)
        return layer.__getattr__(self.name) if parameter is None else parameter


class Layer(nn.Module):
    """A module that sizes its weights from its input, and checks shapes when called on symbols.

    A subclass defines `forward`, and any of these, which receive the same arguments:

    - `declare` runs once, on symbols. It assigns `rv.Weight`s, and sublayers sized by the input.
    - `output_shape` raises `ShapeError` if the input does not fit, and returns the output's shape
      (`rv.Spec`s for another dtype or several outputs). Without it, `forward` is traced.

    Examples:
        >>> class Scale(rv.Layer):
        ...     def declare(self, x):
        ...         self.gain = rv.Weight(x.shape[-1:], "ones")
        ...
        ...     def forward(self, x):
        ...         return x * self.gain
        >>> rv.Sequential("batch 3", Scale()).state_dict()["scale_0.gain"]
        tensor([1., 1., 1.])
    """

    _arguments: tuple[tuple[Any, ...], dict[str, Any]]
    _site: Site

    if TYPE_CHECKING:
        declare: Any
        output_shape: Any
        weight: Any
        bias: Any
    else:
        declare = output_shape = None
        weight, bias = _QuickParameter(), _QuickParameter()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        vars(layer).update(_arguments=(args, kwargs), _site=user_site())
        return layer

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls):
            for name in set(ABOUT_FORWARD) - set(vars(cls)):
                setattr(cls, name, getattr(Layer, name))
        if "__init__" in vars(cls):
            type.__setattr__(cls, "__init__", explaining_misuse(vars(cls)["__init__"]))
        if "__call__" not in vars(cls):
            type.__setattr__(cls, "__call__", with_own_code(cls.__call__, cls.__name__))

    @explaining_misuse
    def __init__(self, *, name: str | None = None) -> None:
        super().__init__()
        if name is not None and (not isinstance(name, str) or not name or "." in name):
            raise ValueError(f"a layer's name must be text with no dot in it; got {name!r}")
        self.name = name
        self._declared = self.declare is None
        self._weights: dict[str, Weight] = {}
        self._unallocated: set[str] = set()

    def memory_layout(self) -> Layout:
        """The input layout it needs: `"contiguous"`, `"any"`, or preferably `"channels_last"`.

        Override it only if `forward` gives the same values for every layout. A model may then skip
        the copy that makes the input contiguous.
        """
        return "contiguous"

    def __setattr__(self, name: str, value: Any) -> None:
        if not isinstance(value, Weight):
            super().__setattr__(name, value)
            return
        placeholder = torch.empty(value.shape, dtype=value.dtype, device="meta")
        if value.buffer:
            self.register_buffer(name, placeholder)
        else:
            super().__setattr__(name, nn.Parameter(placeholder))
        self._weights[name] = value
        self._unallocated.add(name)

    if TYPE_CHECKING:

        def __call__(
            self: HasForward[Arguments, Result],
            /,
            *args: Arguments.args,
            **kwargs: Arguments.kwargs,
        ) -> Result: ...

        # With torch's `Tensor | Module`, `model.head.weight` would be an error.
        def __getattr__(self, name: str) -> Any: ...

    else:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
            if holds_symbolic(args) or (kwargs and holds_symbolic(kwargs.values())):
                return Symbolic.record(self, args, kwargs)
            if tracing.delegate is not None:
                return tracing.delegate(self, args, kwargs)
            try:
                self._check_call(args, kwargs)
                return nn.Module.__call__(self, *args, **kwargs)
            except Exception as error:
                if not torch.compiler.is_compiling():
                    name_in(error, self)
                raise

    def _check_call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        weightless = not self._declared
        for name in self._weights:
            weight = self._parameters.get(name)
            if weight is not None and weight.is_meta:
                weightless = any(isinstance(x, torch.Tensor) and not x.is_meta for x in args)
                break
        if weightless:
            raise RuntimeError(
                f"{describe(self)} has no weights yet. Call rv.build(module, pattern) on what "
                "holds it, or rv.initialize(module) if that was made on the meta device."
            )
        if self.output_shape is not None:
            self.output_shape(*args, **kwargs)

    def extra_repr(self) -> str:
        args, kwargs = self._arguments
        options = (f"{key}={_brief(value)}" for key, value in kwargs.items() if key != "name")
        return ", ".join([*map(_brief, args), *options])


def is_patched(module: Any) -> bool:
    """True if `forward` has been assigned on the instance."""
    return isinstance(module, nn.Module) and "forward" in vars(module)


def any_layout(layer: Layer) -> Layout:
    """The `memory_layout` of a layer whose values do not depend on its input's strides."""
    return "any"


def layout_of(module: nn.Module) -> Layout:
    """The memory layout that any module's input may have."""
    if not isinstance(module, Layer) or is_patched(module):
        return "contiguous"
    return module.memory_layout()


def has_hooks(module: nn.Module) -> bool:
    """True if `module` has a hook, or was compiled with `module.compile()`."""
    return any(_attachments(module))


def arguments_of(layer: Layer) -> inspect.BoundArguments:
    """The arguments that `layer` was constructed with, by name."""
    args, kwargs = layer._arguments
    return signature_of(layer.__init__).bind(*args, **kwargs)  # type: ignore[misc]


def describe(layer: nn.Module, name: str | None = None) -> str:
    """What messages call a layer: `head, Dense(10)`."""
    name = name or getattr(layer, "name", None)
    call, options = type(layer).__name__, layer.extra_repr()
    if options or not (layer._modules or hasattr(layer, "_graph")):
        call += f"({options})"
    return printable(f"{name}, {call}" if name else call)


def name_layers(called: Iterable[Any]) -> dict[Layer, str]:
    """Each layer's own name, or else the next free one of `dense_0`, `dense_1` and so on."""
    layers = dict.fromkeys(target for target in called if isinstance(target, Layer))
    taken = {layer.name for layer in layers}
    counts: Counter[str] = Counter()
    names = {}
    for layer in layers:
        name = layer.name
        stem = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", "_", type(layer).__name__)
        while name is None or (name in taken and layer.name is None):
            name = f"{stem.lower().lstrip('_')}_{counts[stem.lower()]}"
            counts[stem.lower()] += 1
        names[layer] = name
    return names


def _brief(value: Any) -> str:
    if isinstance(value, nn.Module):
        return type(value).__name__
    if isinstance(value, list | tuple) and any(isinstance(item, nn.Module) for item in value):
        return f"[{', '.join(map(_brief, value))}]"
    if isinstance(value, torch.Tensor):
        return f"tensor of shape {tuple(value.shape)}"
    return value.__name__ if inspect.isroutine(value) else repr(value)


def name_in(error: Exception, layer: Layer) -> None:
    """Add `layer` to an error. The innermost layer heads a `ShapeError`, and outer ones follow."""
    if not isinstance(error, ShapeError):
        error.add_note(f"in {describe(layer)}, made at {layer._site}")
    elif error.located:
        error.within(None, f"inside {describe(layer)}")
    else:
        error.within(describe(layer), f"{type(layer).__name__} was made at {layer._site}")
        error.located = True
