"""Operations that keep or broadcast their arguments' shapes."""

from typing import Any

import torch

from ...shapes.broadcasting import axis_index, broadcast
from ...shapes.errors import ShapeError, format_shape
from ...shapes.spec import Spec
from ..naming import operation_name
from .table import Shape, is_torchs, rule, tensors_in

_ELEMENTWISE = """
    add sub subtract mul multiply div divide truediv true_divide floordiv floor_divide mod remainder
    fmod pow rsub rpow rdiv neg negative pos abs invert and or xor lt le gt ge eq ne maximum minimum
    bitwise_and bitwise_or bitwise_xor bitwise_not logical_and logical_or logical_xor logical_not
    logaddexp atan2 hypot lerp addcmul addcdiv clamp clip clamp_min clamp_max xlogy exp exp2 expm1
    log log2 log10 log1p sqrt rsqrt square reciprocal sign floor ceil round trunc sin cos tan asin
    acos atan sinh cosh tanh erf erfc logit isnan isinf isfinite isneginf isposinf nan_to_num
    sigmoid relu relu6 leaky_relu elu celu selu gelu silu mish softplus softsign log_sigmoid
    hardtanh hardsigmoid hardswish float double half bfloat16 long int bool detach
"""
_ANY_LAYOUT = {*_ELEMENTWISE.split(), "cat", "concat", "mean", "sum", "amax", "interpolate"}


def ignores_layout(function: Any) -> bool:
    """Whether one of torch's functions gives the same values however its input is stored."""
    return is_torchs(function) and operation_name(function) in _ANY_LAYOUT


@rule(_ELEMENTWISE + " clone contiguous", dtype="ask")
def elementwise(*args: Any, **kwargs: Any) -> Shape:
    return broadcast(*tensors_in(args, kwargs))


@rule("where", dtype="ask")
def where(first: Any, second: Any, other: Any) -> Shape:
    return elementwise(first, second, other)


@rule("masked_fill", dtype="ask")
def masked_fill(x: Any, mask: Any, value: Any) -> Shape:
    return elementwise(x, mask, value)


@rule("softmax log_softmax cumsum cumprod", dtype="ask")
def along_an_axis(x: Any, dim: int, dtype: Any = None, _stacklevel: int = 0) -> Shape:
    if dim is None:
        raise ShapeError(f"pass dim= to say which axis of {format_shape(x.shape)} is meant")
    axis_index(dim, x.shape or (1,))
    return tuple(x.shape)


@rule("tril triu")
def triangle(x: Any, diagonal: Any = 0) -> Shape:
    axis_index(-2, x.shape)
    return tuple(x.shape)


@rule("to type_as")
def to(x: Any, *targets: Any, dtype: Any = None, device: Any = None, other: Any = None) -> Any:
    for target in (*targets, other):
        if isinstance(target, type):  # `float` or `int`
            return NotImplemented
        if isinstance(target, Spec | torch.Tensor | torch.dtype):
            dtype = getattr(target, "dtype", target)
    return Spec(x.shape, dtype or x.dtype)
