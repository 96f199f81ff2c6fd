import torch
from torch.nn import functional as T

from ranvier import layers as L

from . import Case

CASES = [
    Case(
        lambda: L.Pad([(1, 2), 3], value=0.5),
        "b c h w",
        lambda m, x: T.pad(x, (3, 3, 1, 2), value=0.5),
        "b c t",
    ),
    Case(
        lambda: L.Pad([(2, 1)], mode="reflect", channels="last"),
        "b t 3",
        lambda m, x: torch.cat([x[:, [2, 1]], x, x[:, [-2]]], 1),
        "b 2 3",
    ),
    Case(
        lambda: L.Resize(scale=2),
        "b c h w",
        lambda m, x: x.repeat_interleave(2, 2).repeat_interleave(2, 3),
        "b 3",
    ),
    Case(
        lambda: L.Resize((4, 5), mode="linear", align_corners=True, channels="last"),
        "b h w 3",
        lambda m, x: T.interpolate(
            x.movedim(-1, 1), (4, 5), mode="bilinear", align_corners=True
        ).movedim(1, -1),
        "b t 3",
    ),
    Case(
        lambda: L.Resize(scale=1 / 3, mode="linear"),
        "b c t",
        lambda m, x: T.interpolate(x, x.shape[-1] // 3, mode="linear"),
        "b 3 2",
    ),
]
