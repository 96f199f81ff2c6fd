"""What holds across the catalogue: quick composing, true layouts and torch's checkpoints."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L
from ranvier.graph import inference

from .cases import every_case
from .test_contract import Subject, leaves

BUILT_IN = [case for case in every_case() if not isinstance(case.make(), L.Wrap)]


def named(case):
    return type(case.make()).__name__


@pytest.mark.parametrize("case", BUILT_IN, ids=named)
def test_no_layer_needs_fake_tensors(case, monkeypatch):
    monkeypatch.setattr(inference, "_fake", lambda *_: pytest.fail("it fell back to fake tensors"))
    Subject(case)


@pytest.mark.parametrize(
    "case", [case for case in BUILT_IN if case.make().memory_layout() != "contiguous"], ids=named
)
def test_a_layer_that_takes_any_layout_gives_the_same_values(case):
    subject = Subject(case)
    layer = subject.layer.train()

    def results(sample):
        torch.default_generator.manual_seed(1)
        floats = [x.requires_grad_() for x in leaves(sample) if x.is_floating_point()]
        outputs = leaves(layer(*sample[0], **sample[1]))
        loss = sum(y.sin().sum() for y in outputs)
        return outputs, torch.autograd.grad(loss, [*floats, *layer.parameters()])

    sample = subject.sample()
    strided = F.deep_new(
        sample, lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1).detach() if x.ndim > 2 else x
    )
    assert_close(results(strided), results(sample), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (L.ConvTranspose(6, 3, groups=2), nn.ConvTranspose2d(4, 6, 3, groups=2)),
        (L.DepthwiseConv(3, multiplier=2), nn.Conv2d(4, 8, 3, groups=4)),
        (L.BatchNorm(), nn.BatchNorm2d(4)),
        (L.GroupNorm(2), nn.GroupNorm(2, 4)),
        (L.InstanceNorm(), nn.InstanceNorm2d(4)),
        (L.InstanceNorm(affine=True), nn.InstanceNorm2d(4, affine=True)),
        (L.LayerNorm(), nn.LayerNorm(5)),
        (L.RMSNorm(), nn.RMSNorm(5)),
        (L.PReLU(), nn.PReLU()),
        (L.PReLU(channels="first"), nn.PReLU(4)),
    ],
    ids=lambda module: type(module).__name__,
)
def test_checkpoints_and_defaults_are_torchs(ours, theirs):
    x = torch.randn(2, 4, 3, 5) / 1000  # small enough for eps to matter
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    rv.build(ours, x).load_state_dict(theirs.state_dict())
    assert_close(ours(x), theirs(x))
    assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("make", [lambda **o: L.GroupNorm(8, **o), L.InstanceNorm])
def test_a_large_mean_does_not_spoil_channels_last_statistics(make):
    x = torch.randn(2, 16, 16, 8)
    norm = rv.build(make(channels="last"), x)
    assert_close(norm(x + 300), norm(x), atol=1e-3, rtol=0)


def test_rms_norm_squares_half_precision_in_float32():
    assert_close(F.rms_norm(torch.full((1, 4), 1000.0).half()), torch.ones(1, 4).half())


@pytest.mark.parametrize("make", [L.AlphaDropout, L.FeatureAlphaDropout])
def test_alpha_dropout_keeps_the_mean_and_the_variance(make):
    y = make(0.3)(torch.randn(400, 100, 2))
    assert (y.mean().item(), y.var().item()) == pytest.approx((0, 1), abs=0.02)


def test_drop_path_drops_whole_samples_at_its_rate():
    y = L.DropPath(0.25)(torch.ones(4000, 2, 3)).flatten(1)
    assert (y == y[:, :1]).all()
    assert ((y == 0).float().mean().item(), y.mean().item()) == pytest.approx((0.25, 1), abs=0.03)


def test_batch_norm_stays_accurate_on_millions_of_channels_last_values():
    x = (torch.randn(2, 2, 1024, 1024) + 3).contiguous(memory_format=torch.channels_last)
    expected = torch.nn.functional.batch_norm(x.double(), None, None, training=True)
    y = F.batch_norm(x, None, None, training=True)
    assert (y - expected).abs().max() < 1e-5
