"""Chooses the sizes to trace at, and finds what each comparison of sizes in the code decides."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ...graph import Input
from ...shapes.dims import evaluate, names_in
from ...shapes.requirements import Requirement
from .errors import KEEP_AS_LAYER, ConversionError
from .size_search import Condition, find_sizes
from .tracing.sizes import Comparison
from .tracing.trace import Trace
from .tracing.tracer import FailedTrace, Tracer
from .verification import CANNOT_RUN, Verifier

_MOST_TRIES = 24
_MOST_BRANCHES = 64  # that are reached only from the other side of another
_LARGE = 64.0  # scales the inputs, since the two sides may differ only for large values
_MODES = (False, True)


class SizeBranch(ConversionError):
    """The calls that were traced give other numbers than the module does at `sizes`."""

    def __init__(self, comparison: Comparison, sizes: dict[str, int]) -> None:
        names = " and ".join(sorted(comparison.names))
        super().__init__(
            f"it branches on {names}, and computes something else on each side",
            f"give {names} a size in the pattern, or {KEEP_AS_LAYER}",
            comparison.site,
        )
        self.sizes = sizes


def first_examples(inputs: Sequence[Input]) -> dict[str, int]:
    """Small sizes that differ, and stay odd when halved, so that code takes its general path."""
    batches, lengths, sides = itertools.count(3, 2), itertools.count(15, 8), itertools.count(63, 32)
    examples: dict[str, int] = {}
    for x in inputs:
        for axis, size in enumerate(x.shape):
            for name in sorted(names_in([size]) - examples.keys()):
                examples[name] = next(batches if axis == 0 else sides if x.ndim == 4 else lengths)
    return examples


def trace_both_modes(tracer: Tracer, start: dict[str, int]) -> tuple[dict[str, int], list[Trace]]:
    """Example sizes that the module takes, and its traces there in evaluation and in training."""
    examples: dict[str, int] | None = start
    needed: list[Condition] = []
    failures: list[FailedTrace] = []
    for _ in range(_MOST_TRIES):
        if examples is None:
            break
        try:
            traces = [tracer.trace(training, examples) for training in _MODES]
        except FailedTrace as failure:
            failures.append(failure)
            last = failure.trace.comparisons[-1:]
            if isinstance(failure.error, ConversionError):
                raise
            if not last or last[0] in needed:
                break
            needed.append(last[0].opposite())  # it may be an assertion about the sizes
        else:
            rules = [rule for trace in traces for rule in trace.requirements]
            asked = [comparison for trace in traces for comparison in trace.comparisons]
            if (found := find_sizes([*rules, *asked], examples)) is not None:
                return found, traces
            needed += rules
        examples = find_sizes(needed, examples)
    if failures:
        raise failures[0]
    raise ConversionError(
        "no sizes were found that meet all that its calls need: "
        + "; ".join(dict.fromkeys(str(rule) for rule in needed)),
        "give some of the named axes a size in the patterns",
    )


class SizeBranches:
    """Traces the other side of each comparison that the `traces` made.

    Attributes:
        missed: Sizes on the other side of one, where the module runs and the model does not.
    """

    def __init__(
        self, tracer: Tracer, verifier: Verifier, examples: dict[str, int], traces: list[Trace]
    ) -> None:
        self._tracer, self._verifier = tracer, verifier
        self._examples, self._traces = examples, traces
        self._asked = list(dict.fromkeys(c for trace in traces for c in trace.comparisons))
        self._rules = [rule for trace in traces for rule in trace.requirements]
        self._seen = set(self._asked)
        self.missed: list[dict[str, int]] = []

    def requirements(self) -> Iterator[Requirement]:
        """One for each comparison on whose other side the module fails or makes other calls.

        Raises:
            SizeBranch: If the module works on both sides, and computes something else.
        """
        for comparison in self._asked:
            others = [other for other in self._asked if other != comparison]
            if not self._is_harmless(comparison, others, self._examples):
                self._rules.append(comparison.as_requirement())
                yield self._rules[-1]

    def _is_harmless(
        self,
        comparison: Comparison,
        others: list[Comparison],
        start: dict[str, int],
        is_special: bool = False,
    ) -> bool:
        """Whether the model is right on the other side of `comparison` too.

        It is if the module makes the same calls there. Other calls are accepted only as a shortcut
        for special sizes, as when no padding is needed, and only if they give the same numbers: a
        few runs would not show that for a whole range of sizes.
        """
        wanted: list[Condition] = [comparison.opposite(), *self._rules]
        sizes = find_sizes([*wanted, *others], start) or find_sizes(wanted, start)
        if sizes is None:  # the calls on this side rule out the other
            sizes = find_sizes(wanted[:1], start)
            if sizes and not _is_one(comparison, sizes) and self._traces_at(sizes, {}):
                self.missed.append(sizes)
            return False
        if len(self._seen) > len(self._asked) + _MOST_BRANCHES:
            return False
        ones = {name: 1 for name in comparison.names if sizes[name] == 1}
        # Code for a size of 1 may write that number, which a named size does not agree with.
        traces = self._traces_at(sizes, {}) or (self._traces_at(sizes, ones) if ones else [])
        if not traces:
            return False
        # The other side is special if it is for one value only, as with `if padding > 0`.
        gap = comparison.left - comparison.right
        elsewhere = Comparison(gap, "==", evaluate(gap, sizes), False, comparison.site)
        is_special |= find_sizes([*wanted, elsewhere], sizes) is None
        for training, trace, first in zip(_MODES, traces, self._traces, strict=True):
            is_same = trace.computes_as(first)
            if not (is_same or (self._agrees(comparison, sizes, training) and is_special)):
                return False

        asked = dict.fromkeys(c for trace in traces for c in trace.comparisons)
        new = [other for other in asked if other not in self._seen]
        self._seen.update(new)
        held = comparison.opposite()
        return all(
            self._is_harmless(other, [held], sizes, is_special)
            for other in new
            if find_sizes([other.opposite(), held, *self._rules], sizes)
        )

    def _traces_at(self, sizes: dict[str, int], fixed: dict[str, int]) -> list[Trace]:
        try:
            return [self._tracer.trace(training, sizes, fixed=fixed) for training in _MODES]
        except FailedTrace:
            return []

    def _agrees(self, comparison: Comparison, sizes: dict[str, int], training: bool) -> bool:
        """Whether the model gives the module's outputs at `sizes`. Raises if it gives others."""
        if not self._verifier.is_affordable(sizes):
            return False
        difference = self._verifier.difference(training, sizes, self._verifier.is_small)
        # In training they may differ only in what they draw. And one can do without a size of 1.
        if difference and not (training or _is_one(comparison, sizes)):
            if self._verifier.error is None:
                raise SizeBranch(comparison, sizes)
            if difference is not CANNOT_RUN:
                self.missed.append(sizes)
        return not (difference or self._verifier.difference(training, sizes, False, _LARGE))


def _is_one(comparison: Comparison, sizes: dict[str, int]) -> bool:
    """`find_sizes` gives 1 only if no larger size is on that side of the comparison."""
    return any(sizes[name] == 1 for name in comparison.names)
