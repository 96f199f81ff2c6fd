"""Times Ranvier against a peer, interleaved in one process."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

Work = Callable[[], object]


@dataclass(frozen=True)
class Comparison:
    """The same work done by Ranvier and by a peer. Whoever makes one checks that they agree."""

    work: str
    peer: str
    ours: Work
    theirs: Work
    target: float | None = None


@dataclass(frozen=True)
class Cost:
    """Something other than speed, of which less is better. `take` gives ours, then the peer's."""

    work: str
    peer: str
    take: Callable[[], tuple[float, float]]
    unit: str
    limit: float | None = None  # the most that ours may be, as a multiple of the peer's


@dataclass(frozen=True)
class Result:
    """Median seconds per call, and the quartiles of the round-by-round speed-up."""

    ours: float
    theirs: float
    low: float
    high: float

    @property
    def speedup(self) -> float:
        return self.theirs / self.ours


def measure(comparison: Comparison, *, seconds: float, synchronize: Work) -> Result:
    """Alternate the two sides for about `seconds`, and at least nine rounds."""

    def timed(work: Work, calls: int) -> float:
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            work()
        synchronize()
        return (time.perf_counter() - start) / calls

    sides = (comparison.ours, comparison.theirs)
    for work in sides:
        timed(work, 2)
    calls = max(1, round(0.02 / max(timed(work, 1) for work in sides)))

    times: tuple[list[float], list[float]] = ([], [])
    deadline = time.perf_counter() + seconds
    while len(times[0]) < 9 or time.perf_counter() < deadline:
        # Taking turns to go first cancels whatever one side leaves in the caches.
        for side in (0, 1) if len(times[0]) % 2 else (1, 0):
            times[side].append(timed(sides[side], calls))

    low, _, high = statistics.quantiles([b / a for a, b in zip(*times, strict=True)], n=4)
    return Result(statistics.median(times[0]), statistics.median(times[1]), low, high)
