"""A training step of each workload against torch.nn, and the cost of a call at batch 1."""

from collections.abc import Iterator
from functools import partial
from itertools import chain, pairwise

import torch
from torch import nn

import ranvier as rv
from ranvier import layers as L

from . import twins
from .harness import Comparison
from .workloads import agreeing, workloads

# Against default torch.nn, and tuned by hand. The tuned twin's batch norm is quicker, and inexact.
TARGETS = {"Small CNN": (1.4, 0.9), "ResNet-18": (0.9, 0.9)}
MLPS = [
    ("8x64", [64] * 9, "ReLU"),
    ("6x48 tanh", [48] * 7, "Tanh"),
    ("2-layer", [8, 32, 2], "GELU"),
]


def comparisons(device: torch.device) -> Iterator[Comparison]:
    for load in workloads(device):
        work = f"{load.name}, training step"
        steps = agreeing(load.step(load.ours), load.step(load.default))
        default, tuned = TARGETS.get(load.name, (1.05, 0.97))
        yield Comparison(work, "torch.nn", *steps, default)
        steps = agreeing(load.step(load.ours), load.step(load.tuned, fused=True))
        yield Comparison(work, "torch.nn tuned by hand", *steps, tuned)

    for work, widths, activation in MLPS:
        layers = [L.Dense(width, activation=activation.lower()) for width in widths[1:]]
        ours = rv.Sequential(("batch", widths[0]), *layers, device=device)
        parts = [(nn.Linear(*pair), getattr(nn, activation)()) for pair in pairwise(widths)]
        twin = nn.Sequential(*chain(*parts)).to(device)
        twins.copy_weights(ours, twin)
        x = torch.randn(1, widths[0], device=device)
        torch.testing.assert_close(ours(x), twin(x))
        with torch.no_grad():
            calls = partial(ours, x), partial(twin, x)
            yield Comparison(f"{work} MLP, batch 1", "nn.Sequential", *calls, 1.3)
