"""Everything that a saved file may name. Names may be added here, but never changed or removed."""

from __future__ import annotations

import operator
from collections import OrderedDict
from functools import cache
from typing import Any

import torch

from ... import functional as F, layers as L
from ...functional.transformer.attention import extend_cache, split_heads
from ...graph import Layer
from ...graph.submodules.by_mode import ByMode
from ...runtime.fused import DenseStack, Fused
from ..conversion.operations import OPERATIONS
from ..conversion.outputs import Outputs
from ..rewriting.adapted_layers import ADAPTED, QUANTIZED
from ..rewriting.inline import Attend

_OPERATORS = """
    add sub mul truediv floordiv mod pow matmul and_ or_ xor lt le gt ge eq ne getitem neg pos abs
    invert lshift rshift
"""
# These may also be a layer's argument, such as its activation.
_ACTIVATIONS = """
    celu elu exp gelu hard_sigmoid hard_silu hard_tanh hardshrink hardsigmoid hardswish hardtanh
    leaky_relu log_sigmoid log_softmax logsigmoid mish relu relu6 selu sigmoid silu softmax softplus
    softshrink softsign tanh tanhshrink sin cos abs square
"""
# Each is allowed in whichever of the namespaces below has it.
_TORCH = """
    add sub subtract mul multiply div divide true_divide floor_divide remainder fmod pow neg
    negative lt le gt ge eq ne
    maximum minimum bitwise_and bitwise_or bitwise_xor bitwise_not logical_and
    logical_or logical_xor logical_not logaddexp atan2 hypot lerp addcmul addcdiv clamp clip
    clamp_min clamp_max xlogy exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sign floor ceil
    round trunc tan asin acos atan sinh cosh asinh acosh atanh erf erfc erfinv lgamma digamma logit
    isnan isinf isfinite isneginf isposinf isclose nan_to_num where masked_fill
    float double half bfloat16 long int bool to type_as detach clone contiguous
    __add__ __radd__ __sub__ __rsub__ __mul__ __rmul__ __truediv__ __rtruediv__ __floordiv__
    __rfloordiv__ __mod__ __pow__ __rpow__ __matmul__ __and__ __or__ __xor__ __lt__ __le__ __gt__
    __ge__ __eq__ __ne__ __getitem__
    sum mean prod amax amin max min argmax argmin any all logsumexp nansum nanmean var std var_mean
    std_mean median norm vector_norm matrix_norm count_nonzero cumsum cumprod cummax cummin
    logcumsumexp diff sort argsort topk
    reshape view reshape_as view_as flatten unflatten permute transpose swapaxes swapdims t movedim
    moveaxis flip roll rot90 unsqueeze squeeze expand expand_as broadcast_to repeat tile
    repeat_interleave cat concat concatenate stack hstack vstack split chunk unbind narrow select
    gather scatter scatter_add scatter_reduce index_select index_add take_along_dim tril triu diag
    diagonal diag_embed trace
    matmul mm bmm addmm baddbmm dot outer inner cross einsum tensordot cdist inv solve cholesky det
    zeros ones empty full eye arange linspace rand randn randint zeros_like ones_like empty_like
    full_like rand_like randn_like new_zeros new_ones new_empty new_full bernoulli
    linear bilinear embedding one_hot glu normalize cosine_similarity pairwise_distance pad
    interpolate grid_sample affine_grid pixel_shuffle pixel_unshuffle fold unfold layer_norm
    group_norm rms_norm scaled_dot_product_attention conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d conv_transpose3d max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d
    avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d dropout cross_entropy nll_loss mse_loss l1_loss kl_div
    binary_cross_entropy binary_cross_entropy_with_logits
    huber_loss smooth_l1_loss triplet_margin_loss cosine_embedding_loss margin_ranking_loss
    hinge_embedding_loss soft_margin_loss poisson_nll_loss gaussian_nll_loss gumbel_softmax softmin
    threshold prelu instance_norm local_response_norm channel_shuffle lp_pool1d lp_pool2d
    bucketize searchsorted isin index_fill index_copy take kthvalue aminmax quantile cov corrcoef
    kron mv addmv vecdot pinv slogdet logdet matrix_exp dist renorm heaviside copysign fmax fmin
    frac sgn signbit sinc deg2rad rad2deg logaddexp2 float_power greater less greater_equal
    less_equal not_equal ravel fliplr flipud dstack column_stack atleast_1d atleast_2d atleast_3d
    logspace randint_like normal multinomial complex polar fftn ifftn rfftn irfftn fftshift
    ifftshift absolute arccos arccosh arcsin arcsinh arctan arctan2 arctanh expit isreal mode
    nanmedian positive rsub split_with_sizes xlog1py
    nonzero argwhere masked_select masked_scatter unique unique_consecutive bincount index_put
    scalar_tensor new_tensor
    fft ifft rfft irfft fft2 ifft2 rfft2 irfft2 view_as_real view_as_complex real imag conj angle
    __invert__ __neg__ __rand__ __ror__ __rxor__ __rmod__ __lshift__ __rshift__ short byte char
    tensor randperm poisson tril_indices triu_indices hann_window hamming_window fftfreq rfftfreq
    meshgrid broadcast_tensors cartesian_prod block_diag tensor_split hsplit vsplit dsplit adjoint
    index_reduce slice_scatter select_scatter diagonal_scatter histc nanquantile
    bitwise_left_shift bitwise_right_shift gcd lcm ldexp nextafter fix i0 erfcx ndtr log_ndtr entr
    addbmm addr ger vdot matrix_power svd svdvals eigh eigvalsh qr lstsq solve_triangular pdist
    trapezoid cumulative_trapezoid stft istft resolve_conj conj_physical
    dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout rrelu embedding_bag
    max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices max_unpool1d
    max_unpool2d max_unpool3d lp_pool3d lstm gru rnn_tanh rnn_relu
    lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell ctc_loss multi_margin_loss
    multilabel_soft_margin_loss inverse multi_dot
"""
# The stock modules that a `Wrap` may hold. A name that ends in `Nd` stands for 1d, 2d and 3d.
_MODULES = """
    Sequential Identity Flatten Unflatten Linear Bilinear Embedding EmbeddingBag ConvNd
    ConvTransposeNd Fold Unfold BatchNormNd InstanceNormNd GroupNorm LayerNorm RMSNorm
    LocalResponseNorm MaxPoolNd AvgPoolNd LPPoolNd AdaptiveMaxPoolNd AdaptiveAvgPoolNd MaxUnpoolNd
    ZeroPadNd ConstantPadNd ReflectionPadNd ReplicationPadNd CircularPadNd Upsample PixelShuffle
    PixelUnshuffle ChannelShuffle Dropout DropoutNd AlphaDropout FeatureAlphaDropout CELU ELU GELU
    GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid LogSoftmax Mish PReLU ReLU
    ReLU6 RReLU SELU SiLU Sigmoid Softmax Softmax2d Softmin Softplus Softshrink Softsign Tanh
    Tanhshrink Threshold CosineSimilarity PairwiseDistance RNN GRU LSTM RNNCell GRUCell LSTMCell
    MultiheadAttention TransformerEncoderLayer TransformerDecoderLayer TransformerEncoder
    TransformerDecoder Transformer
"""
_RETURN_TYPES = "max min sort topk median cummax cummin kthvalue aminmax mode nanmedian"
_NAMESPACES = {
    "torch": torch,
    "torch.Tensor": torch.Tensor,
    "torch.nn.functional": torch.nn.functional,
    "torch.linalg": torch.linalg,
    "torch.fft": torch.fft,
    "torch.special": torch.special,
}


