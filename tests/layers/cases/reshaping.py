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
    Case(
        lambda: L.Permute((0, -1, 1, 2)),
        "b h w 3",
        lambda m, x: torch.einsum("bhwc->bchw", x),
        "b h 3",
    ),
    Case(
        lambda: L.Rearrange("b (c p q) h w -> b c (h p) (w q)", p=2, q=2),
        "b 8 h w",
        lambda m, x: torch.pixel_shuffle(x, 2),
        "b 6 h w",
    ),
    Case(
        lambda: L.Rearrange("b 1 ... (n two) -> b two (...) n ()", two=2),
        "b 1 h w n",
        lambda m, x: x.flatten(1, 3).unflatten(-1, (-1, 2)).movedim(-1, 1)[..., None],
        "b 2 h w n",
    ),
    Case(lambda: L.Squeeze((1, -1)), "b 1 t 1", lambda m, x: x[:, 0, :, 0], "b 2 t 1"),
    Case(
        lambda: L.Split(3, -1), "b t 6", lambda m, x: (x[..., :2], x[..., 2:4], x[..., 4:]), "b t 7"
    ),
    Case(lambda: L.Split([1, 3], 1), "b 4 t", lambda m, x: (x[:, :1], x[:, 1:]), "b 5 t"),
    Case(lambda: L.Stack(-1), (["b t", "b t"],), lambda m, xs: torch.dstack(xs), (["b t", "b 2"],)),
]
