"""Convolution and pooling, beyond the contract."""

import copy
import itertools

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.nn import functional as T
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, initializers, layers as L


def signal(*values):
    return torch.tensor([[values]], dtype=torch.float32)


def test_transposed_same_follows_xla():
    y = F.conv_transpose(signal(1, 10), signal(1, 2, 3), stride=2, padding="same")
    assert_close(y, signal(1, 2, 13, 20))


@pytest.mark.interop
def test_same_agrees_with_xla_for_every_small_window():
    from jax import lax

    for size, width, stride, dilation in itertools.product([4, 5], [1, 2, 3, 4], [1, 2, 3], [1, 2]):
        x, kernel = torch.randn(1, 1, size), torch.randn(1, 1, width)
        ours = {"stride": stride, "dilation": dilation, "padding": "same"}
        theirs = {"rhs_dilation": [dilation], "dimension_numbers": ("NCH", "OIH", "NCH")}
        plain = lax.conv_general_dilated(x.numpy(), kernel.numpy(), [stride], "SAME", **theirs)
        transposed = lax.conv_transpose(
            x.numpy(), kernel.numpy(), [stride], "SAME", transpose_kernel=True, **theirs
        )
        assert_close(F.conv(x, kernel, **ours), torch.tensor(plain.tolist()))
        assert_close(F.conv_transpose(x, kernel, **ours), torch.tensor(transposed.tolist()))


@settings(max_examples=100)
@given(
    size=st.integers(11, 14),
    width=st.integers(1, 5),
    stride=st.integers(1, 4),
    dilation=st.integers(1, 3),
    padding=st.sampled_from(["same", "valid"]) | st.tuples(st.tuples(*[st.integers(0, 5)] * 2)),
)
def test_a_transposed_convolution_is_the_gradient_of_the_plain_one(
    size, width, stride, dilation, padding
):
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    kernel, bias, x = torch.randn(2, 3, width), torch.randn(3), torch.randn(1, 2, size)
    y = F.conv_transpose(x, kernel, bias, **options)
    source = torch.zeros_like(y, requires_grad=True)
    (gradient,) = torch.autograd.grad(F.conv(source, kernel, **options), source, x)
    assert_close(y, gradient + bias[:, None])
    assert rv.build(L.ConvTranspose(3, width, **options), x)(rv.Input(x.shape)).shape == y.shape


@pytest.mark.parametrize(("stride", "dilation"), [(3, 1), (1, 3), (2, 3)])
@pytest.mark.parametrize("padding", [0, 1, 3])
def test_output_padding_is_torchs(stride, dilation, padding):
    x, kernel, bias = torch.randn(1, 2, 9), torch.randn(2, 3, 2), torch.randn(3)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "output_padding": 2}
    assert_close(
        F.conv_transpose(x, kernel, bias, **options), T.conv_transpose1d(x, kernel, bias, **options)
    )


@pytest.mark.parametrize(("width", "stride"), [(5, 2), (2, 3), (3, 1)])
def test_a_causal_transposed_convolution_never_sees_ahead(width, stride):
    kernel = torch.ones(1, 1, width)
    y = F.conv_transpose(signal(0, 0, 1, 0, 0), kernel, stride=stride, padding="causal").flatten()
    assert len(y) == 5 * stride
    assert y.nonzero().flatten().tolist() == list(range(2 * stride, 2 * stride + width))


def test_the_separable_function_is_what_its_layer_computes():
    options = {"stride": 2, "padding": "same", "channels": "last"}
    x = torch.randn(2, 7, 3)
    layer = rv.build(L.SeparableConv(4, 3, multiplier=2, bias_init="normal", **options), x)
    weights = layer.depthwise.weight, layer.pointwise.weight, layer.pointwise.bias
    assert_close(F.separable_conv(x, *weights, **options), layer(x))
    assert F.separable_conv(rv.Input("b 7 3"), *(w.detach() for w in weights), **options).shape[
        1:
    ] == (4, 4)


@pytest.mark.parametrize("make", [L.Conv, L.ConvTranspose])
def test_a_narrow_strided_projection_trains_channels_last(make):
    """Left to oneDNN, this crashes the process or gives a wrong gradient."""
    model = rv.Sequential("b 3 h w", make(4, 1, stride=2, padding="same"))
    exact, x = copy.deepcopy(model).double(), torch.randn(8, 3, 32, 32)
    model(x).square().mean().backward()
    exact(x.double()).square().mean().backward()
    assert_close([p.grad for p in model.parameters()], [p.grad.float() for p in exact.parameters()])


