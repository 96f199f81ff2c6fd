"""The table of passes. A pass reads a built-in layer's options once, and returns a `Kernel`.

A pass covers the usual input. It leaves any other to the layer itself, so a model accepts and
refuses the same inputs with or without the passes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn

from ..graph.layer import Layer, is_patched, layout_of
from ..layers import MaxPool
from ..shapes.compiler import Function


class Kernel(NamedTuple):
    """What a model calls in place of a layer.

    Attributes:
        run: Takes the layer's arguments and gives its result.
        before_relu: `run`, without the ReLU that it ends with.
        in_place: `run`, for an input that it may overwrite.
        with_max_pool: Given the max pool that follows, a kernel that may pool too. See `Pooled`.
        is_fresh: Whether the result is new memory, which the backward pass does not read.
    """

    run: Callable[..., Any]
    before_relu: Callable[[Tensor], Tensor] | None = None
    in_place: Callable[[Tensor], Tensor] | None = None
    with_max_pool: Callable[[MaxPool], "Kernel"] | None = None
    is_fresh: bool = False

    def after(self, last: "Kernel") -> Callable[..., Any]:
        """What to call on the result of `last`, if nothing else reads that."""
        return self.in_place if last.is_fresh and self.in_place else self.run


class Pooled(NamedTuple):
    """A result on which the max pool that follows has nothing left to do."""

    tensor: Tensor


Pass: TypeAlias = Callable[[Any, "Binder"], Kernel | None]

_PASSES: dict[type, Pass] = {}
_SUBCLASS_PASSES: dict[type, Pass] = {}
_FORWARDS: dict[type, Any] = {}  # as they were when the passes were registered


def binds(*kinds: type[Layer], subclasses: bool = False) -> Callable[[Function], Function]:
    """Register a pass for layers of exactly these types. It returns None to leave one as it is.

    Args:
        subclasses: The pass is for the subclasses that have none. It must call the layer itself.
    """

    def register(function: Function) -> Function:
        (_SUBCLASS_PASSES if subclasses else _PASSES).update(dict.fromkeys(kinds, function))
        _FORWARDS.update({kind: kind.forward for kind in kinds})
        return function

    return register


class Binder:
    """Gives each module its kernel. `modules` lists those whose change would outdate a kernel."""

    def __init__(self) -> None:
        self.modules: dict[nn.Module, None] = {}

    def __call__(self, module: nn.Module) -> Kernel:
        kind = type(module)
        if kind in _PASSES:
            self.modules[module] = None
        if layout_of(module) != "contiguous":
            self.modules.update(dict.fromkeys(module.modules()))
        inherited = (_SUBCLASS_PASSES[base] for base in kind.__mro__ if base in _SUBCLASS_PASSES)
        bind = _PASSES[kind] if is_unmodified(module) else next(inherited, None)
        if bind is None or not module._declared or is_patched(module):
            return Kernel(module)
        return bind(module, self) or Kernel(module)


def is_unmodified(module: nn.Module) -> bool:
    """Whether `module` has a pass, and neither it nor its class was given another `forward`."""
    return type(module).forward is _FORWARDS.get(type(module)) and not is_patched(module)


def with_fallback(layer: Layer, bare: Callable[[Tensor], Tensor | None]) -> Callable[..., Tensor]:
    """Call `bare`. If it returns None or raises, call the layer, which has the full checks."""

    def forward(x: Tensor) -> Any:
        try:
            y = bare(x)
        except (RuntimeError, ValueError):
            y = None
        return layer(x) if y is None else y

    return forward
