"""Small problems, and the hand-written loop that `fit` is compared with."""

import functools

import torch
from torch import nn

import ranvier as rv

quiet_fit = functools.partial(rv.fit, progress=False)


def classifier(*middle):
    """The same weights every time."""
    model = nn.Sequential(nn.Linear(4, 8), *middle, nn.Tanh(), nn.Linear(8, 3))
    torch.manual_seed(1)
    for layer in model:
        if isinstance(layer, nn.Linear):
            layer.reset_parameters()
    return model


def points(samples=23):
    generator = torch.Generator().manual_seed(samples)
    x = torch.randn(samples, 4, generator=generator)
    return x, x[:, :3].argmax(1)


def train(model, data=None, **options):
    """`fit` with plain SGD, under which a wrongly scaled gradient shows in the weights."""
    defaults = {"loss": "cross_entropy", "optimizer": rv.optimizers.sgd(0.1), "seed": 0}
    return quiet_fit(model, points() if data is None else data, **defaults | options)


def train_by_hand(model, data, loss=nn.functional.cross_entropy, *, batch_size, epochs=1):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(epochs):
        for x, y in zip(*(half.split(batch_size) for half in data), strict=True):
            optimizer.zero_grad()
            loss(model(x), y).backward()
            optimizer.step()
    return model


def assert_same_weights(model, other, *, exactly=False):
    tolerance = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-5, "atol": 1e-6}
    torch.testing.assert_close(model.state_dict(), other.state_dict(), **tolerance)


class Hook(rv.training.Callback):
    """A callback made of the functions that it is given."""

    def __init__(self, **hooks):
        vars(self).update(hooks)
