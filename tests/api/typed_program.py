"""Input for mypy and pyright. Each must find an error on just the lines that are marked wrong."""

from typing import Annotated, Any, Literal, assert_type

import torch
from torch import Tensor, nn

import ranvier as rv
from ranvier import functional as F, initializers, layers as L, optimizers
from ranvier.typing import ActivationName, InitializerLike, LossName

Pair = tuple[Tensor, Tensor]


class Scale(rv.Layer):
    def __init__(self, init: InitializerLike = "ones") -> None:
        super().__init__()
        self.init: InitializerLike = init

    def declare(self, x: Tensor, *, shift: float = 0.0) -> None:
        self.gain = rv.Weight(x.shape[-1:], self.init)
        self.mix = L.Dense(x.shape[-1])

    @rv.checked
    def forward(self, x: Annotated[Tensor, rv.Shape("... d")], *, shift: float = 0.0) -> Tensor:
        return torch.addcmul(self.mix(x) * self.gain, x, self.gain) + shift


class Untyped(rv.Layer):
    def forward(self, x, times=1):
        return x * times


def block(x: rv.Symbol, activation: ActivationName) -> rv.Symbol:
    return L.Dense(8, activation=activation, weight_init=initializers.he_normal)(x)


def symbols_are_tensors() -> None:
    x = start = rv.Input("batch seq 8")
    x = block(x, "gelu_tanh")
    x = torch.cat([F.relu(x), nn.functional.gelu(x)], -1).transpose(1, 2).mT[..., :8]
    x = L.Add()([x, 2 * Scale()(x, shift=1.0), Untyped()(x, times=2)])
    rv.assert_shapes(x=(x, "b t d"), sizes=rv.assert_shape(x, start))
    model = rv.Model(start, L.Dense(2, name="head")(x))
    print(model.head.weight.shape, rv.Sequential(start, Scale(), L.GRU(2), nn.ReLU(), torch.sin))


def calls_have_types(x: Tensor, flag: bool) -> None:
    assert_type(L.Dense(8)(x), Tensor)
    assert_type(Scale()(x), Tensor)
    assert_type(L.Split(2, 1)(x), tuple[Tensor, ...])
    assert_type(L.LSTMCell(8)(x[:, 0]), Pair)
    assert_type(L.LSTM(8)(x), Tensor)
    assert_type(L.LSTM(8, return_state=True)(x), tuple[Tensor, Pair])
    assert_type(L.RNN(8, return_state=True)(x), tuple[Tensor, Tensor])
    assert_type(L.GRU(8, return_state=flag)(x), Any)
    assert_type(L.Bidirectional(L.GRU(8))(x), Tensor)
    recurrent: L.GRU[Literal[True]] = L.GRU(8, return_state=True)
    assert_type(L.Bidirectional(recurrent)(x), tuple[Tensor, Pair])


def attention_has_types(x: Tensor) -> None:
    attention = L.MultiHeadAttention(2)
    assert_type(attention(x), Tensor)
    y, cache = attention(x, cache=())
    assert_type(attention(y, cache=cache)[0], Tensor)
    block: L.TransformerBlock = L.TransformerBlock(attention, L.FeedForward(8))
    assert_type(L.TransformerBlock(attention, L.FeedForward(8))(x, mask=None), Tensor)
    assert_type(L.TransformerBlock(attention, L.FeedForward(8))(x, cache=cache)[0], Tensor)
    rv.Sequential(x, attention, block)


def a_block_passes_options_to_a_custom_attention(x: Tensor) -> None:
    L.TransformerBlock(Untyped(), L.FeedForward(8))(x, times=2)


def names_are_accepted(loss: LossName) -> None:
    model, data = rv.Sequential("batch 2", L.Dense(2)), (torch.eye(2), torch.arange(2))
    sgd = optimizers.partition({"all": optimizers.sgd(0.1)}, {"dense_0": "all"})
    print(sgd, rv.evaluate(model, data, loss=loss, metrics="accuracy"))
    rv.evaluate(model, data, loss=nn.CrossEntropyLoss(), metrics=["cross_entropy", F.accuracy])


def mistakes(model: rv.Model, data: Any) -> None:
    x, sgd = rv.Input("batch seq 8"), optimizers.sgd(0.1)
    L.Dense(8, activation="rleu")  # wrong
    L.Conv(8, 3, activation="rleu")  # wrong
    L.ConvTranspose(8, 3, activation="rleu")  # wrong
    L.FeedForward(8, activation="rleu")  # wrong
    L.Activation("rleu")  # wrong
    L.Dense(8, weight_init="he_nromal")  # wrong
    L.LSTM(8, recurrent_init="orthognal")  # wrong
    rv.Weight((8,), "oens")  # wrong
    rv.fit(model, data, loss="cross_entopy", optimizer=sgd)  # wrong
    rv.fit(model, data, loss={"digit": "cross_entopy"}, optimizer=sgd)  # wrong
    rv.evaluate(model, data, metrics=["acuracy"])  # wrong
    rv.evaluate(model, data, metrics="acuracy")  # wrong
    x.tranpose(1, 2)  # wrong
    L.Dense(8)(x).tranpose(1, 2)  # wrong
    L.LSTM(8)(x).tranpose(1, 2)  # wrong
    L.LSTM(8, return_state=True)(x).mean()  # wrong
    L.Dense(8, bais=False)  # wrong
    L.Dense(8)(x, training=True)  # wrong
    L.GRU(8)(x, maks=x)  # wrong
    L.MultiHeadAttention(2)(x, maks=x)  # wrong
    L.MultiHeadAttention(2)(x, maks=x, cache=())  # wrong
    L.TransformerBlock(L.MultiHeadAttention(2), L.FeedForward(8))(x, maks=x)  # wrong
    Scale()(x, shfit=1.0)  # wrong
    Untyped()(x, tiems=2)  # wrong
    L.Add()(x, x)  # wrong
    rv.Input("batch", dtpye="int")  # wrong
