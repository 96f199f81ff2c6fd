import torch

from ranvier import layers as L

from . import Case

CASES = [
    Case(lambda: L.Dense(5), "b t 4", lambda m, x: x @ m.weight.T + m.bias, "b t 3"),
    Case(
        lambda: L.Dense(3, bias=False, activation="tanh"),
        "b 4",
        lambda m, x: torch.einsum("bi,oi->bo", x, m.weight).tanh(),
        "b 4: int64",
    ),
    Case(lambda: L.Embedding(3, 4), "b t: int64", lambda m, x: m.weight[x], "b t"),
    Case(
        lambda: L.Wrap(torch.nn.Linear(4, 2)),
        "b t 4",
        lambda m, x: x @ m.module.weight.T + m.module.bias,
        "b t 3",
    ),
    Case(
        lambda: L.Bilinear(2, activation="tanh"),
        ("b t 3", "b t 4"),
        lambda m, x, y: (torch.einsum("bti,oij,btj->bto", x, m.weight, y) + m.bias).tanh(),
        ("b t 3", "b 1 4"),
    ),
    Case(L.Bias, "b t 3", lambda m, x: x + m.bias, "b t 1"),
    Case(lambda: L.Bias(dim=1), "b 3 h w", lambda m, x: x + m.bias[:, None, None], "b 4 h w"),
    Case(
        lambda: L.Parameter((2, 3)),
        "b t: int64",
        lambda m, x: torch.stack([m.weight] * len(x)),
        ("",),
    ),
    Case(
        lambda: L.TiedHead(L.Embedding(5, 4), bias=True),
        "b t 4",
        lambda m, x: x @ m.weight.T + m.bias,
        "b t 5",
    ),
]
