import torch
from torch.nn import functional as T

from ranvier import layers as L

from . import Case


def affine(layer, x):
    return x @ layer.weight.T + layer.bias


def residual(m, x):
    update = T.conv2d(x, m[0].weight, m[0].bias, 2, 1).tanh()
    return (update + T.conv2d(x, m.shortcut.weight, m.shortcut.bias, 2)).relu()


CASES = [
    Case(
        L.Add,
        (["b t 3", "1 t 3", "b 1 1"],),
        lambda m, xs: xs[0] + xs[1] + xs[2],
        (["b 3", "b 4"],),
    ),
    Case(L.Subtract, (["b t", "b t"],), lambda m, xs: xs[0] - xs[1], (["b t", "b t", "b t"],)),
    Case(L.Multiply, (["b c h w", "b c 1 1"],), lambda m, xs: xs[0] * xs[1], (["b 2", "b 3"],)),
    Case(lambda: L.Lambda(torch.sin), "b t", lambda m, x: x.sin(), None),
    Case(
        lambda: L.Chain(L.Dense(3), torch.sin, L.Dense(2, name="out")),
        "b t 4",
        lambda m, x: affine(m.out, affine(m[0], x).sin()),
        "b t 3",
    ),
    Case(lambda: L.Residual(L.Dense(4)), "b t 4", lambda m, x: x + affine(m[0], x), "b t 3"),
    Case(
        lambda: L.Residual(
            L.Conv(4, 3, stride=2, padding=1),
            L.Activation("tanh"),
            shortcut=L.Conv(4, 1, stride=2),
            activation="relu",
        ),
        "b 2 h w",
        residual,
        "b 3 h w",
    ),
    Case(
        lambda: L.Parallel(L.Dense(2), L.Chain()), "b 4", lambda m, x: (affine(m[0], x), x), "b 3"
    ),
    Case(
        lambda: L.Cond(L.Dense(4), L.Chain()),
        (": bool", "b 4"),
        lambda m, p, x: torch.where(p, affine(m.if_true, x), x),
        ("b: bool", "b 4"),
    ),
]
