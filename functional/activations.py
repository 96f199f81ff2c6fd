"""Activation functions, and their look-up by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as nn_functional

from ..shapes.broadcasting import axis_index
from ..shapes.compiler import Function
from ..shapes.errors import ShapeError, format_shape, unknown_name
from .normalization import channel_index, require_features
from .operation import operation
from .options import Channels, from_first, require_floating, require_shape, to_first

ActivationName: TypeAlias = Literal[
    "celu", "elu", "exp", "gelu", "gelu_tanh", "hard_sigmoid", "hard_silu", "hard_tanh",
    "leaky_relu", "linear", "log_sigmoid", "log_softmax", "mish", "relu", "relu6", "selu",
    "sigmoid", "silu", "softmax", "softplus", "softsign", "tanh",
]  # fmt: skip
ActivationLike: TypeAlias = ActivationName | Callable[..., Tensor] | None

_ELEMENTWISE: list[Callable[..., Tensor]] = []


def _elementwise_shape(x: Any, **_: Any) -> tuple[Any, ...]:
    require_floating(x)
    return tuple(x.shape)


def _elementwise(function: Function) -> Function:
    """Give an activation its shape rule, and add it to those known by name."""
    _ELEMENTWISE.append(wrapper := operation(_elementwise_shape)(function))
    return wrapper


def _softmax_shape(x: Any, dim: int = -1) -> tuple[Any, ...]:
    size = x.shape[axis_index(dim, x.shape)]
    if size == 1:
        raise ShapeError(
            f"axis {dim} of {format_shape(x.shape)} has one unit, so its softmax is always 1",
            hint="use sigmoid for a single logit",
        )
    return _elementwise_shape(x)


@_elementwise
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`max(0, x) + min(0, alpha * (exp(x / alpha) - 1))`."""
    return nn_functional.celu(x, alpha)


@_elementwise
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    """`x` if it is positive, else `alpha * (exp(x) - 1)`."""
    return nn_functional.elu(x, alpha)


@_elementwise
def exp(x: Tensor) -> Tensor:
    """The exponential."""
    return torch.exp(x)


@_elementwise
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`x` times the normal distribution function; `approximate="tanh"` is GPT-2's form."""
    return nn_functional.gelu(x, approximate=approximate)


@_elementwise
def hard_sigmoid(x: Tensor) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return nn_functional.hardsigmoid(x)


@_elementwise
def hard_silu(x: Tensor) -> Tensor:
    """`x * hard_sigmoid(x)`, which torch calls hardswish."""
    return nn_functional.hardswish(x)


@_elementwise
def hard_tanh(x: Tensor) -> Tensor:
    """`x` clipped to [-1, 1]."""
    return nn_functional.hardtanh(x)


@_elementwise
def leaky_relu(x: Tensor, *, negative_slope: float = 0.01) -> Tensor:
    """`x` if it is positive, else `negative_slope * x`."""
    return nn_functional.leaky_relu(x, negative_slope)


