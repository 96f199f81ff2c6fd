"""What Ranvier costs before anything runs: importing, composing, summarizing, saving, loading."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import torch

import ranvier as rv
from ranvier import layers as L

from .harness import Comparison, Cost, Work

IMPORT = """
import time, torch
start = time.perf_counter()
import ranvier
print(time.perf_counter() - start)
"""
LLAMA = """
import resource, time
import ranvier as rv
from examples.llama import LLAMA_2_70B, llama
def kilobytes(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
start, before = time.perf_counter(), kilobytes()
str(rv.summary(llama(**LLAMA_2_70B, device="meta")))
print(time.perf_counter() - start, (kilobytes() - before) / 1000)
"""


@cache
def in_fresh_processes(program: str) -> list[float]:
    """The medians of the numbers that `program` prints. Its first run caches any bytecode."""
    command, env = [sys.executable, "-c", program], os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    runs = [subprocess.check_output(command, env=env).split() for _ in range(6)][1:]
    return [statistics.median(map(float, column)) for column in zip(*runs, strict=True)]


def compose(depth: int) -> rv.Model:
    return rv.Sequential("batch 8", *(L.Dense(8) for _ in range(depth)))


def jobs(depth: int, folder: str) -> dict[str, Work]:
    model, path = compose(depth), Path(folder, f"{depth}.safetensors")
    rv.save(model, path)
    return {
        "Composing": partial(compose, depth),
        "Summarizing": lambda: str(rv.summary(model)),
        "Saving": partial(rv.save, model, path),
        "Loading": partial(rv.load, path),
    }


def first_call(branches: int) -> Work:
    """A model's first call, which plans its steps."""
    x = rv.Input("batch 4 8 8")
    model = rv.Model(x, torch.cat([L.Conv(4, 1)(x) for _ in range(branches)], 1))

    @torch.no_grad()
    def work() -> None:
        model._plans.clear()
        model(torch.ones(2, 4, 8, 8))

    return work


def ten_times(work: Work) -> Work:
    return lambda: [work() for _ in range(10)]


def comparisons(device: torch.device) -> Iterator[Comparison | Cost]:
    limits = [
        ("import ranvier, after torch", IMPORT, 0, 0.15, "s"),
        ("Llama 70B on meta, composed and summarized: time", LLAMA, 0, 2.0, "s"),
        ("Llama 70B on meta, composed and summarized: memory", LLAMA, 1, 100.0, "MB"),
    ]
    for work, program, column, limit, unit in limits:

        def take(p: str = program, c: int = column, limit: float = limit) -> tuple[float, float]:
            return in_fresh_processes(p)[c], limit

        yield Cost(work, "the budget", take, unit, 1.0)

    with tempfile.TemporaryDirectory() as folder:
        small, large = jobs(100, folder), jobs(1000, folder)
        for name in small:
            peer = "100 layers, ten times"
            yield Comparison(f"{name} 1,000 layers", peer, large[name], ten_times(small[name]), 0.8)

    calls = first_call(600), ten_times(first_call(60))
    yield Comparison("The first call of 600 branches", "60 branches, ten times", *calls, 0.5)
