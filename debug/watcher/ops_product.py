"""Matrix products, in every spelling, as contractions over labelled axes."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence

from . import rule_pairing, rule_reshape, rule_softmax
from .axes import Axis, Role, Use, broadcast, distinct, strongest, unify
from .records import Fate, Kind, Record, Suspicion
from .rule_pairing import Pairs
from .step import Step, family

Labels = Sequence[Hashable]


@family("matmul rmatmul mm bmm mv dot addmm baddbmm addmv sparse_mm")
def matmul(step: Step) -> None:
    at = int(step.op in ("addmm", "baddbmm", "addmv"))
    left = step.operand(at, "mat1", "batch1", "mat" if at else "input")
    right = step.operand(at + 1, "other", "mat2", "batch2", "vec", "tensor")
    if left is None or right is None:
        return
    if step.op == "rmatmul":
        left, right = right, left
    first, second = _matmul_labels(left, "ik"), _matmul_labels(right, "kj")
    batch = range(2 - max(len(first), len(second)), 0)
    kept = [*batch, *(label for label in "ij" if label in first or label in second)]
    contract(step, [(left, first), (right, second)], kept)


def _matmul_labels(record: Record, matrix: str) -> Labels:
    rank = len(record.axes)
    return ["k"] if rank == 1 else [*range(2 - rank, 0), *matrix]


@family("einsum")
def einsum(step: Step) -> None:
    if not isinstance(step.args[0], str):
        return
    given, arrow, wanted = step.args[0].replace(" ", "").partition("->")
    terms = [
        (record, _einsum_labels(term, len(record.axes)))
        for record, term in zip(step.records, given.split(","), strict=True)
    ]
    if not arrow:
        wanted = "..." + "".join(sorted(c for c in given if c.isalpha() and given.count(c) == 1))
    result = contract(step, terms, _einsum_labels(wanted, len(step.event.after)))
    result.arranged = True


def _einsum_labels(term: str, rank: int) -> Labels:
    """The letters of `term`, with its ellipsis as integers that count from the right."""
    spare = range(sum(map(str.isalpha, term)) - rank, 0)
    tokens = re.findall(r"\.\.\.|\w", term)
    return [label for token in tokens for label in (spare if token == "..." else token)]


def contract(step: Step, terms: Sequence[tuple[Record, Labels]], kept: Labels) -> Record:
    """Follow a sum of products, in which axes that share a label are lined up."""
    columns: dict[Hashable, list[Axis]] = {}
    suspicions: list[Suspicion | None] = []
    for record, labels in terms:
        for label, axis in zip(labels, record.axes, strict=True):
            columns.setdefault(label, []).append(axis)
        gone = tuple(a for label, a in zip(labels, record.axes, strict=True) if label not in kept)
        suspicions += step.surviving(record, gone, Fate.CONTRACTED)
        rule_reshape.check_used(step, gone, Use.FEATURES)

    shared = {label: column for label, column in columns.items() if len(column) == 2}
    inner = [(a, b) for label, (a, b) in shared.items() if label not in kept]
    if len(terms) == 2:
        left, right = (record for record, _ in terms)
        outer = [(a, b) for label, (a, b) in shared.items() if label in kept]
        if not rule_pairing.check_product(step, left, right, outer, inner):
            for pair in (*outer, *inner):
                unify(*pair)
        for ours, _ in inner:
            rule_softmax.check_weights(step, left, ours, [axis for axis, _ in outer])

    axes = [strongest(columns[label]) for label in kept]
    # A parameter on the right makes features. One on the left is more often a set of queries.
    made = [axis for axis in axes if axis.role is Role.WEIGHT and axis in terms[-1][0].axes]
    axes = [step.new(axis.size, Role.FEATURE) if axis in made else axis for axis in axes]
    result = step.computed(distinct(axes), suspicions)
    if made:
        result.kind, result.arranged = Kind.LOGITS, False
    elif len(terms) == 2 and _are_queries_and_keys(step, terms[0][0], terms[1][0], inner):
        result.kind = Kind.SCORES
    return result


def _are_queries_and_keys(step: Step, left: Record, right: Record, inner: Pairs) -> bool:
    """Whether a product takes the dot product of each vector of `left` with each of `right`."""
    if len(inner) != 1 or left.kind is Kind.PROBABILITIES:
        return False
    ours, theirs = inner[0]
    was_last = theirs is right.axes[-1] if step.op == "einsum" else right.arranged
    plain = ours is left.axes[-1] and was_last and not (left.learned or right.learned)
    return plain or (ours.is_feature and theirs.is_feature)


@family("outer ger")
def outer(step: Step) -> None:
    step.computed(distinct(axis for record in step.records for axis in record.axes), ())


@family("cdist")
def distances(step: Step) -> None:
    left, right = (record.axes for record in step.records)
    rule_reshape.check_used(step, (left[-1], right[-1]), Use.FEATURES)
    step.computed(distinct([*broadcast([left[:-2], right[:-2]]), left[-2], right[-2]]), ())
