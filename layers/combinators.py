"""Layers made of other layers, or of a function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from .. import functional as F
from ..functional.activations import ActivationLike, is_elementwise, resolve
from ..graph import Layer, Wrap
from ..graph.errors.misuse import require_callable
from ..graph.layer import Layout, layout_of


class Lambda(Layer):
    """A function with no weights, as a layer.

    Args:
        output_shape: For a function that cannot be traced. It takes the call's arguments and
            returns the output's shape, or `rv.Spec`s.

    Examples:
        >>> L.Lambda(lambda x: x[:, 0])(rv.Input("batch seq 64")).shape
        (batch, 64)
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        output_shape: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if isinstance(function, nn.Module | type) or not callable(function):
            raise TypeError(f"Lambda takes a function, not {function!r}; for a module, see L.Wrap")
        self.function, self.output_shape = function, output_shape

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


class _Group(Layer):
    """Holds layers in order, each under its own name or else its position."""

    def __init__(self, *layers: Callable[..., Any], name: str | None = None) -> None:
        super().__init__(name=name)
        self._order: list[str] = []
        self._add_layers(layers)

    def _add_layers(self, items: Sequence[Callable[..., Any]]) -> None:
        keys: dict[int, str] = {}  # a layer that comes twice is held once
        for position, item in enumerate(items):
            if id(item) not in keys:
                layer = _as_layer(item, f"item {position} of {type(self).__name__}")
                keys[id(item)] = key = layer.name or str(position)
                if hasattr(self, key):
                    raise ValueError(
                        f"item {position} of {type(self).__name__} cannot be named {key!r}: "
                        "another layer or an attribute has that name"
                    )
                self.add_module(key, layer)
            self._order.append(keys[id(item)])

    def __getitem__(self, position: int) -> Any:
        return self._modules[self._order[position]]

    def _call_in_order(self, *args: Any, **kwargs: Any) -> Any:
        if not self._order:
            return _identity(*args, **kwargs)
        x = self[0](*args, **kwargs)
        for position in range(1, len(self._order)):
            x = self[position](x)
        return x

    def extra_repr(self) -> str:
        return ""


class Chain(_Group):
    """Passes its input through `layers` in turn. With none, it is the identity.

    The first layer gets all of the call's arguments. Torch modules and functions are wrapped for
    you. Weights are kept under each layer's name, or else its position, as in `nn.Sequential`.

    Examples:
        >>> mlp = L.Chain(L.Dense(8), nn.GELU(), L.Dense(2, bias=False, name="out"), name="mlp")
        >>> list(rv.Sequential("batch 4", mlp).state_dict())
        ['mlp.0.weight', 'mlp.0.bias', 'mlp.out.weight']
    """

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call_in_order(*args, **kwargs)

    def memory_layout(self) -> Layout:
        return shared_layout(self.children())


class Residual(_Group):
    """Adds its input to the output of a chain of `layers`. The two must have the same shape.

    Args:
        shortcut: Projects the input, for a chain that changes its shape.
        activation: Applied to the sum.

    Examples:
        >>> block = L.Residual(L.Dense(32, activation="relu"), L.Dense(8), shortcut=L.Dense(8))
        >>> block(rv.Input("batch 4")).shape
        (batch, 8)
    """

    def __init__(
        self,
        *layers: Callable[..., Any],
        shortcut: Callable[..., Any] | None = None,
        activation: ActivationLike = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not layers:
            raise ValueError("Residual needs at least one layer")
        self.shortcut: Layer | None = None
        self.activation = resolve(activation)
        self._add_layers(layers)
        if shortcut is not None:
            self.shortcut = _as_layer(shortcut, "the shortcut")

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        update = self._call_in_order(x, *args, **kwargs)
        y = F.residual(x if self.shortcut is None else self.shortcut(x), update)
        return y if self.activation is None else self.activation(y)

    def memory_layout(self) -> Layout:
        return shared_layout(self.children()) if is_elementwise(self.activation) else "contiguous"

    def extra_repr(self) -> str:
        activation = self._arguments[1].get("activation")
        return f"activation={activation!r}" if isinstance(activation, str) else ""


class Parallel(_Group):
    """Gives the same arguments to each of `layers`, and returns a tuple of their outputs.

    Examples:
        >>> branches = L.Parallel(L.Conv(8, 1), L.Conv(4, 3, padding="same"))
        >>> L.Chain(branches, L.Concatenate(1))(rv.Input("batch 3 h w")).shape
        (batch, 12, h, w)
    """

    def __init__(self, *layers: Callable[..., Any], name: str | None = None) -> None:
        if not layers:
            raise ValueError("Parallel needs at least one layer")
        super().__init__(*layers, name=name)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return tuple([self[position](*args, **kwargs) for position in range(len(self._order))])

    def memory_layout(self) -> Layout:
        return shared_layout(self.children())


class Cond(Layer):
    """Runs one of two layers on the arguments after the first, which is a scalar boolean.

    Both must give the same shapes and dtypes. The other does not run, and gets no gradient.

    Examples:
        >>> x = rv.Input("batch 4")
        >>> L.Cond(L.Dense(4), L.Chain())(x.abs().amax() > 1, x).shape
        (batch, 4)
    """

    def __init__(
        self, if_true: Callable[..., Any], if_false: Callable[..., Any], *, name: str | None = None
    ) -> None:
        super().__init__(name=name)
        self.if_true, self.if_false = _as_layer(if_true, "if_true"), _as_layer(if_false, "if_false")

    def forward(self, predicate: Tensor | bool, *operands: Any) -> Any:
        return F.cond(predicate, self.if_true, self.if_false, *operands)

    def extra_repr(self) -> str:
        return ""


def shared_layout(modules: Iterable[nn.Module]) -> Layout:
    """The layout that suits all of `modules`, since one's output may be another's input."""
    layouts = set(map(layout_of, modules))
    if "contiguous" in layouts:
        return "contiguous"
    return "channels_last" if "channels_last" in layouts else "any"


def _identity(*args: Any) -> Any:
    return args[0] if len(args) == 1 else args


def _as_layer(item: Any, what: str) -> Layer:
    require_callable(item, what)
    if isinstance(item, nn.Module):
        return item if isinstance(item, Layer) else Wrap(item)
    return Lambda(item)
