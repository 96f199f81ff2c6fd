import torch

from ranvier import layers as L

from . import Case

CASES = [
    Case(L.Flatten, "b 2 h w", lambda m, x: torch.stack([row.ravel() for row in x]), "b"),
    Case(lambda: L.Reshape((-1, 2)), "b n 3", lambda m, x: x.view(len(x), -1, 2), "b 3"),
    Case(
        lambda: L.Concatenate(-1),
        (["b t 2", "b t n"],),
        lambda m, xs: torch.dstack(xs),
        (["b 2 2", "b 3 2"],),
    ),
]
