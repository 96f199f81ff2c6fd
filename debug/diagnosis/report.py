"""Turns the results of the experiments into findings."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

from ...shapes.callsite import user_site
from ...shapes.errors import printable
from ..watcher.findings import Finding, Report
from .locating import name_of
from .problems import COINCIDENCE, Problem, Results, hint


class Diagnosis(list[Finding]):
    """What `rv.diagnose` returns: a list of findings, which prints as a report.

    Attributes:
        passed: The rules whose experiments ran and found nothing.
        skipped: For each rule whose experiment could not run, the reason.
        batch_dim: The axis of the first input that was taken for the batch.
    """

    def __init__(self, batch_dim: int) -> None:
        super().__init__()
        self.passed: list[str] = []
        self.skipped: dict[str, str] = {}
        self.batch_dim = batch_dim

    def __repr__(self) -> str:
        lines = [str(finding) for finding in self] or ["No findings."]
        if self.batch_dim:
            lines.append(f"The batch was taken to be axis {self.batch_dim}; batch_dim= sets it.")
        if self.passed:
            lines.append(f"Passed: {', '.join(self.passed)}")
        lines += [printable(f"Skipped {rule}: {why}") for rule, why in self.skipped.items()]
        return "\n".join(lines)


def report(found: Sequence[Results], module: nn.Module, batch_dim: int) -> Diagnosis:
    """Make one finding of each mistake, which often fails several experiments."""
    outcomes = [(rule, result) for results in found for rule, result in results.items()]
    problems = [(rule, result) for rule, result in outcomes if isinstance(result, Problem)]
    mistakes: list[tuple[str, list[Problem]]] = []
    for rule, problem in sorted(problems, key=lambda each: each[1].is_rough):
        for first_rule, same in mistakes:
            if (problem.is_rough and first_rule == COINCIDENCE) or _start_alike(problem, same[0]):
                same.append(problem)
                break
        else:
            mistakes.append((rule, [problem]))

    diagnosis, comments = Diagnosis(batch_dim), Report((), quiet=True)
    for rule, same in mistakes:
        place = same[0].location.operation.place if same[0].location else user_site()
        if not comments.silences(rule, place):
            causes = (
                [(file, line) for file, line in same[0].location.causes] if same[0].location else []
            )
            diagnosis.append(Finding(rule, _message(rule, same, module), *place, causes))
    diagnosis.skipped = {rule: result for rule, result in outcomes if isinstance(result, str)}
    others = {*diagnosis.skipped, *(rule for rule, _ in problems)}
    diagnosis.passed = list(dict.fromkeys(rule for rule, _ in outcomes if rule not in others))
    return diagnosis


def _start_alike(one: Problem, other: Problem) -> bool:
    if one.location is None or other.location is None:
        return False
    first, second = one.location.operation, other.location.operation
    # All the layers of an `nn.Sequential` have the line that called it.
    is_shared = first.place == user_site() and first.module is not second.module
    return first.place == second.place and not is_shared


def _message(rule: str, problems: Sequence[Problem], root: nn.Module) -> str:
    fact, location, _ = problems[0]
    lines = fact.splitlines()
    module = location.operation.module if location else None
    if location:
        lines += [f"it starts in {name_of(location.operation.module, root)}", *location.lines()]
    others = dict.fromkeys(problem.fact.splitlines()[0] for problem in problems)
    lines += [f"also, {each}" for each in list(others)[1:]]
    fix = hint(rule, module)
    fix += ", or give diagnose batch_dim=1 for a time-first input" * ("batch_first" in fix)
    return "\n  ".join(map(printable, [*lines, f"hint: {fix}"]))
