"""Run the benchmarks and print each speed-up as a row of a Markdown table."""

import argparse
import importlib
from pathlib import Path

import torch

from .harness import Comparison, Cost, Work, measure

SUITES = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))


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


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--match", default="", help="only work whose name holds this text")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=3.0, help="time spent on each row")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; there are {', '.join(SUITES)}")
    synchronize = torch.get_device_module(options.device).synchronize

    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads\n")
    print("| Work | Against | Ranvier | Peer | Ratio (quartiles) | Target |")
    print("|---|---|---|---|---|---|")
    missed = 0
    for suite in options.suites or SUITES:
        module = importlib.import_module(f".bench_{suite}", __package__)
        for row in module.comparisons(options.device):
            if options.match not in row.work:
                continue
            cells, short = report(row, options.seconds, synchronize)
            missed += short
            line = " | ".join([row.work, row.peer, *cells]) + ", **missed**" * short
            print(f"| {line} |", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    raise SystemExit(main())
