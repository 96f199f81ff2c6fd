"""Batch norm is exact in any layout, and torch's tools take it for one of their own."""

import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import ranvier as rv
from ranvier import functional as F, layers as L


def test_channels_last_is_exact_on_a_flat_image():
    x = 0.3 + 0.1 * (torch.rand(16, 100, 100, 4) < 0.01)
    exact = nn.functional.batch_norm(x.movedim(-1, 1).double(), None, None, training=True)
    y = F.batch_norm(x, None, None, training=True, channels="last")
    assert_close(y.movedim(-1, 1).double(), exact, atol=1e-4, rtol=0)


@pytest.mark.parametrize("channels", ["first", "last"])
def test_update_bn_averages_the_batches(channels):
    model = rv.Sequential("b 3 3", L.BatchNorm(channels=channels, name="norm"))
    batches = 3 * torch.randn(5, 4, 3, 3) - 2
    model(batches[0] + 10)
    torch.optim.swa_utils.update_bn(list(batches), model)
    others = (1, 3) if channels == "first" else (1, 2)
    assert_close(model.norm.running_mean, batches.mean(others).mean(0))
    assert_close(model.norm.running_var, batches.var(others).mean(0))
    assert model.norm.momentum == 0.1


@pytest.mark.parametrize("channels", ["first", "last", 2])
@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize(
    "hold", [rv.Sequential, lambda shape, norm: rv.build(nn.Sequential(norm), shape)]
)
def test_a_synchronized_one_normalizes_the_same_axis(channels, affine, hold):
    model = hold("b 3 3 3", L.BatchNorm(channels=channels, affine=affine))
    x = torch.randn(6, 3, 3, 3) + torch.randn(3, 3, 3)
    model(x)
    expected = model.eval()(x)
    converted = pickle.loads(pickle.dumps(nn.SyncBatchNorm.convert_sync_batchnorm(model)))
    assert [type(child) for child in converted.children()] == [nn.SyncBatchNorm]
    assert_close(converted(x), expected)


def test_initialize_uses_the_layers_own_initializer():
    model = rv.Sequential("b 3", L.BatchNorm(weight_init="zeros", name="norm"), device="meta")
    assert not rv.initialize(model).norm.weight.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("spread", [1.0, 1e-6])
def test_the_plain_average_compiles_without_reading_its_count(dtype, spread):
    rv.Sequential("batch 3", layer := L.BatchNorm(momentum=None)).to(dtype)
    oracle = nn.BatchNorm1d(3, momentum=None, dtype=dtype)
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    for x in spread * (torch.randn(4, 5, 3, dtype=dtype) + 3):
        assert_close(compiled(x), oracle(x))
        assert_close(layer.state_dict(), oracle.state_dict(), rtol=1e-5, atol=0)
