"""A U-Net for images of any size that its poolings divide. Any other is refused at the entry.

Run `python -m examples.unet` to see both.
"""

from typing import Any

import torch

import ranvier as rv
from ranvier import layers as L


def convolutions(filters: int) -> L.Chain:
    return L.Chain(*(L.Conv(filters, 3, padding="same", activation="relu") for _ in range(2)))


def unet(classes: int = 2, width: int = 16, poolings: int = 3, **options: Any) -> rv.Model:
    """Logits for each pixel: `(batch, 3, h, w)` gives `(batch, classes, h, w)`."""
    x = image = rv.Input("batch 3 h w", name="image")
    skips = []
    for level in range(poolings):
        skips.append(convolutions(width * 2**level)(x))
        x = L.MaxPool(2)(skips[-1])
    x = convolutions(width * 2**poolings)(x)
    for level, skip in reversed(list(enumerate(skips))):
        up = L.ConvTranspose(skip.shape[1], 2, stride=2)(x)
        x = convolutions(skip.shape[1])(L.Concatenate(1, name=f"join_{level}")([skip, up]))
    return rv.Model(image, L.Conv(classes, 1, name="head")(x), **options)


if __name__ == "__main__":
    model = unet(seed=0)
    print(tuple(model(torch.randn(1, 3, 64, 64)).shape))
    try:
        model(torch.randn(1, 3, 100, 100))
    except rv.ShapeError as error:
        print(f"ShapeError: {error}")
