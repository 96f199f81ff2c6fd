"""Containers against optree, and reductions against torch's own."""

import operator
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import optree
import torch

from ranvier import functional as F

from .harness import Comparison

SIDES = {"tiny": 8, "": 1024, "huge": 4096}


def comparisons(device: torch.device) -> Iterator[Comparison]:
    yield from merges()
    for label, side in SIDES.items():
        yield from reductions(torch.randn(side, side, device=device), label)


def merges() -> Iterator[Comparison]:
    # The leaves are numbers, so that the time is the traversal's and not the arithmetic's.
    layouts: dict[str, Callable[[], Any]] = {
        "a flat dict": lambda: {f"layer_{i}.weight": float(i) for i in range(1000)},
        "500 dicts": lambda: {f"layer_{i}": {"weight": 1.0 * i, "bias": 2.0} for i in range(500)},
        "lists in dicts": lambda: {f"block_{i}": [float(j) for j in range(10)] for i in range(100)},
        "500 tuples": lambda: [(float(i), 2.0) for i in range(500)],
    }
    for name, make in layouts.items():
        ours = partial(F.deep_merge, make(), make(), operator.add)
        theirs = partial(optree.tree_map, operator.add, make(), make())
        torch.testing.assert_close(ours(), theirs())
        yield Comparison(f"deep_merge, 1,000 leaves in {name}", "optree", ours, theirs, 1.0)


def reductions(x: torch.Tensor, label: str) -> Iterator[Comparison]:
    size = f"{label} {len(x)}x{len(x)}".strip()
    for axes, dim in {"rows": (1,), "columns": (0,), "all": (0, 1)}.items():
        if label and axes != "rows":
            continue
        ours, theirs = partial(F.logsumexp, x, dim), partial(torch.logsumexp, x, dim)
        torch.testing.assert_close(ours(), theirs())
        target = None if label else 1.5
        yield Comparison(f"logsumexp, {size}, {axes}", "torch.logsumexp", ours, theirs, target)

        moments = partial(F.mean_and_variance, x, dim)
        var_mean = partial(torch.var_mean, x, dim, correction=0, keepdim=True)
        torch.testing.assert_close(moments(), var_mean()[::-1])
        work, target = f"mean_and_variance, {size}, {axes}", None if label else 2.0
        yield Comparison(work, "torch.var_mean", moments, var_mean, target)
