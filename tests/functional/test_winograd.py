"""Winograd's convolution, against torch's direct one in float64."""

import contextlib

import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import ranvier as rv
from ranvier import functional as F, layers as L
from ranvier.functional import tiling, winograd


def error(actual, expected):
    return float((actual.double() - expected).norm() / expected.norm())


def results(convolve, tensors, padding, dy):
    tensors = [None if t is None else t.detach().to(dy.dtype).requires_grad_() for t in tensors]
    y = convolve(*tensors, 1, [padding] * 2)
    gradients = torch.autograd.grad(y, [t for t in tensors if t is not None], dy)
    with torch.no_grad():
        return convolve(*tensors, 1, [padding] * 2), *gradients


def errors(batch, channels, filters, height, width, padding, has_bias=True):
    x = torch.randn(batch, channels, height, width).to(memory_format=torch.channels_last)
    tensors = x, torch.randn(filters, channels, 3, 3), torch.randn(filters) if has_bias else None
    dy = 1 + torch.randn(batch, filters, height + 2 * padding - 2, width + 2 * padding - 2)
    ours = results(winograd.conv2d, tensors, padding, dy)
    assert ours[2].is_contiguous()
    return list(map(error, ours, results(torch.conv2d, tensors, padding, dy.double())))


@settings(max_examples=80)
@given(
    st.tuples(st.integers(1, 5), st.integers(2, 5), st.integers(2, 7)),
    st.tuples(st.integers(1, 19), st.integers(1, 19)),
    st.integers(0, 1),
    st.booleans(),
    st.sampled_from([1, 4, 9, 256]),
)
def test_values_and_gradients_hold_however_the_work_is_cut(counts, sides, padding, bias, tiles):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiling, "MOST_TILES", tiles)
        for name in ("_FORWARD_KERNELS", "_BACKWARD_KERNELS", "_FEWEST_FILTERS"):
            patch.setattr(winograd, name, 2)
        sides = [side + 2 - 2 * padding for side in sides]
        assert max(errors(*counts, *sides, padding, bias)) < 1e-5


@pytest.mark.parametrize(
    "sizes", [(2, 64, 64, 56, 56, 1), (2, 512, 192, 7, 7, 1), (1, 8, 8, 11, 1026, 0)]
)
def test_it_is_within_a_few_millionths_at_full_size(sizes):
    assert max(errors(*sizes)) < 5e-6


def test_a_nan_shows_wherever_it_should_and_stays_near():
    x = torch.randn(2, 2, 24, 24)
    x[0, 0, 7, 8] = torch.nan
    arguments = x, torch.randn(3, 2, 3, 3), None, 1, [1, 1]
    ours, direct = winograd.conv2d(*arguments).isnan(), torch.conv2d(*arguments).isnan()
    assert ours[direct].all()
    ours[0, :, 4:12, 4:12] = False
    assert not ours.any()


@pytest.fixture
def calls(monkeypatch):
    """Makes the algorithm worthwhile at any size, and lists the convolutions that take it."""
    seen, is_faster = [], winograd.is_faster

    def noting(x, *others):
        seen.extend([x.shape] if is_faster(x, *others) else [])
        return is_faster(x, *others)

    monkeypatch.setattr(winograd, "_worthwhile_share", lambda: torch.inf)
    monkeypatch.setattr(winograd, "is_faster", noting)
    return seen


def network(**options):
    first = L.Conv(4, 3, **{"padding": "same", "activation": "tanh", **options})
    return rv.Sequential("batch 4 9 10", first, L.Conv(4, 1), seed=0)


def plain(model):
    model.conv_0.register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("options", "is_taken"),
    [
        ({}, True),
        ({"padding": "valid", "bias": False}, True),
        ({"padding": "causal"}, False),
        ({"padding": (1, 0)}, False),
        ({"padding": 2}, False),
        ({"stride": 2}, False),
        ({"dilation": 2}, False),
        ({"groups": 2}, False),
    ],
)
def test_a_model_takes_it_for_a_plain_window_only(calls, options, is_taken):
    x, outcomes = torch.randn(2, 4, 9, 10, requires_grad=True), []
    for model in (network(**options), plain(network(**options))):
        y = model(x)
        outcomes.append([y, *torch.autograd.grad(y.sin().sum(), [x, *model.parameters()])])
        assert all(tensor.is_contiguous() for tensor in outcomes[-1])
    assert len(calls) == is_taken
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(not winograd._worthwhile_share(), reason="it is for x86 with MKL")
@pytest.mark.parametrize(
    ("shape", "gains"),
    [((8, 128, 28, 28), True), ((8, 16, 28, 28), False), ((1, 512, 7, 7), False)],
)
def test_it_is_chosen_for_many_channels_over_enough_pixels(shape, gains):
    weight = torch.empty(shape[1], shape[1], 3, 3)
    assert winograd.is_faster(torch.empty(shape), weight, None, 1) == gains


