"""An initializer does what its name says for each gate, group and padding of a layer."""

import pytest
import torch
from torch.testing import assert_close

import ranvier as rv
from ranvier import layers as L


@pytest.mark.parametrize("kind", [L.RNN, L.GRU, L.LSTM])
def test_each_gate_has_its_own_recurrent_matrix(kind):
    identity = rv.build(kind(3, recurrent_init="identity"), "b t 2").weight_hh_l0.view(-1, 3, 3)
    assert_close(identity, torch.eye(3).expand_as(identity))
    gates = rv.build(kind(3), "b t 2", seed=0).weight_hh_l0.view(-1, 3, 3)
    assert_close(gates @ gates.mT, identity)
    assert len(gates.unique(dim=0)) == len(gates)


@pytest.mark.parametrize("kind", [L.Conv, L.ConvTranspose])
@pytest.mark.parametrize("padding", ["same", "causal"])
@pytest.mark.parametrize("kernel", [1, 2, 3, (4, 5)])
def test_an_identity_convolution_keeps_its_input(kind, padding, kernel):
    layer = kind(4, kernel, padding=padding, groups=2, weight_init="identity")
    x = torch.randn(2, 4, 7, 7)
    assert_close(rv.Sequential("b 4 7 7", layer, seed=0)(x), x)


@pytest.mark.parametrize("kind", [L.Conv, L.ConvTranspose])
@pytest.mark.parametrize(("filters", "groups"), [(8, 1), (8, 2), (8, 8), (24, 4)])
def test_an_orthogonal_convolution_keeps_the_norm(kind, filters, groups):
    layer, x = kind(filters, 1, groups=groups, weight_init="orthogonal"), torch.randn(2, 8, 5)
    assert_close(rv.Sequential("b 8 5", layer)(x).norm(dim=1), x.norm(dim=1))
