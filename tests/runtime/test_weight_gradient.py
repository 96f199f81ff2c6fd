"""A convolution whose weight gradient is a sum of matrix products acts as torch's does."""

import random

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.functional import conv2d
from torch.utils.checkpoint import checkpoint

import ranvier as rv
from ranvier import layers as L
from ranvier.runtime import weight_gradient


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """Takes small convolutions too, in several blocks, and lists the gradients that it computes."""
    calls, compute = [], weight_gradient._weight_gradient
    settings = {"_has_avx2": lambda: True, "_WIDE": 1, "_WORK": 0, "_ROWS": 1, "_BLOCK": 500}
    settings["_weight_gradient"] = lambda *args: calls.append(1) or compute(*args)
    for name, value in settings.items():
        monkeypatch.setattr(weight_gradient, name, value)
    return calls


def convolution(shape=(3, 2, 6, 5), filters=4, kernel=3, stride=1, padding=1, **options):
    """A model, the same function in float64, and an input."""
    layer = L.Conv(filters, kernel, stride=stride, padding=padding, bias_init="normal", **options)
    model = rv.Sequential(("batch", *shape[1:]), layer)

    def oracle(x):
        weights = [p.double() for p in layer.parameters()]
        return conv2d(x.double(), *weights, stride=stride, padding=padding).float()

    return model, oracle, torch.randn(shape, requires_grad=True)


def assert_agree(use, model, oracle):
    torch.testing.assert_close(use(model), use(oracle), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(40))
def test_any_sizes_strides_and_padding(seed, products):
    draw = random.Random(seed)
    kernel = draw.choice([(3, 3), (2, 2), (1, 3), (3, 1), (2, 3)])
    shape = draw.randint(1, 7), draw.randint(1, 5), draw.randint(6, 12), draw.randint(6, 12)
    stride, padding = (draw.randint(1, 3), draw.randint(1, 3)), tuple(map(draw.randrange, kernel))
    filters, bias = draw.choice([1, 3, 256]), draw.random() < 0.5
    model, oracle, x = convolution(shape, filters, kernel, stride, padding, bias=bias)
    wanted = [x, *model.parameters()]
    assert_agree(lambda f: torch.autograd.grad(f(x).sin().sum(), wanted), model, oracle)
    assert products


def test_only_the_gradients_that_are_asked_for_are_computed(products):
    model, oracle, x = convolution()
    assert_agree(lambda f: torch.autograd.grad(f(x).sin().sum(), x), model, oracle)
    assert not products
    model(x.detach()).sum().backward()
    assert products and all(p.grad.is_contiguous() for p in model.parameters())


def penalized(f, x, wanted):
    gradients = torch.autograd.grad(f(x).sin().sum(), wanted, create_graph=True)
    return torch.autograd.grad(sum(each.square().mean() for each in gradients), wanted)


def batched(f, x, wanted):
    y = f(x)
    return torch.autograd.grad(y, wanted, torch.stack([y, y.cos()]), is_grads_batched=True)


def forward_mode(f, x, wanted):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


def checkpointed(f, x, wanted):
    return torch.autograd.grad(checkpoint(f, x, use_reentrant=False).sin().sum(), wanted)


def backward_under_autocast(f, x, wanted):
    loss = f(x).sin().sum()
    with torch.autocast("cpu"):
        return torch.autograd.grad(loss, wanted)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "use", [penalized, batched, forward_mode, checkpointed, backward_under_autocast]
)
def test_autograds_other_uses(use):
    model, oracle, x = convolution()
    assert_agree(lambda f: use(f, x, [x, *model.parameters()]), model, oracle)


def test_the_watcher_follows_it_and_changes_no_gradient(products):
    model, _, x = convolution()
    plain = torch.autograd.grad(model(x).sin().sum(), [*model.parameters()])
    with rv.watch() as watcher:
        watched = torch.autograd.grad(model(x).sin().sum(), [*model.parameters()])
    torch.testing.assert_close(watched, plain, rtol=0, atol=0)
    assert len(products) == 2 and not (watcher.faults or watcher.unfollowed or watcher.findings)


def test_it_is_not_used_where_matrix_products_may_be_rounded(products):
    (model, _, x), matmul = convolution(), torch.backends.mkldnn.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        model(x).sum().backward()
    finally:
        matmul.fp32_precision = before
    assert not products


def test_an_infinite_gradient_does_not_spread_through_the_padding():
    model, _, x = convolution((3, 16, 6, 5), 16, bias=False)
    (weight,), dy = model.parameters(), torch.ones(3, 16, 6, 5)
    dy[0, 0, 0, 0] = torch.inf
    ours, plain = (
        torch.autograd.grad(y, weight, dy)[0] for y in (model(x), conv2d(x, weight, padding=1))
    )
    assert torch.equal(ours.isfinite(), plain.isfinite())


def test_no_gradient_stays_none(own_batch_norm):
    class Block(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dy: None)

    model = rv.Sequential("batch 2 6 5", L.Conv(4, 3), L.BatchNorm())
    Block.apply(model(torch.randn(3, 2, 6, 5))).sum().backward()
    assert all(p.grad is None for p in model.parameters())
