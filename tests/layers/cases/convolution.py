import torch
from torch.nn import functional as T

from ranvier import layers as L

from . import Case


def pad_same(x, kernel, stride, value=0.0):
    """XLA's rule: enough for ceil(size / stride) windows, with an odd one going after."""
    pads = []
    for size in reversed(x.shape[2:]):
        total = max((-(-size // stride) - 1) * stride + kernel - size, 0)
        pads += [total // 2, total - total // 2]
    return T.pad(x, pads, value=value)


def depthwise(x, weight, stride=1):
    """One channel at a time."""
    pairs = zip(x.split(1, 1), weight.chunk(x.shape[1]), strict=True)
    return torch.cat([T.conv2d(channel, kernels, stride=stride) for channel, kernels in pairs], 1)


CASES = [
    Case(
        lambda: L.Conv(4, 1, stride=(2, 3), padding=1),
        "b 2 h w",
        lambda m, x: T.conv2d(x, m.weight, m.bias, (2, 3), 1),
        "b 3 h w",
    ),
    Case(lambda: L.Conv(4, 3), "b 2 h w", lambda m, x: T.conv2d(x, m.weight, m.bias), "b 3 h w"),
    Case(
        lambda: L.Conv(4, 3, stride=2, padding="same", groups=2, activation="relu"),
        "b 2 h w",
        lambda m, x: T.conv2d(pad_same(x, 3, 2), m.weight, m.bias, 2, groups=2).relu(),
        "2 h w",
    ),
    Case(
        lambda: L.Conv(3, 2, dilation=2, padding="causal", channels="last", activation="softmax"),
        "b t 2",
        lambda m, x: T.conv1d(T.pad(x.mT, (2, 0)), m.weight, m.bias, dilation=2).softmax(1).mT,
        "b t 5",
    ),
    Case(
        lambda: L.Conv(2, (1, 2, 3), padding=[0, (2, 1), 1], stride=(1, 2, 3), bias=False),
        "b 1 d h w",
        lambda m, x: T.conv3d(T.pad(x, (1, 1, 2, 1)), m.weight, stride=(1, 2, 3)),
        "b 1 h w",
    ),
    Case(
        lambda: L.ConvTranspose(4, 3, stride=2, padding=1, output_padding=1, groups=2),
        "b 2 h w",
        lambda m, x: T.conv_transpose2d(x, m.weight, m.bias, 2, 1, 1, 2),
        "b 4 h w",
    ),
    Case(
        lambda: L.ConvTranspose(2, 3, stride=2, padding="same", channels="last", bias=False),
        "b d h 2 3",
        lambda m, x: T.conv_transpose3d(x.movedim(-1, 1), m.weight, stride=2)[
            ..., :-1, :-1, :-1
        ].movedim(1, -1),
        "b d h w 2",
    ),
    Case(
        lambda: L.DepthwiseConv(3, multiplier=2, padding="same", activation="relu"),
        "b 3 h w",
        lambda m, x: depthwise(pad_same(x, 3, 1), m.weight).add(m.bias[:, None, None]).relu(),
        "b 6 h w",
    ),
    Case(
        lambda: L.SeparableConv(4, 3, stride=2, padding="same", activation="tanh"),
        "b 3 h w",
        lambda m, x: T.conv2d(
            depthwise(pad_same(x, 3, 2), m.depthwise.weight, 2),
            m.pointwise.weight,
            m.pointwise.bias,
        ).tanh(),
        "b 4 h w",
    ),
]
