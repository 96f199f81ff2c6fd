"""Measure the debugger and `from_torch` on tiny `transformers` models. Exits with 1 on a miss."""

import argparse
import contextlib
import functools
import logging
import re
import time
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

import ranvier as rv

from .architectures import ARCHITECTURES, FIRST, SECOND
from .models import SETTINGS, Case, Sizes, example
from .mutants import Mutant, planted, sample

TARGETS = {
    ("raises", "a report cites its line"): 0.9,
    ("is silent", "the watcher reports it"): 0.75,
    ("is silent", "the watcher or diagnose reports it"): 0.92,
    ("is silent", "a report cites its line"): 0.75,
}
Findings = list[rv.debug.Finding]


def mistakes(names: list[str], seed: int, limit: int) -> bool:
    """Plant one-line shape mistakes, and count those that are reported and those that are cited."""
    counts: Counter[Any] = Counter()
    for name, mutant, function in sample(names, seed, limit):
        for sizes in SETTINGS.values():
            _unmodified(name, sizes, seed)
        with planted(mutant, function):
            for sizes in SETTINGS.values():
                counts.update(_outcomes(name, mutant, sizes, seed))
    print("| The mistake | And | Count | Target |\n|---|---|---|---|")
    for (kind, success), target in TARGETS.items():
        count, total = counts[kind, success], counts[kind]
        print(f"| {kind} | {success} | {count} of {total} ({count / total:.0%}) | {target:.0%} |")
    return all(counts[row] >= target * counts[row[0]] for row, target in TARGETS.items())


def _outcomes(name: str, mutant: Mutant, sizes: Sizes, seed: int) -> Iterator[Any]:
    """How a planted mistake shows, and the rows of `TARGETS` that it counts for."""
    expected, known = _unmodified(name, sizes, seed)
    try:
        case = Case(name, sizes, seed)
    except Exception:
        return
    try:
        got, kind = case.step(), "is silent"
    except Exception:
        kind = "raises"
    else:
        is_equal = got.shape == expected.shape and torch.allclose(got, expected, 1e-4, 1e-5)
        if is_equal or mutant.kind == "swap in/out":  # a tied weight took the swapped one's place
            return
    reports = [_watched(name, sizes, seed), _diagnosed(case) if kind == "is silent" else []]
    watched, diagnosed = ([f for f in each if _key(f) not in known] for each in reports)
    yield kind
    yield from [(kind, "the watcher reports it")] * bool(watched)
    yield from [(kind, "the watcher or diagnose reports it")] * bool(watched or diagnosed)
    if _cites(watched, mutant) or _cites(diagnosed, mutant):
        yield kind, "a report cites its line"


@functools.cache
def _unmodified(name: str, sizes: Sizes, seed: int) -> tuple[Any, set[Any]]:
    """A correct model's logits and findings. No mutant gets credit for those."""
    case = Case(name, sizes, seed)
    return case.step(), {*map(_key, _watched(name, sizes, seed) + _diagnosed(case))}


def _watched(name: str, sizes: Sizes, seed: int) -> Findings:
    with contextlib.suppress(Exception), rv.watch(quiet=True) as watcher:
        Case(name, sizes, seed).step()  # built under the watcher, as by `ranvier debug`
    return watcher.findings


def _diagnosed(case: Case) -> Findings:
    with contextlib.suppress(Exception):  # a mutant may fail without its labels
        return list(rv.diagnose(case, *case.inputs, **case.promises()))
    return []


def _key(finding: rv.debug.Finding) -> tuple[str, str, int]:
    return finding.rule, finding.file, finding.line


def _cites(findings: Findings, mutant: Mutant) -> bool:
    """Whether the findings name a line of the mutated statement, among eight lines at most."""
    named = set(re.findall(r"\w+\.py:\d+", "\n".join(map(str, findings))))
    ours = {f"{Path(mutant.file).name}:{line}" for line in mutant.statement}
    return len(named) <= 8 and not named.isdisjoint(ours)


def unmodified(names: Iterable[str], seed: int) -> bool:
    """Print every finding about the models as they are. Each needs reading: some are true."""
    faults = []
    for name in names:
        for sizes in SETTINGS.values():
            with rv.watch(quiet=True) as watcher:
                for eager in (True, False):
                    Case(name, sizes, seed, eager=eager).train().step()
            case = Case(name, sizes, seed)
            for finding in (*watcher.findings, *rv.diagnose(case, *case.inputs, **case.promises())):
                print(f"{name}: {str(finding).rpartition('transformers/')[2]}", flush=True)
            faults += watcher.faults
    print(*faults, sep="\n")
    return not faults


def converted(names: list[str], seed: int) -> bool:
    """Convert each model, and compare it with the original at other sizes."""
    seconds = []
    for name in names:
        case, start = Case(name, SETTINGS["distinct"], seed), time.perf_counter()
        try:
            model = rv.from_torch(case, *case.patterns())
        except Exception as error:
            print(f"{name}: {str(error).splitlines()[0]}", flush=True)
            continue
        seconds.append(time.perf_counter() - start)
        batch = example(case.architecture.input, Sizes(3, 13, 6, 11, 4))
        inputs = [batch[key] for key in case.names]
        torch.testing.assert_close(model(*inputs), case(*inputs), atol=1e-4, rtol=1e-3)
    print(f"{len(seconds)} of {len(names)} convert, in {max(seconds, default=0):.1f} s at most")
    return len(seconds) >= 0.8 * len(names)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.corpus", description=__doc__)
    parser.add_argument("measure", choices=["mistakes", "unmodified", "converted"])
    parser.add_argument("--second", action="store_true", help="the second set of architectures")
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, metavar="NAME")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--limit", type=int, default=400, help="how many mistakes to plant")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    names = options.models or list(SECOND if options.second else FIRST)
    if options.measure == "mistakes":
        return not mistakes(names, options.seed, options.limit)
    return not (unmodified if options.measure == "unmodified" else converted)(names, options.seed)


if __name__ == "__main__":
    raise SystemExit(main())
