"""Which checks run after which operators."""

import itertools
from collections import defaultdict
from collections.abc import Callable

from ....ops.table import named
from ..findings import RULES
from ..records import Record
from ..step import Check, Step

PATTERN = "the pattern"  # not an operator: an assertion or an annotation has named a tensor's axes

_CHECKS: dict[str, list[Check]] = defaultdict(list)


def check(names: str, reports: str = "") -> Callable[[Check], Check]:
    """Run a function after each call of these operators, or families of them, has been followed.

    Args:
        reports: The rules that it gives to `step.flag`, by which users can silence it.
    """

    def subscribe(function: Check) -> Check:
        for name in [names] if names == PATTERN else named(names):
            _CHECKS[name].append(function)
        return function

    RULES.update(reports.split())
    return subscribe


def check_pairs(reports: str = "") -> Callable[[Callable[[Step, Record, Record], object]], object]:
    """Run a function on each two operands of an elementwise call that have different axes."""

    def subscribe(function: Callable[[Step, Record, Record], object]) -> object:
        @check("elementwise", reports)
        def each_pair(step: Step) -> None:
            for first, second in itertools.combinations(step.records, 2):
                if first.axes != second.axes and first.axes and second.axes:
                    function(step, first, second)

        return function

    return subscribe


def checks_for(step: Step) -> list[Check]:
    return _CHECKS.get(step.operator.name if step.operator else step.op, [])