@_elementwise
def log_sigmoid(x: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return nn_functional.logsigmoid(x)


@_elementwise
def mish(x: Tensor) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return nn_functional.mish(x)


@_elementwise
def relu(x: Tensor) -> Tensor:
    """`max(0, x)`."""
    return torch.relu(x)


@_elementwise
def relu6(x: Tensor) -> Tensor:
    """`x` clipped to [0, 6]."""
    return nn_functional.relu6(x)


@_elementwise
def selu(x: Tensor) -> Tensor:
    """The scaled `elu` of self-normalizing networks."""
    return torch.selu(x)


@_elementwise
def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return torch.sigmoid(x)


@_elementwise
def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    return nn_functional.silu(x)


@_elementwise
def softplus(x: Tensor) -> Tensor:
    """`log(1 + exp(x))`, without overflow."""
    return nn_functional.softplus(x)


@_elementwise
def softsign(x: Tensor) -> Tensor:
    """`x / (1 + abs(x))`."""
    return nn_functional.softsign(x)


@_elementwise
def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return torch.tanh(x)


def _prelu_shape(x: Any, weight: Any, *, channels: Channels | int | None = None) -> tuple[Any, ...]:
    if channels is None:
        require_shape("without channels=, the weight", weight, (1,))
    else:
        require_features(x, [channel_index(x, channels)], [weight])
    return _elementwise_shape(x)


@operation(_prelu_shape)
def prelu(x: Tensor, weight: Tensor, *, channels: Channels | int | None = None) -> Tensor:
    """`x` if it is positive, else `weight * x`: one slope, or one for each of the `channels`.

    Examples:
        >>> F.prelu(torch.tensor([[-2.0, -2.0]]), torch.tensor([0.5, 1.0]), channels="last")
        tensor([[-1., -2.]])
    """
    channels = "first" if channels is None else channels
    return from_first(torch.prelu(to_first(x, channels), weight), channels)


@operation(_softmax_shape)
def softmax(x: Tensor, dim: int = -1) -> Tensor:
    """Probabilities along `dim`. An axis of one unit is an error.

    Examples:
        >>> F.softmax(torch.zeros(1, 2))
        tensor([[0.5000, 0.5000]])
    """
    return torch.softmax(x, dim)


@operation(_softmax_shape)
def log_softmax(x: Tensor, dim: int = -1) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    return torch.log_softmax(x, dim)


_ALONG_AN_AXIS = (softmax, log_softmax)
ACTIVATIONS: dict[str, Callable[..., Tensor] | None] = {
    **{function.__name__: function for function in (*_ELEMENTWISE, *_ALONG_AN_AXIS)},
    "gelu_tanh": partial(gelu, approximate="tanh"),
    "linear": None,
}

# What other libraries call them, in lower case and without underscores.
_OTHER_NAMES = {
    **{name.replace("_", ""): name for name in ACTIVATIONS},
    "swish": "silu",
    "hardswish": "hard_silu",
    "hswish": "hard_silu",
    "gelunew": "gelu_tanh",
    "gelupytorchtanh": "gelu_tanh",
    "exponential": "exp",
    "logistic": "sigmoid",
    "lrelu": "leaky_relu",
    "identity": "linear",
    "none": "linear",
}
_LAYERS = {
    "prelu": "L.PReLU()",
    "glu": 'L.FeedForward(hidden, activation="sigmoid", gated=True)',
    "geglu": 'L.FeedForward(hidden, activation="gelu", gated=True)',
    "swiglu": 'L.FeedForward(hidden, activation="silu", gated=True)',
}


def resolve(activation: ActivationLike, axis: int = -1, /, **options: Any) -> Any:
    """The function for a name or a callable, or None for no activation. Softmax is over `axis`."""
    if isinstance(activation, str):
        if activation not in ACTIVATIONS:
            raise _unknown(activation)
        function = ACTIVATIONS[activation]
        known = [*inspect.signature(function).parameters][1:] if function else []
        for option in options:
            if option not in known:
                raise TypeError(f"{activation} has no option {option!r}; it has {known or 'none'}")
    elif isinstance(activation, type) or not (activation is None or callable(activation)):
        raise TypeError(f"an activation is a name, a function or a module, not {activation!r}")
    else:
        function = activation
    if function in _ALONG_AN_AXIS:
        options = {"dim": axis, **options}
    return partial(function, **options) if function and options else function


def _unknown(name: str) -> ValueError:
    plain = name.lower().replace("_", "").replace("-", "")
    if plain in _OTHER_NAMES:
        return ValueError(f"unknown activation {name!r}; did you mean {_OTHER_NAMES[plain]!r}?")
    if plain in _LAYERS:
        return ValueError(f"unknown activation {name!r}; use the layer {_LAYERS[plain]}")
    return unknown_name("activation", name, ACTIVATIONS)


def is_elementwise(function: Any) -> bool:
    """True if an activation returned by `resolve` is known to be elementwise."""
    return function is None or getattr(function, "func", function) in _ELEMENTWISE
