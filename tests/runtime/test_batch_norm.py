"""The channels-last batch norm is differentiated in every way that torch's is."""

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import ranvier as rv
from ranvier import layers as L
from ranvier.runtime import normalization
from tests.models.common import roughened


def penalty(model, x):
    (dx,) = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(dx.square().sum(), [x, *model.parameters()])


def tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.cos()))).tangent


def after_a_change_in_place(model, x):
    return torch.autograd.grad(model(x).relu_().square().sum(), [x, *model.parameters()])


def saved_contiguous(model, x):
    with torch.autograd.graph.saved_tensors_hooks(lambda y: y.detach().contiguous(), lambda y: y):
        loss = model(x).sin().sum()
    return torch.autograd.grad(loss, [x, *model.parameters()])


def under_autocast(model, x):
    with torch.autocast("cpu"):
        return model(x).float() / 1000


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "work", [penalty, tangent, after_a_change_in_place, saved_contiguous, under_autocast]
)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("small", [0, 2**17], ids=["ours", "contiguous"])
def test_it_agrees_with_torchs(work, training, small, monkeypatch):
    monkeypatch.setattr(normalization, "_SMALL", small)
    model = roughened(rv.Sequential("b 3 9 9", L.Conv(16, 3), L.BatchNorm())).train(training)
    twin = nn.Sequential(nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)).train(training)
    twin.load_state_dict(dict(zip(twin.state_dict(), model.state_dict().values(), strict=True)))
    x = torch.randn(5, 3, 9, 9, requires_grad=True)
    assert_close(work(model, x), work(twin, x), atol=1e-3, rtol=1e-3)
    assert_close([*model.buffers()], [*twin.buffers()], atol=1e-3, rtol=1e-3)
