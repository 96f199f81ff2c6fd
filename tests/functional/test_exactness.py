"""Each shortcut is as exact as plain torch on awkward data, at the sizes that take it."""

import pytest
import torch
from torch.autograd import forward_ad

from ranvier import functional as F


def with_one(value, x):
    x.view(-1)[int(torch.randint(x.numel(), ()))] = value
    return x


def sparse(shape):
    return torch.randn(shape) * (torch.rand(shape) < 0.01)


DATA = {
    "ordinary": torch.randn,
    "large mean": lambda shape: torch.randn(shape) + 1e6,
    "offset": lambda shape: torch.randn(shape) + 10,
    "constant": lambda shape: torch.full(shape, 10_000.1),
    "nearly constant": lambda shape: 3.3 + 1e-6 * sparse(shape),
    "sparse": sparse,
    "one outlier": lambda shape: with_one(1e20, torch.randn(shape)),
    "one NaN": lambda shape: with_one(torch.nan, torch.randn(shape)),
    "one likely class": lambda shape: (
        torch.full(shape, -19.0).index_fill(1, torch.tensor(1), 0) + 1e-3 * torch.rand(shape)
    ),
}
each_data = pytest.mark.parametrize("data", DATA)

# Past the small size; past the large one, and in stripes; and in several blocks.
SHAPES = [(64, 40), (512, 512), (1104, 1000)]


def assert_as_exact(ours, plain, exact):
    """The error is at most a few times that of `plain`, or a few roundings."""
    for actual, single, double in zip(ours, plain, exact, strict=True):
        assert torch.equal(actual.isnan(), double.isnan())
        assert torch.equal(actual.isinf(), single.isinf())
        assert not actual[(double == 0) & (single == 0)].any()
        finite = single.isfinite()
        if finite.any():
            error, allowed = ((x - double)[finite].abs().max() for x in (actual, single))
            assert error <= 4 * allowed + 4 * 2**-24 * double[finite].abs().max()


def results(function, x, tracked):
    x = x.clone().requires_grad_(tracked)
    outputs = function(x)
    slopes = [torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in outputs if tracked]
    return [y.detach() for y in (*outputs, *slopes)]


def assert_reduction_as_exact(ours, plain, data, shape):
    x = DATA[data](shape)
    for dim in [(0,), (1,), (0, 1)]:
        for tracked in [False, True] if shape != SHAPES[-1] else [False]:  # blocks need no graph
            runs = [(ours, x), (plain, x), (plain, x.double())]
            assert_as_exact(*[results(lambda x, f=f, d=dim: f(x, d), y, tracked) for f, y in runs])


@each_data
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_logsumexp(data, shape):
    def ours(x, dim):
        return [F.logsumexp(x, dim)]

    assert_reduction_as_exact(ours, lambda x, dim: [x.logsumexp(dim)], data, shape)


@each_data
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_mean_and_variance(data, shape):
    def plain(x, dim):
        return x.mean(dim, keepdim=True), x.var(dim, correction=0, keepdim=True)

    assert_reduction_as_exact(F.mean_and_variance, plain, data, shape)


def test_logsumexp_of_one_small_term_is_that_term():
    x = 1e-4 * torch.randn(2**18, 1)
    assert torch.equal(F.logsumexp(x, 1), x[:, 0])


@pytest.mark.parametrize("size", [999, 99_999])
def test_a_constant_normalizes_to_zeros(size):
    x = torch.full((size,), 10_000.1)
    assert not F.normalize(x, *F.mean_and_variance(x)).any()
    assert not torch.vmap(F.mean_and_variance)(x[None])[1].any()


def rotated(x, positions):
    angles = positions.to(x.dtype)[:, None] / 10_000 ** (torch.arange(4, dtype=x.dtype) / 4)
    first, second = x.chunk(2, -1)
    cos, sin = angles.cos(), angles.sin()
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@each_data
@pytest.mark.parametrize("start", [0, 100_000])
def test_remembered_rotations(data, start):
    x, positions = DATA[data]((2, 2, 16, 8)), torch.arange(start, start + 16)
    expected = [rotated(x, positions)], [rotated(x.double(), positions)]
    for _ in range(2):  # made, then remembered
        steps = [F.rotary(x[:, :, i, None], positions[i, None]) for i in range(16)]
        assert_as_exact([torch.cat(steps, 2)], *expected)
        assert_as_exact([F.rotary(x, start=start)], *expected)


def test_a_remembered_rotation_does_not_drop_the_tangent_of_its_position():
    x = torch.randn(1, 1, 1, 8)
    with forward_ad.dual_level():
        position = forward_ad.make_dual(torch.tensor([2.0]), torch.ones(1))
        tangents = [forward_ad.unpack_dual(f(x, position)).tangent for f in (F.rotary, rotated)]
    torch.testing.assert_close(*tangents)
