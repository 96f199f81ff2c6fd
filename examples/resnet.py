"""ResNet for images of any size, and the published weights of `microsoft/resnet-50`.

Run `python -m examples.resnet` for a summary. `pretrained` needs `huggingface_hub`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import ranvier as rv
from ranvier import layers as L

from .published import load, renamed

Conv = partial(L.Conv, bias=False, weight_init="he_normal")


def unit(filters: int, size: int, stride: int = 1, *, relu: bool = True) -> L.Chain:
    conv = Conv(filters, size, stride=stride, padding=size // 2)
    return L.Chain(conv, L.BatchNorm(), *([L.Activation("relu")] if relu else []))


def resnet(
    depths: Sequence[int] = (3, 4, 6, 3),
    bottleneck: bool = True,
    classes: int = 1000,
    **options: Any,
) -> rv.Model:
    """ResNet-50 by default; ResNet-18 is `resnet((2, 2, 2, 2), bottleneck=False)`."""
    image = rv.Input("batch 3 height width", name="image")
    x = L.Chain(unit(64, 7, 2), L.MaxPool(3, stride=2, padding=1), name="stem")(image)
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        out = 4 * width if bottleneck else width
        for block in range(depth):
            name, stride = f"block_{stage}_{block}", 2 if stage > 0 and block == 0 else 1
            if bottleneck:
                body = [unit(width, 1), unit(width, 3, stride), unit(out, 1, relu=False)]
            else:
                body = [unit(width, 3, stride), unit(out, 3, relu=False)]
            shortcut = None if x.shape[1] == out else unit(out, 1, stride, relu=False)
            x = L.Residual(*body, shortcut=shortcut, activation="relu", name=name)(x)
    return rv.Model(image, L.Dense(classes, name="head")(L.GlobalAvgPool()(x)), **options)


RENAMES = {
    r"resnet\.embedder\.embedder": "stem.0",
    r"resnet\.encoder\.stages\.(\d+)\.layers\.(\d+)(\.layer)?": r"block_\1_\2",
    r"classifier\.1": "head",
    "convolution": "0",
    "normalization": "1",
}


def pretrained() -> rv.Model:
    """ResNet-50 trained on ImageNet, in eval mode. It expects ImageNet's normalization."""
    return load(resnet(device="meta"), "microsoft/resnet-50", partial(renamed, renames=RENAMES))


if __name__ == "__main__":
    print(rv.summary(resnet(device="meta"), "batch 3 224 224"))
