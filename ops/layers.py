"""The functions behind layers and losses, torch's and Ranvier's."""

import math
from typing import Any

import torch

from .. import functional as F
from ..functional.linear import dense_shape
from ..shapes.errors import ShapeError, format_dtype
from .signature import New, Removal, Resized, Role, Signature, broadcasting, from_right, unary
from .table import operators

_FEATURES = New(role=Role.FEATURE)
_CONTRACTS: Any = {"removal": Removal.CONTRACTED}


def _ranked(names: str, suffix: str = "") -> str:
    return " ".join(f"{name}{rank}d{suffix}" for name in names.split() for rank in (1, 2, 3))


def _size(x: Any, start: int = 0, stop: int | None = None) -> Any:
    return math.prod(x.shape[start:stop])


def _per_output(output: Any, weight: Any) -> Any:
    """Each value of the result takes one row of the weight."""
    return _size(output) * _size(weight, min(weight.ndim - 1, 1))


def _per_input(input: Any, weight: Any) -> Any:
    return _per_output(input, weight)


def _cell_cost(input: Any, w_ih: Any, w_hh: Any) -> Any:
    """Both weights are applied once at each position, of a sequence or of an image."""
    return _size(input) // w_ih.shape[1] * (_size(w_ih) + _size(w_hh))


def _recurrent_cost(input: Any, weights: Any, has_biases: Any) -> Any:
    weights = weights if isinstance(has_biases, bool) else has_biases  # packed input is two tensors
    return _size(input, 0, -1) * sum(_size(w) for w in weights if w.ndim == 2)


def _attention_cost(output: Any, query: Any, key: Any) -> Any:
    return _size(output, 0, -1) * key.shape[-2] * (query.shape[-1] + output.shape[-1])


def _multi_head_cost(input: Any, key: Any, value: Any) -> Any:
    projections = (2 * _size(input) + _size(key) + _size(value)) * input.shape[-1]
    return projections + 2 * _size(input) * key.shape[0]


@operators([F.dense, F.conv], "input weight", cost=_per_output)
@operators([F.conv_transpose], "input weight", cost=_per_input)
@operators([F.bilinear], "left right weight", cost=_per_output)
@operators([F.attention], "query key", cost=_attention_cost)
@operators(
    [F.rnn_cell, F.gru_cell, F.lstm_cell, F.conv_lstm_cell, F.rnn, F.gru, F.lstm, F.conv_lstm],
    "input state w_ih|weight_ih w_hh|weight_hh",
    cost=_cell_cost,
)
@operators("pack_padded_sequence", "input lengths batch_first")
@operators("broadcast_tensors")
def no_rule() -> None:
    """No labels describe these. Ranvier's have shape rules of their own, and are here for costs."""


@operators("linear", "input weight bias", dtype="same", cost=_per_output, **_CONTRACTS)
def linear(input: Any, weight: Any, bias: Any = None) -> Signature | None:
    if weight.ndim != 2 or (bias is not None and tuple(bias.shape) != tuple(weight.shape[:1])):
        return None
    dense_shape(input, weight)  # for its message
    leading = range(input.ndim - 1)
    return Signature([(input, [*leading, "k"]), (weight, "jk")], [*leading, "j"])


@operators("bilinear", "input|input1 other|input2 weight", cost=_per_output, **_CONTRACTS)
@operators(
    "lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell",
    "input hx w_ih w_hh",
    cost=_cell_cost,
    **_CONTRACTS,
)
def cell(input: Any) -> Signature:
    return unary(input, [*range(input.ndim - 1), _FEATURES])


@operators("embedding", "input weight")
def embedding(input: Any, weight: Any) -> Signature | None:
    return None if input.dtype.is_floating_point else unary(input, [*range(input.ndim), _FEATURES])


@operators("one_hot", "input num_classes", dtype=torch.int64)
def one_hot(input: Any, num_classes: Any = -1) -> Signature:
    if num_classes == -1 and not torch.is_tensor(input):
        raise ShapeError("the number of classes would depend on the data", hint="pass num_classes")
    if input.dtype != torch.int64:
        raise ShapeError(f"expected int64 indices, got {format_dtype(input.dtype)}")
    size = None if num_classes == -1 else num_classes
    return unary(input, [*range(input.ndim), New(size, Role.FEATURE)])


