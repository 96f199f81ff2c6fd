"""Operators that keep every axis: elementwise functions, casts, softmax and shuffles."""

from typing import Any

import torch

from ..shapes.broadcasting import broadcast
from ..shapes.errors import ShapeError, format_shape
from ..shapes.spec import Spec
from .signature import Removal, Signature, axes_of, axis_of, broadcasting, unary
from .table import operators


@operators(
    """add sub|subtract|rsub mul|multiply div|divide|truediv|true_divide floor_divide|floordiv pow
    remainder|mod fmod float_power maximum minimum fmax fmin atan2|arctan2 hypot copysign logaddexp
    logaddexp2 xlogy xlog1py lerp addcmul addcdiv masked_fill heaviside eq ne|not_equal lt|less
    le|less_equal gt|greater ge|greater_equal isclose and or xor invert lshift rshift logical_and
    logical_or logical_xor logical_not bitwise_and bitwise_or bitwise_xor bitwise_not neg|negative
    pos|positive abs|absolute sign sgn square sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10
    log1p logit sin cos tan asin|arcsin acos|arccos atan|arctan sinh cosh tanh asinh|arcsinh
    acosh|arccosh atanh|arctanh erf erfc erfinv lgamma digamma floor ceil round trunc frac
    clamp|clip clamp_min clamp_max isnan isinf isfinite isneginf isposinf isreal real imag conj
    angle polar complex sigmoid|expit relu relu6 leaky_relu elu selu celu gelu silu mish softplus
    softsign hardtanh hardswish hardsigmoid hardshrink softshrink tanhshrink threshold log_sigmoid
    """,
    dtype="asked",
)
@operators("where", dtype="asked", alone="where_indices")
@operators("rrelu binomial conj_physical pointwise")  # the last is any other that ATen tags so
def elementwise(operands: list[Any]) -> Signature | None:
    broadcast(*operands)  # for its message
    return broadcasting(*operands) if operands else None


@operators(
    "float double half bfloat16 long int bool detach clone contiguous nan_to_num", dtype="asked"
)
@operators("type short byte char cpu cuda data requires_grad pin_memory share_memory to_dense")
@operators("resolve_conj resolve_neg")
@operators("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout")
def cast(operands: list[Any]) -> Signature:
    return broadcasting(operands[0])


@operators("to type_as", "input *targets dtype device other|tensor", dtype="same")
def convert(input: Any, targets: Any = (), dtype: Any = None, other: Any = None) -> Spec:
    for target in (*targets, other):
        if isinstance(target, Spec | torch.Tensor | torch.dtype | type):
            dtype = getattr(target, "dtype", target)
    return Spec(input.shape, dtype or input.dtype)


@operators(
    "softmax log_softmax", "input dim dtype _stacklevel", dtype="asked", removal=Removal.NORMALIZED
)
@operators("softmin", "input dim", removal=Removal.NORMALIZED)
@operators("gumbel_softmax", "input|logits tau hard eps dim=-1", removal=Removal.NORMALIZED)
def softmax(input: Any, dim: Any = None) -> Signature:
    if dim is None:
        raise ShapeError(f"pass dim= to say which axis of {format_shape(input.shape)} is meant")
    return shuffle(input, dim)


@operators("cumsum cumprod", "input dim dtype", dtype="asked")
@operators("cummax cummin logcumsumexp", "input dim", dtype="asked")
@operators("flip", "input *dim|dims", dtype="same")
@operators("tril triu", "input diagonal dim=-2", dtype="same")
@operators("normalize", "input p dim=1")
@operators(
    """fliplr flipud roll sort argsort scatter scatter_add scatter_reduce index_fill index_put
    masked_scatter renorm local_response_norm prelu setitem copy fill zero fill_diagonal normal
    uniform random exponential bernoulli""",
    "input",
)
def shuffle(input: Any, dim: Any = ()) -> Signature:
    """Values are moved, mixed or overwritten, and the shape stays."""
    axes_of(dim, input)
    return unary(input, range(input.ndim))


@operators("index_add index_copy", "input dim index source alpha", dtype="same")
def write_at(input: Any, dim: int, index: Any, source: Any) -> Signature | None:
    axis = axis_of(dim, input)
    if not (input.ndim and index.ndim and source.dtype == input.dtype):
        return None
    if (index.ndim, source.ndim) != (1, input.ndim):
        raise ShapeError(
            f"expected a vector of indices and a source with {input.ndim} axes, "
            f"got {format_shape(index.shape)} and {format_shape(source.shape)}"
        )
    rows = ["index" if each == axis else each for each in range(input.ndim)]
    operands = [(input, range(input.ndim)), (index, ["index"]), (source, rows)]
    return Signature(operands, range(input.ndim), exact=rows)


@operators("bucketize", "input boundaries out_int32 right", dtype="asked")
def bucketize(input: Any, boundaries: Any) -> Signature | None:
    if boundaries.ndim != 1:
        raise ShapeError(f"the boundaries must be a vector, got {format_shape(boundaries.shape)}")
    return broadcasting(input) if hasattr(input, "ndim") else None
