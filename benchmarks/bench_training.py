"""A training step of each workload against torch.nn, and the cost of a call at batch 1."""

from collections.abc import Iterator

import torch

import ranvier as rv
from ranvier import layers as L

from . import twins
from .harness import Comparison
from .workloads import agreeing, workloads


def comparisons(device: torch.device) -> Iterator[Comparison]:
    for load in workloads(device):
        work = f"{load.name}, training step"
        steps = agreeing(load.step(load.ours), load.step(load.default))
        yield Comparison(work, "torch.nn", *steps, 1.5 if load.name == "Small CNN" else 1.05)
        steps = agreeing(load.step(load.ours), load.step(load.tuned, fused=True))
        yield Comparison(work, "torch.nn tuned by hand", *steps, 0.97)

    layers = (L.Dense(64, activation="relu") for _ in range(8))
    ours, twin = rv.Sequential("batch 64", *layers, device=device), twins.mlp().to(device)
    twins.copy_weights(ours, twin)
    x = torch.randn(1, 64, device=device)
    torch.testing.assert_close(ours(x), twin(x))
    with torch.no_grad():
        yield Comparison(
            "8x64 MLP, batch 1", "nn.Sequential", lambda: ours(x), lambda: twin(x), 1.0
        )
