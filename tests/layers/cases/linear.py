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
]
