"""Every fast path is as exact as plain torch, on data that is hard for float32."""

import copy

import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L
from ranvier.runtime import dense, weight_gradient

MULTIPLE = 4  # of plain float32's own error


def one(value):
    def draw(shape):
        x = torch.randn(shape)
        x.view(-1)[torch.randint(x.numel(), ())] = value
        return x

    return draw


AWKWARD = {
    "ordinary": torch.randn,
    "large_mean": lambda shape: 1e5 + 300 * torch.randn(shape),
    "nearly_constant": lambda shape: 0.7 + 0.1 * (torch.rand(shape) < 0.01),
    "sparse": lambda shape: torch.randn(shape) * (torch.rand(shape[0], 1, *shape[2:]) < 0.02),
    "one_outlier": one(1e6),
    "one_nan": one(torch.nan),
}


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def copying(channels):
    """A convolution with no rounding of its own, which makes what follows channels-last."""
    return L.Conv(channels, 1, bias=False, weight_init="identity")


# The input's shape, Ranvier's layers, and torch's with the same weights in the same order.
TRAINED = {
    "conv": lambda: (
        (8, 64, 32, 32),
        [L.Conv(64, 3, padding=1, bias=False)],
        [nn.Conv2d(64, 64, 3, padding=1, bias=False)],
    ),
    "narrow_conv": lambda: ((8, 48, 32, 32), [L.Conv(16, 3)], [nn.Conv2d(48, 16, 3)]),
    "wide_strided_conv": lambda: (
        (6, 64, 33, 20),
        [L.Conv(256, (3, 2), stride=2, padding=(1, 0))],
        [nn.Conv2d(64, 256, (3, 2), 2, (1, 0))],
    ),
    "conv_of_one_channel": lambda: ((16, 1, 64, 64), [L.Conv(8, 3)], [nn.Conv2d(1, 8, 3)]),
    "conv_with_many_weights": lambda: ((2, 64, 4, 4), [L.Conv(64, 3)], [nn.Conv2d(64, 64, 3)]),
    "strided_1x1": lambda: ((8, 3, 64, 64), [L.Conv(8, 1, stride=2)], [nn.Conv2d(3, 8, 1, 2)]),
    "depthwise": lambda: ((8, 16, 64, 64), [L.DepthwiseConv(3)], [nn.Conv2d(16, 16, 3, groups=16)]),
    "grouped": lambda: ((8, 8, 48, 48), [L.Conv(8, 3, groups=2)], [nn.Conv2d(8, 8, 3, groups=2)]),
    "grouped_by_16": lambda: (
        (8, 32, 48, 48),
        [L.Conv(32, 3, groups=2)],
        [nn.Conv2d(32, 32, 3, groups=2)],
    ),
    "grouped_subclass": lambda: (
        (8, 8, 48, 48),
        [type("Subclass", (L.Conv,), {})(8, 3, groups=2)],
        [nn.Conv2d(8, 8, 3, groups=2)],
    ),
    "dilated": lambda: ((8, 3, 48, 48), [L.Conv(4, 3, dilation=2)], [nn.Conv2d(3, 4, 3, 1, 0, 2)]),
    "wide_1x1": lambda: ((8, 32, 48, 48), [L.Conv(16, 1)], [nn.Conv2d(32, 16, 1)]),
    "transposed": lambda: (
        (8, 16, 32, 32),
        [L.ConvTranspose(8, 2, stride=2)],
        [nn.ConvTranspose2d(16, 8, 2, 2)],
    ),
    "batch_norm": lambda: (
        (16, 8, 111, 111),
        [copying(8), L.BatchNorm()],
        [nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8)],
    ),
    "conv_and_batch_norm": lambda: (
        (16, 1, 112, 112),
        [L.Conv(8, 3, bias=False), L.BatchNorm()],
        [nn.Conv2d(1, 8, 3, bias=False), nn.BatchNorm2d(8)],
    ),
    "batch_norm_in_a_residual": lambda: (
        (8, 4, 96, 96),
        [L.Residual(copying(4), L.BatchNorm(affine=False))],
        [Residual(nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4, affine=False))],
    ),
    "batch_norm_in_eval_mode": lambda: (
        (16, 8, 96, 96),
        [copying(8), L.BatchNorm().eval()],
        [nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8).eval()],
    ),
    "batch_norm_and_max_pool": lambda: (
        (16, 8, 111, 111),
        [copying(8), L.BatchNorm(), L.MaxPool(3, stride=2, padding=1)],
        [nn.Conv2d(8, 8, 1, bias=False), nn.BatchNorm2d(8), nn.MaxPool2d(3, 2, 1)],
    ),
    "relu_and_max_pool": lambda: (
        (8, 8, 64, 64),
        [copying(8), L.Activation("relu"), L.MaxPool(3, stride=2, padding=1)],
        [nn.Conv2d(8, 8, 1, bias=False), nn.ReLU(), nn.MaxPool2d(3, 2, 1)],
    ),
    "average_pools": lambda: (
        (4, 8, 256, 256),
        [copying(8), L.AvgPool(2), L.AdaptiveAvgPool(2), L.GlobalAvgPool()],
        [
            *(nn.Conv2d(8, 8, 1, bias=False), nn.AvgPool2d(2)),
            *(nn.AdaptiveAvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
        ],
    ),
    "global_average": lambda: (
        (4, 8, 256, 256),
        [copying(8), L.PReLU(channels="first"), L.GlobalAvgPool()],
        [nn.Conv2d(8, 8, 1, bias=False), nn.PReLU(8), nn.AdaptiveAvgPool2d(1), nn.Flatten()],
    ),
    "small_gelu": lambda: (
        (4, 64),
        [L.Dense(64, activation="gelu")],
        [nn.Linear(64, 64), nn.GELU()],
    ),
    "dense_and_norms": lambda: (
        (64, 256),
        [L.Dense(256), L.LayerNorm(), L.Activation("gelu_tanh"), L.RMSNorm(eps=1e-6)],
        [nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU("tanh"), nn.RMSNorm(256, 1e-6)],
    ),
}

