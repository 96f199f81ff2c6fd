"""Each kind of data gives the same batches, and every sample once an epoch."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, pad_sequence, unpack_sequence
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)

import ranvier as rv
from ranvier.training.data.batches import mover
from ranvier.training.data.formats import as_source
from ranvier.training.data.sources import Reader
from tests.training.common import assert_same_weights, classifier, points, train, train_by_hand

X, Y = points()
WIDE = X.double().numpy()


class Rows(Dataset):
    def __init__(self, rows):
        self.rows = list(rows)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


class Flow(IterableDataset):
    def __init__(self, inputs=X):
        self.inputs = inputs

    def __iter__(self):
        return zip(self.inputs, Y, strict=True)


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
    "Dataset of arrays": Rows(zip(WIDE, Y.numpy(), strict=True)),
    "DataLoader of arrays": DataLoader(Rows(zip(WIDE, Y, strict=True)), 5),
    "IterableDataset": Flow(),
    "IterableDataset of arrays": Flow(WIDE),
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


@pytest.mark.parametrize("kind", KINDS)
def test_the_default_device_does_not_matter(kind):
    size = {} if kind in ("iterable", "DataLoader of batches") else {"batch_size": 11}
    size = {} if isinstance(KINDS[kind], DataLoader) else size
    options = {"validation": (X, Y), "metrics": {"one": lambda y, t: 1.0}, **size}
    x = rv.Input("batch 4", name="input")
    model, twin = (rv.Model(x, rv.layers.Dense(3)(x), seed=0) for _ in range(2))
    with torch.device("meta"):
        history = train(model, KINDS[kind], **options)
    assert dict(history) == dict(train(twin, KINDS[kind], **options))
    assert_same_weights(model, twin, exactly=True)


def test_only_numbers_that_are_not_tensors_yet_become_float32():
    samples = [((np.ones(2), np.float64(1), 1.0, torch.ones(2).double()), 1)] * 2
    dtypes = [x.dtype for x in read(Rows(samples))[0].inputs]
    assert dtypes == [torch.float32] * 3 + [torch.float64]
    assert read(DataLoader([(WIDE, Y)], batch_size=None))[0].inputs.dtype is torch.float32
    assert rv.predict(classifier().double(), Rows(WIDE)).dtype is torch.float64


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.uint64])
def test_unsigned_integers_are_batched(dtype):
    for ids in (Y.to(dtype), Y[:, None].to(dtype)):
        for data in (ids, ids.numpy(), DataLoader(TensorDataset(ids), 5)):
            assert rv.predict(nn.Identity(), data, batch_size=5).tolist() == ids.tolist()


@pytest.mark.parametrize(("device", "expected"), [("cuda", True), ("mps", False), ("xpu", False)])
def test_only_copies_to_cuda_do_not_block(device, expected):
    class Spy(torch.Tensor):
        def to(self, device, non_blocking):
            return non_blocking

    assert mover(torch.device(device), torch.float32)(X.as_subclass(Spy)) is expected


def test_samples_that_a_collate_function_drops_count_for_nothing():
    loader = DataLoader(
        Rows(zip(X, Y, strict=True)),
        4,
        collate_fn=lambda rows: default_collate([rows[0], *(r for r in rows[1:] if r[1] != 1)]),
    )
    x, y = map(torch.cat, zip(*loader, strict=True))
    model, loss = classifier(), lambda y, t: nn.functional.cross_entropy(y, t)
    assert rv.evaluate(model, loader, loss=loss)["loss"] == pytest.approx(loss(model(x), y).item())
    torch.testing.assert_close(rv.predict(model, loader), model(x))
    train(model, loader, loss=loss, accumulate=6)
    assert_same_weights(model, train_by_hand(classifier(), (x, y), batch_size=len(y)))


SEQUENCES = [(X[i : i + length], Y[i]) for i, length in enumerate([2, 4, 1, 3, 7, 6, 9])]


def packed(rows):
    inputs, targets = zip(*rows, strict=True)
    return pack_sequence(inputs, enforce_sorted=False), torch.stack(targets)


@pytest.mark.parametrize(
    "collate",
    [
        packed,
        lambda rows: (pad_sequence([x for x, _ in rows]),) * 2,
        lambda rows: (torch.cat([x for x, _ in rows]), torch.stack([y for _, y in rows])),
        lambda rows: (["text"] * len(rows), None),
    ],
)
def test_a_batch_that_is_not_batch_first_counts_its_samples(collate):
    loader = DataLoader(SEQUENCES, 5, collate_fn=collate)
    assert [batch.samples for batch in read(loader)] == [5, 2]


@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: (x,), lambda x: {"sequences": x}])
def test_a_packed_sequence_is_one_input(wrap):
    class Last(nn.GRU):
        def forward(self, sequences):
            return super().forward(sequences)[1][0]

    model, (x, y) = Last(4, 3), packed(SEQUENCES)
    halves = packed(SEQUENCES[:5]), packed(SEQUENCES[5:])
    loader = DataLoader([(wrap(x), y) for x, y in halves], batch_size=None)
    torch.testing.assert_close(rv.predict(model, loader), model(x))
    torch.testing.assert_close(rv.predict(model, iter([x])), model(x))
    expected = nn.functional.cross_entropy(model(x), y).item()
    assert train(model, loader, accumulate=2)["loss"] == [pytest.approx(expected)]
    with pytest.raises(TypeError, match="pack each batch"):
        train(model, (x, y))


def test_processes_split_packed_sequences_and_lists_of_texts():
    x, y = packed(SEQUENCES)
    loader = DataLoader([({"x": x, "names": list("abcdefg")}, y)], batch_size=None)
    (batch,) = read(loader, rank=1, size=3)
    assert (batch.samples, batch.inputs["names"]) == (2, ["b", "e"])
    expected = [sequence for sequence, _ in SEQUENCES[1::3]]
    torch.testing.assert_close(unpack_sequence(batch.inputs["x"]), expected)