@contextlib.contextmanager
def coarse_products():
    products = torch.backends.mkldnn.matmul
    before, products.fp32_precision = products.fp32_precision, "bf16"
    yield
    products.fp32_precision = before


@pytest.mark.filterwarnings("ignore:TF32")
@pytest.mark.parametrize(
    "context",
    [
        lambda: torch.autocast("cpu"),
        lambda: torch.backends.mkldnn.flags(enabled=False),
        forward_ad.dual_level,
        coarse_products,
    ],
)
def test_it_stands_aside(calls, context):
    with context():
        network()(torch.randn(2, 4, 9, 10))
    network().double()(torch.randn(2, 4, 9, 10).double())
    network()(torch.randn(0, 4, 9, 10))
    assert calls == []


def test_zeros_and_ties_send_the_gradient_where_the_direct_kernel_does(calls):
    x, outcomes = torch.zeros(2, 4, 9, 10), []
    x[:, :, 3:5, 3:5] = torch.rand(2, 4, 2, 2)
    for prepare in (lambda model: model, plain):
        layers = L.Conv(4, 3, padding=1, activation="relu"), L.Conv(4, 3), L.MaxPool(2)
        model = prepare(rv.Sequential("batch 4 9 10", *layers, seed=0))
        leaves = [x.requires_grad_(), *model.parameters()]
        outcomes.append(torch.autograd.grad(model(x).sum(), leaves))
    assert len(calls) == 2
    torch.testing.assert_close(*outcomes, atol=1e-4, rtol=1e-4)


def penalty(model, x):
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), model.conv_0.weight)


def jacobian(model, x):
    return torch.autograd.functional.jacobian(lambda x: model(x).sum((2, 3)), x, vectorize=True)


def mapped_backward(model, x):
    y = model(x).sum((0, 2, 3))
    return torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True))(torch.eye(4))


def recomputed(model, x):
    return torch.autograd.grad(checkpoint(model, x, use_reentrant=False).sum(), model.conv_0.weight)


def backward_under_autocast(model, x):
    y = model(x)
    with torch.autocast("cpu"):
        return torch.autograd.grad(y.sum(), model.conv_0.weight)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    "derive", [penalty, jacobian, mapped_backward, recomputed, backward_under_autocast]
)
def test_other_ways_to_differentiate_agree(calls, derive):
    x = torch.randn(2, 4, 9, 10, requires_grad=True)
    outcomes = derive(network(), x), derive(plain(network()), x)
    assert calls
    torch.testing.assert_close(*outcomes, atol=1e-3, rtol=1e-3)


def test_a_mode_sees_one_convolution(calls):
    names = []

    class Names(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            names.append(func.__name__)
            return func(*args, **(kwargs or {}))

    model, x = network(), torch.randn(2, 4, 9, 10)
    with Names():
        y = model(x)
    assert (names.count("conv2d"), "bmm" in names, len(calls)) == (2, False, 1)
    assert torch.equal(y, model(x))


def test_the_watcher_follows_axes_through_it(calls):
    model, x = network(), torch.randn(4, 4, 9, 10)
    with rv.watch() as watcher:
        logits = model(x).mean((2, 3))
        torch.nn.functional.cross_entropy(logits.softmax(0).log(), torch.arange(4))
    assert calls
    assert ([f.rule for f in watcher.findings], watcher.faults) == (["softmax-axis"], [])


def test_its_rounding_is_not_taken_for_a_leak(calls):
    x, weight = rv.Input("batch 9 10 4"), torch.randn(4, 4, 3, 3)
    weight[:, :, 2] = 0
    model = rv.Model(x, F.conv(x, weight, padding=1, channels="last"))
    rv.assert_causal(model, torch.randn(2, 9, 10, 4), tolerance=0)
    model(torch.randn(2, 9, 10, 4))
    assert len(calls) == 1
