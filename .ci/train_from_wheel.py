"""Train a model with the installed package, and fail unless it learns."""

import importlib.util
import sys

import torch

import ranvier as rv
from ranvier import layers as L, optimizers

if "site-packages" not in rv.__file__ or importlib.util.find_spec("layers"):
    sys.exit(f"expected the one installed package, found {rv.__file__}")

torch.manual_seed(0)
points = torch.randn(512, 2)
data = points, (points.prod(1) > 0).long()
model = rv.Sequential("batch 2", L.Dense(32, activation="relu"), L.Dense(2))
rv.fit(model, data, loss="cross_entropy", optimizer=optimizers.adamw(1e-2), epochs=10)
accuracy = rv.evaluate(model, data, metrics=["accuracy"])["accuracy"]
if accuracy < 0.95:
    sys.exit(f"the model reached only {accuracy:.1%}")