@operators(
    _ranked("conv"),
    "input weight bias stride padding dilation groups",
    cost=_per_output,
    **_CONTRACTS,
)
@operators(
    _ranked("conv_transpose"),
    "input weight bias stride padding output_padding groups",
    cost=_per_input,
    **_CONTRACTS,
)
def convolution(input: Any, weight: Any) -> Signature:
    channels = input.ndim - weight.ndim + 1
    return unary(
        input, [*range(channels), _FEATURES, *map(Resized, range(channels + 1, input.ndim))]
    )


@operators(
    _ranked("max_pool avg_pool") + " " + _ranked("max_pool", "_with_indices"), "input kernel_size"
)
@operators(_ranked("adaptive_max_pool", "_with_indices"), "input")
@operators(_ranked("lp_pool adaptive_max_pool adaptive_avg_pool max_unpool"), "input")
@operators("interpolate pixel_shuffle pixel_unshuffle channel_shuffle", "input")
def pool(input: Any) -> Signature:
    return unary(input, [Resized(axis) for axis in range(input.ndim)])


@operators("grid_sample", "input grid")
def grid_sample(input: Any, grid: Any) -> Signature:
    sampled, made = range(2, input.ndim), [("grid", axis) for axis in range(2, grid.ndim)]
    return Signature([(input, [0, 1, *sampled]), (grid, [0, *made, "xy"])], [0, 1, *made])


@operators("batch_norm instance_norm group_norm", "input")
@operators("layer_norm rms_norm", "input normalized_shape")
def normalization(input: Any) -> Signature:
    return unary(input, range(input.ndim))


@operators(
    "lstm gru rnn_tanh rnn_relu",
    "input hx weights|params has_biases num_layers dropout train bidirectional batch_first",
    cost=_recurrent_cost,
    **_CONTRACTS,
)
def recurrent(input: Any, hx: Any, batch_first: bool = False) -> Signature | None:
    if input.ndim != 3:  # packed
        return None
    state = [_FEATURES, int(not batch_first), _FEATURES]
    return unary(input, parts=[[0, 1, _FEATURES], *[state] * (1 if torch.is_tensor(hx) else 2)])


@operators("pad_sequence", "sequences batch_first")
def pad_sequence(sequences: Any) -> Signature:
    return unary(sequences[0], [New(), New(), *range(1, sequences[0].ndim)])


@operators(
    "multi_head_attention_forward",
    """input|query key value embed_dim|embed_dim_to_check num_heads in_proj_weight in_proj_bias
    bias_k bias_v add_zero_attn dropout_p out_proj_weight out_proj_bias training key_padding_mask
    need_weights attn_mask""",
    cost=_multi_head_cost,
)
def multi_head_attention(input: Any) -> Signature:
    return unary(input, parts=[[*range(input.ndim - 1), _FEATURES]])


@operators(
    "scaled_dot_product_attention",
    "query key value attn_mask dropout_p is_causal scale enable_gqa",
    cost=_attention_cost,
)
def attention(query: Any, key: Any, value: Any, enable_gqa: bool = False) -> Signature:
    operands = [(query, [*from_right(query, 2), *"qd"])]
    for x, labels in ((key, "kd"), (value, "kv")):
        leading = [("grouped", axis) if enable_gqa else axis for axis in from_right(x, 2)]
        operands.append((x, [*leading, *labels]))
    widest = query if enable_gqa else max(query, key, value, key=lambda x: x.ndim)
    return Signature(operands, [*from_right(widest, 2), *"qv"], exact="kd")


@operators("cross_entropy nll_loss multi_margin_loss", "input target")
def class_loss(input: Any, reduction: str = "mean") -> Signature:
    samples = [axis for axis in range(input.ndim) if axis != min(1, input.ndim - 1)]
    return unary(input, samples if reduction == "none" else ())


@operators(
    """mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div soft_margin_loss
    binary_cross_entropy_with_logits poisson_nll_loss gaussian_nll_loss hinge_embedding_loss""",
    "input target",
)
@operators("multilabel_soft_margin_loss", "input target per_sample=True")
def elementwise_loss(
    input: Any, target: Any, reduction: str = "mean", per_sample: bool = False
) -> Signature:
    both = broadcasting(input, target)
    kept = both.result[:-1] if per_sample else both.result
    return both._replace(result=kept if reduction == "none" else ())


@operators("ctc_loss", "input|log_probs target|targets")
def ctc_loss(input: Any, reduction: str = "mean") -> Signature:
    return unary(input, range(1, input.ndim - 1) if reduction == "none" else ())