def test_windows_of_nothing_but_padding_run_channels_last():
    """Left to oneDNN, this crashes the process on some runs."""
    layer = L.Conv(4, (3, 1), groups=2, stride=(1, 2), padding=1, dilation=2)
    model = rv.Sequential("b 32 6 1", layer)
    for _ in range(60):
        x = torch.randn(3, 32, 6, 1, requires_grad=True)
        (y := model(x)).sum().backward()
    assert_close(y, T.conv2d(x, layer.weight, layer.bias, (1, 2), 1, 2, 2))


FANS = [
    (lambda **o: L.DepthwiseConv(5, **o), ["b 256 h w"], (25, 25)),
    (lambda **o: L.DepthwiseConv(3, multiplier=4, **o), ["b 128 h w"], (9, 36)),
    (lambda **o: L.ConvTranspose(16, 3, **o), ["b 2 h w"], (18, 144)),
    (lambda **o: L.ConvTranspose(64, 3, groups=4, **o), ["b 32 t"], (24, 48)),
    (lambda **o: L.Conv(64, 3, groups=2, **o), ["b 16 h w"], (72, 288)),
    (lambda **o: L.Bilinear(32, **o), ["b 8", "b 16"], (128, 32)),
    (lambda **o: L.Dense(32, **o), ["b 128"], (128, 32)),
]


@pytest.mark.parametrize(("make", "inputs", "fans"), FANS, ids=[str(row[2]) for row in FANS])
def test_measured_variances_follow_the_fans(make, inputs, fans):
    for mode, fan in zip(["fan_in", "fan_out"], fans, strict=True):
        layer = rv.build(
            make(weight_init=initializers.variance_scaling(mode=mode, distribution="uniform")),
            *inputs,
        )
        draws = [rv.initialize(layer, seed=seed).weight.detach().clone() for seed in range(30)]
        assert torch.stack(draws).var().item() == pytest.approx(1 / fan, rel=0.03)


def test_padding_never_enters_an_average():
    assert_close(L.AvgPool(3, stride=2, padding="same")(signal(2, 8)), signal(5))


LP_POOLS = [
    lambda p: L.LpPool(2, p=p),
    lambda p: L.AdaptiveLpPool(1, p=p),
    lambda p: L.GlobalLpPool(p=p),
]


@pytest.mark.parametrize("make", LP_POOLS, ids=["plain", "adaptive", "global"])
def test_lp_pools_are_safe_at_zero_in_half_precision_and_pass_nan_on(make):
    zeros = torch.zeros(1, 1, 2, requires_grad=True)
    make(2)(zeros).sum().backward()
    assert_close(zeros.grad, signal(0, 0))
    assert make(2)(signal(300, -400).half()).item() == 500  # the squares overflow float16
    assert make(3)(signal(1, torch.nan)).isnan().all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: L.Conv(4, 3, padding="SAME"), "did you mean 'same'"),
        (lambda: L.Conv(5, 3, groups=2), "5 filters do not divide into 2 groups"),
        (lambda: L.Conv(4, 3, groups=4)(rv.Input("b 6 t")), "groups can be 1, 2, 3, 6"),
        (lambda: L.ConvTranspose(4, 3, stride=2, output_padding=2), "less than the stride"),
        (lambda: L.ConvTranspose(4, 3, stride=2, padding="same", output_padding=1), "drop output"),
        (lambda: L.ConvTranspose(4, 3, padding=2)(rv.Input("b 2 2")), "padding is cut from"),
        (lambda: L.DepthwiseConv(3)(rv.Input("b t 8")), 'pass channels="last"'),
        (lambda: L.LpPool(2, p=0.5), "at least 1"),
        (lambda: L.AdaptiveAvgPool((2, 0)), "output_size must be at least 1"),
    ],
)
def test_a_mistake_gets_its_fix(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("make", [L.DepthwiseConv, lambda k, **o: L.SeparableConv(4, k, **o)])
def test_a_depthwise_convolution_chooses_its_own_groups(make):
    with pytest.raises(TypeError, match="groups"):
        make(3, groups=2)


def test_blur_pool_compiles_with_a_dynamic_kernel_size():
    x = torch.randn(2, 3, 9, 9)
    compiled = torch.compile(F.blur_pool, backend="eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(x, 4), F.blur_pool(x, 4))
