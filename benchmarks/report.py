"""Runs one suite, and prints each result as a row of a Markdown table."""

import importlib

import torch

from .harness import Comparison, Cost, Work, measure


def run(suite: str, *, match: str, device: torch.device, seconds: float) -> int:
    """Returns how many rows miss their target."""
    synchronize, missed = torch.get_device_module(device).synchronize, 0
    for row in importlib.import_module(f".bench_{suite}", __package__).comparisons(device):
        if match in row.work:
            cells, short = report(row, seconds, synchronize)
            missed += short
            line = " | ".join([row.work, row.peer, *cells]) + ", **missed**" * short
            print(f"| {line} |", flush=True)
    return missed


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.4g} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.3g} µs"


def report(row: Comparison | Cost, seconds: float, synchronize: Work) -> tuple[list[str], bool]:
    """A row's cells, and whether it misses its target."""
    if isinstance(row, Cost):
        ours, theirs = row.take()
        cells = [f"{ours:.3g} {row.unit}", f"{theirs:.3g} {row.unit}", f"{ours / theirs:.2f} of it"]
        if row.limit is None:
            return [*cells, ""], False
        return [*cells, f"{row.limit:g} of it"], ours > row.limit * theirs
    result = measure(row, seconds=seconds, synchronize=synchronize)
    ratio = f"{result.speedup:.2f}x ({result.low:.2f} to {result.high:.2f})"
    cells = [duration(result.ours), duration(result.theirs), ratio]
    if row.target is None:
        return [*cells, ""], False
    return [*cells, f"{row.target:.3g}x"], result.speedup < row.target
