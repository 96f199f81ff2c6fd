"""Run each suite of benchmarks in a fresh process, and print one Markdown table."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from .report import run

SUITES = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"any of {', '.join(SUITES)}; all by default")
    parser.add_argument("--match", default="", help="only work whose name holds this text")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--seconds", type=float, default=3.0, help="time spent on each row")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"no suite named {', '.join(sorted(unknown))}; there are {', '.join(SUITES)}")

    print(f"torch {torch.__version__}, {options.device}, {torch.get_num_threads()} threads\n")
    print("| Work | Against | Ranvier | Peer | Ratio (quartiles) | Target |")
    print("|---|---|---|---|---|---|", flush=True)
    # What ran before changes how often the allocator asks the system for memory, and so the times.
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        job = partial(run, match=options.match, device=options.device, seconds=options.seconds)
        return 1 if sum(pool.map(job, options.suites or SUITES)) else 0


if __name__ == "__main__":
    raise SystemExit(main())
