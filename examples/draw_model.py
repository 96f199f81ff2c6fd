"""Summarize a small residual network and draw it.

python examples/draw_model.py docs/images/model.svg
"""

import sys

import ranvier as rv
from ranvier import layers as L


def make_model() -> rv.Model:
    image = rv.Input("batch 1 28 28", name="image")
    x = L.Conv(32, 3, padding="same", activation="relu")(image)
    x = L.MaxPool(2)(x)
    x = x + L.Conv(32, 3, padding="same")(x)
    logits = L.Dense(10, name="head")(L.Flatten()(x))
    return rv.Model(image, logits, seed=0)


if __name__ == "__main__":
    model = make_model()
    print(rv.summary(model))
    if len(sys.argv) > 1:
        rv.diagram(model).save(sys.argv[1])
    else:
        print(rv.diagram(model))
