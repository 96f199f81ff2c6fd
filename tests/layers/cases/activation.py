import torch

from ranvier import layers as L

from . import Case

CASES = [
    Case(
        lambda: L.Activation("leaky_relu", negative_slope=0.2),
        "b d",
        lambda m, x: torch.where(x > 0, x, 0.2 * x),
        "b d: bool",
    ),
    Case(
        lambda: L.Activation("softmax", dim=1),
        "b 3 t",
        lambda m, x: x.exp() / x.exp().sum(1, keepdim=True),
        "b 1 t",
    ),
    Case(L.PReLU, "b d", lambda m, x: torch.where(x > 0, x, m.weight * x), "b d: int64"),
    Case(
        lambda: L.PReLU(channels="last"),
        "b t 3",
        lambda m, x: torch.where(x > 0, x, m.weight * x),
        "b t 4",
    ),
]
