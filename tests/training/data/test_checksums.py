"""Data in memory is told from other data by its values, however they are laid out."""

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, TensorDataset

from ranvier.training.data import checksums
from ranvier.training.data.formats import as_source
from ranvier.training.data.sources import Reader
from tests.training.common import points
from tests.training.data.test_data import Batches, Flow, Rows

X, Y = points()


def checksum(data, **reader):
    return as_source(data, Reader(torch.device("cpu"), torch.float32, **reader), 32).checksum


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x, y: (x, y),
        lambda x, y: ({"a": x.bfloat16(), "b": x > 0}, y.numpy()),
        lambda x, y: (x.to_sparse(), y),
        TensorDataset,
        lambda x, y: DataLoader(TensorDataset(x, y), 5),
        lambda x, y: Subset(ConcatDataset([TensorDataset(x, y)] * 2), range(30)),
        lambda x, y: DataLoader(list(zip(x.numpy(), y.tolist(), strict=True)), 5),
        lambda x, y: DataLoader([(x, y)], batch_size=None),
    ],
)
def test_one_changed_value_changes_the_checksum(wrap, monkeypatch):
    monkeypatch.setattr(checksums, "_CHUNK", 10)
    x, y = X.clone(), Y.clone()
    assert checksum(wrap(x, y), rank=1, size=2, seed=3) == checksum(wrap(X, Y))
    x[-1, -1] += 1
    y[11] += 1
    assert len({checksum(wrap(*pair)) for pair in [(X, Y), (x, Y), (X, y)]}) == 3


def test_another_split_of_one_dataset_has_another_checksum():
    whole = TensorDataset(X, Y)
    assert checksum(Subset(whole, [0, 1, 2])) != checksum(Subset(whole, [0, 1, 3]))


def test_strides_and_byte_order_do_not_count():
    expected = checksum((X, Y))
    assert checksum((X.T.contiguous().T, Y.repeat_interleave(2)[::2])) == expected
    assert checksum((np.asfortranarray(X.numpy()), Y.numpy().astype(">i8"))) == expected
    lazy = torch.complex(X, X).conj()
    assert checksum((lazy, None)) == checksum((torch.complex(X, -X), None))


@pytest.mark.parametrize("data", [Rows([(X[0], Y[0])]), Subset(Rows([X]), [0]), Flow(), Batches()])
def test_data_that_is_loaded_on_demand_has_none(data):
    assert checksum(data) is None
