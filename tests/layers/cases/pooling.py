import torch
from torch.nn import functional as T

from ranvier import layers as L

from . import Case
from .convolution import pad_same


def windows(x, kernel, stride, fill):
    """Every "same" window, flattened on a last axis."""
    rank = x.ndim - 2
    x = pad_same(x, kernel, stride, fill)
    for axis in range(2, 2 + rank):
        x = x.unfold(axis, kernel, stride)
    return x.flatten(-rank)


CASES = [
    Case(lambda: L.MaxPool(2), "b c h w", lambda m, x: T.max_pool2d(x, 2), "b 3 1 1"),
    Case(
        lambda: L.MaxPool(3, stride=2, padding="same"),
        "b 2 d h w",
        lambda m, x: windows(x, 3, 2, -torch.inf).amax(-1),
        "b 3",
    ),
    Case(
        lambda: L.MaxPool(2, stride=1, padding=1, dilation=2, channels="last"),
        "b t+2 3",
        lambda m, x: T.max_pool1d(x.mT, 2, 1, 1, 2).mT,
        "b 3",
    ),
    Case(
        lambda: L.AvgPool(3, stride=2, padding=1),
        "b c h w",
        lambda m, x: T.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        "b 3 h w: int64",
    ),
    Case(
        lambda: L.AvgPool(3, stride=2, padding="same"),
        "b 2 d h w",
        lambda m, x: windows(x, 3, 2, torch.nan).nanmean(-1),
        "b 3",
    ),
    Case(
        lambda: L.AvgPool(2, padding="same", channels="last"),
        "b t 3",
        lambda m, x: windows(x.mT, 2, 2, torch.nan).nanmean(-1).mT,
        "b 3",
    ),
    Case(L.GlobalAvgPool, "b c h w", lambda m, x: T.adaptive_avg_pool2d(x, 1)[..., 0, 0], "b 3"),
    Case(
        lambda: L.GlobalAvgPool(keepdim=True, channels="last"),
        "b t 3",
        lambda m, x: T.adaptive_avg_pool1d(x.mT, 1).mT,
        "b 0 3",
    ),
]