OPTIMIZED = {
    "convolutions_and_pools": lambda: (
        (24, 3, 96, 96),
        [L.Conv(16, 3, activation="relu"), L.MaxPool(2), L.Conv(8, 3), L.AvgPool(2)],
        [nn.Conv2d(3, 16, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3), nn.AvgPool2d(2)],
    ),
    "overlapping_and_uneven_pools": lambda: (
        (8, 8, 67, 50),
        [copying(8), L.MaxPool(3, stride=(1, 2)), L.MaxPool((2, 3), stride=(3, 1))],
        [nn.Conv2d(8, 8, 1, bias=False), nn.MaxPool2d(3, (1, 2)), nn.MaxPool2d((2, 3), (3, 1))],
    ),
    "1x1_into_a_residual": lambda: (
        (4, 256, 14, 14),
        [copying(256), L.Residual(L.Conv(64, 1, activation="relu"), L.Conv(256, 1))],
        [
            nn.Conv2d(256, 256, 1, bias=False),
            Residual(nn.Conv2d(256, 64, 1), nn.ReLU(), nn.Conv2d(64, 256, 1)),
        ],
    ),
    "folded_batch_norm": lambda: (
        (4, 8, 32, 32),
        [L.Conv(16, 3), L.BatchNorm()],
        [nn.Conv2d(8, 16, 3), nn.BatchNorm2d(16)],
    ),
    "few_rows": lambda: ((3, 1024), [L.Dense(512)], [nn.Linear(1024, 512)]),
    "small_dense_layers": lambda: (
        (32, 64),
        [L.Dense(64, activation="relu"), L.Dense(64)],
        [nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)],
    ),
}


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(dense, "_is_mkl_on_amd", lambda: True)
    monkeypatch.setattr(weight_gradient, "_has_avx2", lambda: True)
    monkeypatch.setattr(weight_gradient, "_WORK", 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def twins(case):
    shape, ours, theirs = case()
    model, twin = rv.Sequential(("batch", *shape[1:]), *ours), nn.Sequential(*theirs)
    twin.load_state_dict(dict(zip(twin.state_dict(), model.state_dict().values(), strict=True)))
    return shape, model, twin


def assert_as_exact(fast, plain, exact, what):
    assert torch.equal(fast.isnan(), plain.isnan()), what
    assert not fast[(plain == 0) & (exact == 0)].any(), what
    errors = [(y - exact).nan_to_num().abs().max() for y in (fast, plain)]
    rounding = torch.finfo(torch.float32).eps * exact.nan_to_num().abs().max()
    assert errors[0] <= MULTIPLE * max(errors[1], 2 * rounding), what


def trained(model, x, dy):
    x = x.clone().requires_grad_()
    y = model(x)
    gradients = torch.autograd.grad(y, [x, *model.parameters()], dy.to(y.dtype))
    return [y.detach(), *gradients, *(b for b in model.buffers() if b.is_floating_point())]


@pytest.mark.parametrize("data", AWKWARD)
@pytest.mark.parametrize("case", TRAINED)
def test_outputs_gradients_and_statistics(case, data):
    shape, model, twin = twins(TRAINED[case])
    x, wide = AWKWARD[data](shape), copy.deepcopy(twin).double()
    kind = data if data in ("sparse", "nearly_constant") else "ordinary"
    dy = AWKWARD[kind](copy.deepcopy(twin)(x).shape)
    results = trained(model, x, dy), trained(twin, x, dy), trained(wide, x.double(), dy)
    names = ["output", "input", *dict(twin.named_parameters()), *dict(twin.named_buffers())]
    for name, *tensors in zip(names, *results, strict=False):
        assert_as_exact(*tensors, name)


@pytest.mark.parametrize("data", AWKWARD)
@pytest.mark.parametrize("case", OPTIMIZED)
@torch.no_grad()
def test_inference(case, data):
    shape, model, twin = twins(OPTIMIZED[case])
    x = AWKWARD[data](shape)
    for each in (model, twin):  # so that running statistics are those of the data
        for _ in range(60 if [*twin.buffers()] else 0):
            each(x.nan_to_num())
    twin.load_state_dict(dict(zip(twin.state_dict(), model.state_dict().values(), strict=True)))
    plain, exact = twin.eval()(x), twin.double()(x.double())
    assert_as_exact(model.eval()(x), plain, exact, "as built")
    assert_as_exact(rv.optimize(model)(x), plain, exact, "optimized")