@cache
def operations() -> dict[str, Any]:
    """The functions that a step may call, by the names that a file gives them."""
    found = {f"operator.{name}": getattr(operator, name) for name in _OPERATORS.split()}
    for prefix, space in _NAMESPACES.items():
        for name in (*_TORCH.split(), *_ACTIVATIONS.split()):
            if callable(function := getattr(space, name, None)):
                found[f"{prefix}.{name}"] = function
    ours = {name: getattr(F, name) for name in F.__all__ if name != "cond"}
    ours |= {"split_heads": split_heads, "extend_cache": extend_cache}
    ours |= {function.__name__: function for function in OPERATIONS}
    return found | {f"ranvier.{name}": f for name, f in ours.items() if hasattr(f, "shape_rule")}


@cache
def activations() -> dict[str, Any]:
    names = set(_ACTIVATIONS.split())
    return {name: f for name, f in operations().items() if name.rpartition(".")[2] in names}


def is_operation(function: Any) -> bool:
    return id(function) in _operation_ids()


@cache
def _operation_ids() -> set[int]:
    return set(map(id, operations().values()))


def name_of(function: Any, table: dict[str, Any]) -> str | None:
    return next((name for name, known in table.items() if known is function), None)


@cache
def layers() -> dict[str, type[Layer]]:
    """The built-in layers except `Lambda`, and the layers that converting and rewriting make."""
    exported = [getattr(L, name) for name in L.__all__ if name != "Lambda"]
    made = (*ADAPTED.values(), *QUANTIZED.values(), Attend, ByMode, DenseStack, Fused)
    classes = (*exported, *made)
    return {
        cls.__name__: cls for cls in classes if isinstance(cls, type) and issubclass(cls, Layer)
    }


@cache
def torch_modules() -> dict[str, type[torch.nn.Module]]:
    names = {name.replace("Nd", f"{rank}d") for name in _MODULES.split() for rank in (1, 2, 3)}
    return {name: getattr(torch.nn, name) for name in names}


@cache
def containers() -> dict[str, type]:
    results = _RETURN_TYPES.split()
    named = {f"torch.return_types.{name}": getattr(torch.return_types, name) for name in results}
    return {"collections.OrderedDict": OrderedDict, "ranvier.Outputs": Outputs, **named}
