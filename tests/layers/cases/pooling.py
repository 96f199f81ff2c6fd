import math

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


def cells(x, count, axis, reduce=torch.sum):
    """Reduce each of `count` stretches that cover an axis, rounded outwards."""
    size = x.shape[axis]
    bounds = [(i * size // count, math.ceil((i + 1) * size / count)) for i in range(count)]
    return torch.stack([reduce(x.narrow(axis, a, b - a), axis) for a, b in bounds], axis)


def blurred(x, taps, axis):
    """At every second position of an axis, with indices mirrored at its ends."""
    last = x.shape[axis] - 1
    starts = torch.arange(0, last + 1, 2) - (len(taps) - 1) // 2
    picks = [
        x.index_select(axis, last - (last - (starts + i).abs()).abs()) for i in range(len(taps))
    ]
    return sum(tap * pick for tap, pick in zip(taps, picks, strict=True)) / sum(taps)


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
    Case(lambda: L.LpPool(2), "b c h w", lambda m, x: T.lp_pool2d(x, 2, 2), "b 3 1 1"),
    Case(
        lambda: L.LpPool(3, p=3, stride=2, padding="same", channels="last"),
        "b t 3",
        lambda m, x: windows(x.mT, 3, 2, 0).norm(3, -1).mT,
        "b 3",
    ),
    Case(
        L.BlurPool,
        "b c h w",
        lambda m, x: blurred(blurred(x, [1, 2, 1], 2), [1, 2, 1], 3),
        "b 3 1 w",
    ),
    Case(
        lambda: L.BlurPool(4, channels="last"),
        "b t 2",
        lambda m, x: blurred(x, [1, 3, 3, 1], 1),
        "b 2 2",
    ),
    Case(
        lambda: L.AdaptiveMaxPool(3),
        "b c h w",
        lambda m, x: cells(cells(x, 3, 2, torch.amax), 3, 3, torch.amax),
        "b 3",
    ),
    Case(
        lambda: L.AdaptiveAvgPool(4, channels="last"),
        "b t 3",
        lambda m, x: cells(x, 4, 1, torch.mean),
        "b 0 3",
    ),
    Case(
        lambda: L.AdaptiveLpPool((4, 1, 5), p=3),
        "b 2 d h w",
        lambda m, x: cells(cells(cells(x.abs() ** 3, 4, 2), 1, 3), 5, 4) ** (1 / 3),
        "b 2 h w",
    ),
    Case(L.GlobalMaxPool, "b c h w", lambda m, x: x.amax((2, 3)), "b 3"),
    Case(lambda: L.GlobalMaxPool(channels="last"), "b t 3", lambda m, x: x.amax(1), "b 0 3"),
    Case(
        lambda: L.GlobalLpPool(p=1.5, keepdim=True),
        "b c t",
        lambda m, x: x.norm(1.5, -1, keepdim=True),
        "b 3",
    ),
]
