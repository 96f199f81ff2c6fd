"""A model with the user's own layers loads as it was saved, or is not saved."""

import functools
import logging
import random
import threading
from collections import deque
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L
from tests.models.common import assert_same, reloaded, vectors

# Each makes an attribute from a number.
HOLDERS = {
    "number": lambda n: n,
    "text": str,
    "list": lambda n: [0, (n, float("nan"))],
    "dict": lambda n: {"a": {"b": n}},
    "proxy": lambda n: MappingProxyType({"a": n}),
    "set": lambda n: {n, "a"},
    "deque": lambda n: deque([n]),
    "object": lambda n: SimpleNamespace(n=n, lock=threading.Lock(), log=logging.getLogger("a")),
    "array": lambda n: np.full(3, n),
    "tensor": lambda n: torch.tensor([n, torch.nan]),
    "sparse": lambda n: (n * torch.eye(2)).to_sparse(),
    "dtype": lambda n: torch.float32 if n == 1 else torch.float64,
    "function": lambda n: torch.sin if n == 1 else torch.cos,
    "lambda": lambda n: (lambda x: x) if n == 1 else (lambda x: -x),
    "closure": lambda n: lambda x: n * x,
    "partial": lambda n: functools.partial(torch.mul, other=n),
    "generator": lambda n: torch.Generator().manual_seed(n),
    "module": nn.LeakyReLU,
    "hidden module": lambda n: [nn.LeakyReLU(n)],
}


class Holder(rv.Layer):
    power = 1

    def __init__(self, config):
        super().__init__()
        self._held = HOLDERS[config["kind"]](config["n"])

    def forward(self, x):
        return x**self.power


@pytest.mark.parametrize("kind", HOLDERS)
def test_an_attribute_is_compared_by_its_content(kind, tmp_path):
    config = {"kind": kind, "n": 1}
    model = rv.Sequential("batch 4", Holder(config))
    rv.save(model, tmp_path / "file")
    config["n"] = 2
    with pytest.raises(ValueError, match=r"holder_0._held\S* was changed"):
        rv.save(model, tmp_path / "file")


@pytest.mark.parametrize("name", ["power", "set_by_forward", "zero_init"])
def test_an_attribute_that_no_constructor_sets_is_refused(name, tmp_path):
    model = rv.Sequential("batch 4", Holder({"kind": "number", "n": 1}))
    setattr(model.holder_0, name, 3)
    with pytest.raises(ValueError, match=f"{name} was changed: it is 3"):
        rv.save(model, tmp_path / "file")


def test_a_label_on_a_built_in_layer_is_left_behind(tmp_path):
    model, x = rv.Sequential("batch 4", L.Dense(2)), vectors()
    model.class_names = model.dense_0.class_names = ["cat", "dog"]
    assert_same(reloaded(model, tmp_path)(x), model(x))


DRAWS = {
    "torch": lambda: float(torch.randint(2, ())),
    "numpy": lambda: float(np.random.randint(2)),
    "python": lambda: float(random.randrange(2)),
}


class Coin(rv.Layer):
    def __init__(self, source, buffer):
        super().__init__()
        if buffer:
            self.register_buffer("side", torch.tensor(DRAWS[source]()), persistent=False)
        else:
            self.side = DRAWS[source]()

    def forward(self, x):
        return x + self.side


@pytest.mark.parametrize("buffer", [False, True])
@pytest.mark.parametrize("source", DRAWS)
def test_a_draw_that_matches_by_chance_when_saving_matches_when_loading(source, buffer, tmp_path):
    random.seed(0), np.random.seed(0)
    x, refused = vectors(), 0
    for _ in range(12):
        model = rv.Sequential("batch 4", Coin(source, buffer))
        try:
            rv.save(model, tmp_path / "file")
        except ValueError:
            refused += 1
            continue
        DRAWS[source]()
        assert_same(rv.load(tmp_path / "file", classes=[Coin])(x), model(x))
    assert 0 < refused < 12


class Block(rv.Layer):
    """Much that is ordinary, and that two instances hold in different objects."""

    def __init__(self):
        super().__init__()
        self.rnn, self.norm = nn.LSTM(4, 4), nn.BatchNorm1d(4).eval()
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0)
        self.linear = nn.Sequential(
            nn.utils.spectral_norm(nn.Linear(4, 4)),
            nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
        )
        self.gain = nn.Parameter(torch.randn(4), requires_grad=False)
        self.register_buffer("table", torch.arange(4.0).exp(), persistent=False)
        self.parts, self.finish = [self.rnn, self.gain], self.scale
        self.twice = lambda x: self.finish(self.finish(x))

    def output_shape(self, x):
        return x.shape

    def scale(self, x):
        return x * self.gain / self.table

    def forward(self, x):
        return self.twice(self.linear(self.encoder(self.norm(self.rnn(x)[0]))))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_ordinary_state_comes_back_after_use(dtype, tmp_path):
    model, x = rv.Sequential("batch 4", Block()).to(dtype), vectors().to(dtype)
    rv.unfreeze(model).train()(x).sum().backward()
    loaded = reloaded(model, tmp_path, classes=[Block])
    assert loaded.block_0.gain.requires_grad and loaded.block_0.norm.training
    assert_same(loaded(x), model(x))


def test_a_buffer_that_is_not_persistent_and_was_changed_is_refused(tmp_path):
    model = rv.Sequential("batch 4", Block())
    model.block_0.table[0] = 5
    with pytest.raises(ValueError, match="block_0.table was changed"):
        rv.save(model, tmp_path / "file")


def test_a_layer_that_holds_weights_outside_its_children_is_refused(tmp_path, monkeypatch):
    monkeypatch.setitem(HOLDERS, "weights", lambda n: [nn.Linear(n, n)])
    with pytest.raises(ValueError, match="_held was changed"):
        rv.save(rv.Sequential("batch 4", Holder({"kind": "weights", "n": 2})), tmp_path / "file")
