"""Each kind of data gives the same batches, and every sample once an epoch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
)

import ranvier as rv
from ranvier.training.data import as_source
from ranvier.training.sources import Reader

from .common import assert_same_weights, classifier, points, train, train_by_hand

X, Y = points()


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = list(rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Flow(IterableDataset):
    def __iter__(self):
        return zip(X, Y, strict=True)


class Batches:
    def __iter__(self):
        return zip(X.split(5), Y.split(5), strict=True)


def read_only(array):
    array.flags.writeable = False
    return array


KINDS = {
    "tensors": (X, Y),
    "list of two": [X, Y],
    "arrays": (X.double().numpy(), Y.int().numpy()),
    "odd arrays": (read_only(X.flip(0).numpy()[::-1]), Y.numpy().astype(">i2")),
    "tuple inputs": ((X,), Y),
    "dict inputs": ({"input": X}, Y),
    "TensorDataset": TensorDataset(X, Y),
    "Dataset": Rows(zip(X, Y.tolist(), strict=True)),
    "IterableDataset": Flow(),
    "DataLoader": DataLoader(TensorDataset(X, Y), 5),
    "DataLoader of rows": DataLoader(Rows(zip(X, Y, strict=True)), 5),
    "DataLoader of batches": DataLoader(list(Batches()), batch_size=None),
    "iterable": Batches(),
}


def read(data, epoch=0, skip=0, *, shuffle=False, **reader):
    size = 32 if isinstance(data, Batches) or getattr(data, "batch_size", 5) is None else 5
    source = as_source(
        data, Reader(torch.device("cpu"), torch.float32, **reader), size, shuffle=shuffle
    )
    return list(source.batches(epoch, skip))


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_data_trains_alike(kind):
    model = classifier()
    size = {} if kind in ("iterable", "DataLoader of batches") else {"batch_size": 5}
    train(model, KINDS[kind], shuffle=False, epochs=2, **size)
    assert_same_weights(model, train_by_hand(classifier(), (X, Y), batch_size=5, epochs=2))


@pytest.mark.parametrize("kind", KINDS)
def test_processes_split_each_batch_and_count_each_sample_once(kind):
    ranks = [read(KINDS[kind], skip=1, rank=rank, size=4) for rank in range(4)]
    assert [batches[-1].samples for batches in ranks] == [1, 1, 1, 0]
    assert len(ranks[3][-1].targets) > 0
    for parts, expected in zip(zip(*ranks, strict=True), Y.split(5)[1:], strict=True):
        seen = [label for part in parts if part.samples for label in part.targets.tolist()]
        assert sorted(seen) == sorted(expected.tolist())


NUMBERS = TensorDataset(torch.arange(23), torch.arange(23))


@pytest.mark.parametrize(
    "data",
    [
        NUMBERS,
        Subset(NUMBERS, range(23)),
        DataLoader(NUMBERS, 5, shuffle=True),
        DataLoader(NUMBERS, 5, shuffle=True, generator=torch.Generator().manual_seed(3)),
        DataLoader(NUMBERS, 5, sampler=DistributedSampler(NUMBERS, 1, 0)),
    ],
)
def test_the_order_is_a_function_of_the_epoch(data):
    def order(epoch, skip=0):
        return torch.cat([batch.inputs for batch in read(data, epoch, skip, shuffle=True)]).tolist()

    first, second = order(0), order(1)
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second
    assert order(1, skip=2) == second[10:]


def test_skipped_and_foreign_samples_are_not_loaded():
    loaded = []

    class Spy(Rows):
        def __getitem__(self, index):
            loaded.append(index)
            return super().__getitem__(index)

    read(Spy(NUMBERS), skip=3, rank=1, size=2)
    assert loaded == [16, 18, 21]


class Sum(nn.Linear):
    def forward(self, a, b):
        return {"y": super().forward(a - 2 * b)}


@pytest.mark.parametrize(
    "data",
    [
        ((X, X / 4), None),
        ({"b": X / 4, "a": X.numpy()}, None),
        Rows(((x, x / 4), None) for x in X),
        Rows({"a": x, "b": x / 4} for x in X),
    ],
)
def test_several_inputs_and_no_targets(data):
    def loss(outputs, targets):
        assert targets is None
        return outputs["y"].square().mean()

    model = Sum(4, 2)
    expected = loss(model(X, X / 4), None).item()
    assert train(model, data, loss=loss)["loss"] == [pytest.approx(expected)]


def test_a_model_that_works_in_place_leaves_the_data_alone():
    x = X.clone()
    train(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(4, 3)), (x, Y), shuffle=False)
    assert torch.equal(x, X)


def test_a_float64_model_gets_float64_arrays():
    x = np.full((1, 4), 0.1)
    model = classifier().double()
    assert torch.equal(rv.predict(model, x), model(torch.from_numpy(x)))


@pytest.mark.parametrize(
    ("data", "error", "message"),
    [
        ((X, Y[:20]), rv.ShapeError, r"inputs \(23, 4\) holds 23 samples, but targets \(20,\)"),
        (({"a": X, "b": X[1:]}, Y), rv.ShapeError, r"inputs\['b'\] \(22, 4\) holds 22"),
        ((X, Y[0]), rv.ShapeError, "targets is a scalar"),
        ((X[:0], Y[:0]), ValueError, "no batches"),
        (Rows([]), ValueError, "no batches"),
        (DataLoader(NUMBERS, 32, drop_last=True), ValueError, "drop_last"),
        (X, TypeError, r"\(inputs, None\)"),
        ((X, X, Y), TypeError, r"\(\(a, b\), targets\)"),
        (TensorDataset(X, X, Y), ValueError, "this one has 3 items"),
        ([(X, Y), (X, Y)], TypeError, "batch_size=None"),
        ((X, Y.tolist()), TypeError, "torch.tensor"),
        ((X, np.array(["a"] * 23)), TypeError, "arrays of numbers"),
        (iter(Batches()), TypeError, "more than once"),
        (3, TypeError, "got int"),
    ],
)
def test_bad_data_is_refused(data, error, message):
    with pytest.raises(error, match=message):
        train(classifier(), data)


def test_a_batch_size_that_would_be_ignored_is_refused():
    loader = DataLoader(TensorDataset(X, Y), 5)
    with pytest.raises(ValueError, match="batch_size=8 has no effect on a DataLoader"):
        train(classifier(), loader, batch_size=8)
    assert "val_loss" in train(classifier(), validation=loader, batch_size=8)


def test_a_loader_that_is_already_split_is_refused():
    with pytest.raises(ValueError, match="DistributedSampler"):
        read(DataLoader(NUMBERS, 5, sampler=DistributedSampler(NUMBERS, 2, 0)), size=2)
