"""A training step of each workload, with both sides compiled. Compiling takes minutes."""

from collections.abc import Iterator

import torch

from .harness import Comparison
from .workloads import agreeing, workloads


def comparisons(device: torch.device) -> Iterator[Comparison]:
    for load in workloads(device):
        steps = agreeing(*(load.step(model, compiled=True) for model in (load.ours, load.default)))
        yield Comparison(f"{load.name}, compiled training step", "torch.nn, compiled", *steps, 0.97)
