"""Finds the output of code that has no shape rule, by running it on fake tensors.

Torch's tracing modules take over a second to import, so import this folder only when it is needed.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from ...functional.trees.containers import deep_new
from ...functional.trees.leaves import leaves_of
from ...shapes.dims import DataDependentName, Dim, evaluate, name_of, names_in
from ...shapes.expressions import Expression
from ...shapes.requirements import Requirement, at_least, collecting
from ...shapes.spec import Spec
from .run import FakeRun, TracedCall
from .sizes import NoFormulaError

# Example sizes are one of these times a different odd number for each name. Code that halves a size
# five times needs the first, a short position table the second, and a long stride the last.
_SCALES = (32, 1, 4, 256)
_STRETCHES = (0.125, 1.1, 7)


def trace(call: TracedCall) -> Any:
    """Return the call's result as `Spec`s, and record what it requires of the sizes."""
    run = run_on_examples(call)
    examples, result = run.sizes.examples, run.specs()
    rerun = partial(_rerun, call)
    guards, kept = list(run.sizes.guards()), list[Requirement]()
    for guard in guards:
        # Prefer sizes that break only this guard, so that a failure can be blamed on it.
        others = [other for other in guards if other is not guard]
        points = _counterexamples(guard, others, examples)
        points = points or _counterexamples(guard, kept, examples)
        if points and (name := name_of(guard.left)) and guard.relation == "==":
            result = _with_name_restored(result, name, examples, points[0], rerun(points[0]))
        if any(_matters(guard, result, point, rerun(point)) for point in points):
            kept.append(guard)

    # A float such as `1 / w` was traced as a plain number, so no guard shows what depends on it.
    floats = [v for v in leaves_of((call.args, call.kwargs)) if isinstance(v, Expression)]
    for name, scale in itertools.product(sorted(names_in(floats)), _STRETCHES):
        point = {**examples, name: int(scale * examples[name])}
        if all(guard.holds(point) for guard in kept) and _differs(result, point, rerun(point)):
            given = " and ".join(map(str, floats))
            raise NoFormulaError(f"its output's shape depends on {given}, and so has no formula")

    # Tracing assumes every size is 2 or more, and so misses what `squeeze()` does to a size of 1.
    for name in examples:
        point = {**examples, name: 1}
        if all(guard.holds(point) for guard in kept) and _differs(result, point, rerun(point)):
            at_least(Dim.named(name), 2)
        elif isinstance(name, DataDependentName):  # which may well be 0
            point[name] = 0
            with suppress(ZeroDivisionError):
                if all(g.holds(point) for g in kept) and _differs(result, point, rerun(point)):
                    at_least(Dim.named(name), 1)
    return result


def run_on_examples(call: TracedCall) -> FakeRun:
    """Try example sizes until the call succeeds, or else raise its first error."""
    leaves = leaves_of((call.args, call.kwargs))
    sizes = [size for v in leaves for size in (v.shape if isinstance(v, Spec) else [v])]
    names = list(dict.fromkeys(name for size in sizes for name in sorted(names_in([size]))))
    errors = []
    for examples in _examples(names):
        run = FakeRun(call, examples)
        error = run.explained_error()
        if error is None:
            return run
        errors.append(error)
        if not names or error is run.error or isinstance(error, NoFormulaError):
            break  # other sizes would not help
    raise errors[0]


def _examples(names: list[str]) -> Iterator[dict[str, int]]:
    """Sizes to try. Code may need one axis to be longer than another, so each has its turn."""
    for scale in _SCALES:
        yield {name: scale * (2 * index + 3) for index, name in enumerate(names)}
    for turn in range(1, len(names)):
        order = names[turn:] + names[:turn]
        yield {name: _SCALES[0] * (2 * order.index(name) + 3) for name in names}


def _rerun(call: TracedCall, sizes: dict[str, int]) -> FakeRun:
    with collecting():
        return FakeRun(call, sizes, symbolic=False)


def _matters(guard: Requirement, result: Any, point: dict[str, int], probe: FakeRun) -> bool:
    """True if breaking a guard changes the result. Torch adds some only to choose kernels.

    One that matters becomes a requirement, or an error if it would specialize a named size.
    """
    if probe.error is None and _predicts(result, point, probe):
        return False
    if guard.holds({name: Dim.named(name) for name in guard.names}):
        return True
    names = " and ".join(sorted(guard.names))
    raise probe.explained_error() or NoFormulaError(
        f"uses {names} as a plain number (with len, int or range), so its output has no formula"
    )


def _with_name_restored(
    result: Any, name: str, examples: dict[str, int], point: dict[str, int], probe: FakeRun
) -> Any:
    """Restore `name` on the axes of exactly that size, after `len(x)` or a loop specialized it.

    No other formula is guessed, and the remaining counterexamples test this one.
    """
    seen = [] if probe.error else _shapes(probe.specs())
    if [*map(len, seen)] != [*map(len, _shapes(result))]:
        return result
    shapes = iter(seen)

    def restore_name(leaf: Any) -> Any:
        if not isinstance(leaf, Spec):
            return leaf
        pairs = zip(leaf.shape, next(shapes), strict=True)
        moved = (examples[name], point[name])
        return Spec([Dim.named(name) if pair == moved else pair[0] for pair in pairs], leaf.dtype)

    return deep_new(result, restore_name)


def _differs(result: Any, point: dict[str, int], probe: FakeRun) -> bool:
    return probe.error is None and not _predicts(result, point, probe)


def _predicts(result: Any, point: dict[str, int], probe: FakeRun) -> bool:
    def at_point(tree: Any) -> list[list[int | None]]:  # None for a size that values decide
        return [
            [evaluate(size, point) if names_in([size]) <= point.keys() else None for size in shape]
            for shape in _shapes(tree)
        ]

    predicted, found = at_point(result), at_point(probe.specs())
    if [*map(len, predicted)] != [*map(len, found)]:
        return False
    pairs = zip(itertools.chain(*predicted), itertools.chain(*found), strict=True)
    return all(ours is None or ours == theirs for ours, theirs in pairs)


def _shapes(result: Any) -> list[tuple[Any, ...]]:
    return [leaf.shape for leaf in leaves_of(result) if isinstance(leaf, Spec)]


def _counterexamples(
    guard: Requirement, holding: list[Requirement], examples: dict[str, int]
) -> list[dict[str, int]]:
    """Sizes above 1 that break `guard` alone: the nearest and a far one, each way."""
    points = []
    for name in sorted(guard.names):
        now = examples[name]
        above = (*range(now + 1, now + 512), *(2**power for power in range(9, 25)))
        far = range(3 * now + 1, 3 * now + 256)
        for sizes in (above, range(now - 1, 1, -1), far, range(2, now)):
            for size in sizes:
                point = {**examples, name: size}
                with suppress(ZeroDivisionError):  # a guard may divide by a size such as `h//4`
                    if not guard.holds(point) and all(other.holds(point) for other in holding):
                        points.append(point)
                        break
    return points
