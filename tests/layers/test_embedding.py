"""An embedding's padding row."""

import pickle

import pytest
import torch
from torch.testing import assert_close

import ranvier as rv
from ranvier import layers as L


def table(**options):
    return rv.Sequential("batch seq: int64", L.Embedding(5, 3, name="words", **options), seed=0)


@pytest.mark.parametrize("row", [0, 4, -2])
def test_the_padding_row_starts_at_zero_and_learns_nothing_as_in_torch(row):
    model, peer = table(padding_idx=row), torch.nn.Embedding(5, 3, padding_idx=row)
    expected = table().words.weight.detach().clone()
    expected[row] = 0
    assert_close(model.words.weight, expected)
    for module in (model, peer):
        module(torch.arange(5)[None]).sum().backward()
    assert_close(model.words.weight.grad, peer.weight.grad)


def test_the_padding_row_survives_saving_and_redrawing(tmp_path):
    model = table(padding_idx=1)
    rv.save(model, tmp_path / "model.safetensors")
    for copy in (rv.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        rv.initialize(copy, seed=1)
        assert copy.words.weight.any(1).tolist() == [True, False, True, True, True]


@pytest.mark.parametrize("row", [5, -6])
def test_a_padding_row_outside_the_table_is_refused(row):
    with pytest.raises(ValueError, match="padding_idx"):
        L.Embedding(5, 3, padding_idx=row)
