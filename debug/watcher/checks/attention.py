"""Attention written by hand, with its heads, positions or bias on the wrong axis."""

from collections.abc import Iterator
from dataclasses import dataclass

from ....ops.signature import Role
from ..axes import Axis, Use, leaves
from ..followers.layers import attention_scores
from ..records import Kind, Record, Suspicion
from ..step import Step
from . import reshape
from .pairing import Pairs, label
from .sequence import counts_positions
from .subscriptions import check, check_pairs


@dataclass(frozen=True)
class Counted(Suspicion):
    """Integers were summed cumulatively along `axis`, as a padding mask is to number positions."""

    axis: Axis


@check("matmul einsum")
def _product(step: Step) -> None:
    if step.pairs and step.signature and not step.flagged:
        left, right = (step.of(tensor) for tensor, _ in step.signature.operands)
        if _check_heads(step, left, right, step.pairs) or step.result.kind is not Kind.SCORES:
            return
        # Only an axis that both operands have is a batch. "ibd,jbd->ijb" leads with its queries.
        if any(axis in pair for axis in step.result.axes[:1] for pair in step.pairs):
            _check_positions(step, step.result)


@check("attention")
def _fused(step: Step) -> None:
    query = step.operand("query")
    for other in map(step.operand, ("key", "value")):
        pairs = list(zip(query.axes[-3::-1], other.axes[-3::-1], strict=False))
        if step.flagged or _check_heads(step, query, other, pairs):
            return
    _check_positions(step, attention_scores(step))


def _check_heads(step: Step, left: Record, right: Record, pairs: Pairs) -> bool:
    """Report one operand's heads against the positions of another, whose heads lie elsewhere."""
    facing = ((pair, *two) for pair in pairs for two in _facing(*pair))
    for pair, axis, met in facing:
        for ours, theirs, other in ((axis, met, right), (met, axis, left)):
            heads = [each for each in leaves(other.axes) if each.is_heads]
            roles = {each.role for each in leaves([theirs]) if each.varies}
            split = [each for each in leaves([ours]) if each.is_heads]
            if heads and split and roles == {Role.DATA} and not _are_positions(split[0], heads[0]):
                step.flag(
                    "axis-mismatch",
                    f"{step.op} pairs heads with positions: {label(left, pair[0])} of {left} "
                    f"with {label(right, pair[1])} of {right}",
                    "put the heads before the positions on each side, with transpose and not view",
                    axes=[ours, theirs, heads[0]],
                )
                return True
    return False


def _are_positions(split: Axis, heads: Axis) -> bool:
    """Whether `split` was cut from one vector for each sample, and `heads` from a sequence."""
    before, after = split.born.before or (), split.born.after
    return len(before) == 2 < len(heads.born.before or ()) and before[0] == after[0]


def _facing(first: Axis, second: Axis) -> Iterator[tuple[Axis, Axis]]:
    """Two paired axes, or their parts if each was merged from the same sizes."""
    if first.size == second.size > 1:
        is_alike = first.parts and [p.size for p in first.parts] == [p.size for p in second.parts]
        yield from zip(first.parts, second.parts, strict=True) if is_alike else [(first, second)]


def _check_positions(step: Step, scores: Record) -> None:
    """Report positions that were counted along attention's batch, and not along its sequence."""
    if len(scores.axes) < 3:
        return
    batch, queries = leaves(scores.axes)[0].root, scores.axes[-2].root
    batch.apart = queries.attended = True
    counted = batch.counted
    if not counted or batch.ordered or batch.attended or queries.counted or queries.ordered:
        return
    if queries.role is Role.DATA and (counted.op == "cumsum" or batch.size == queries.size):
        step.flag(
            "batch-first",
            f"{counted.op} numbers the positions along axis 0, but {step} takes that axis of "
            f"{scores} for its batch",
            "pass dim=1" if counted.op == "cumsum" else "use unsqueeze(0) on the positions",
            at=counted,
            unless=lambda: batch.root.attended,  # axial attention takes each axis in turn
        )


@check("cumsum")
def _counted(step: Step) -> None:
    x = step.first
    if len(x.axes) == 2 and not x.learned:
        step.result.suspect(Counted(step.event, step.result.axes[step.dim()]))


@check("embedding")
def _looked_up(step: Step) -> None:
    for each in step.first.suspicions:
        if isinstance(each, Counted) and each.axis.size > 1:
            each.axis.root.counted = each.event


@check_pairs()
def _given_positions(step: Step, first: Record, second: Record) -> None:
    """Note the axes of activations that a table of positions is added to, or rotates."""
    if step.op not in ("add", "mul") or len(step.result.axes) < 3:
        return
    for x, table in ((first, second), (second, first)):
        if x.shape != step.result.shape or not x.axes[-1].is_feature:
            continue
        for axis, rows in zip(x.axes[-2::-1], table.axes[-2::-1], strict=False):
            if axis.role is Role.DATA and counts_positions(table, rows):
                # Along the first axis, only a column of positions counts, and not time steps.
                columns = (a.born for a in table.axes if a.born.after == (rows.size, 1) != (1, 1))
                column = next((e for e in columns if e.before == (rows.size,)), None)
                if axis is not x.axes[0] or (column and rows.role is Role.RANGE):
                    axis.root.counted = column or step.event


@check_pairs()
def _biased(step: Step, first: Record, second: Record) -> None:
    """Report a bias for each pair of positions, whose heads land on the positions."""
    for scores, bias in ((first, second), (second, first)):
        if step.op != "add" or scores.kind is not Kind.SCORES or bias.kind is Kind.SCORES:
            continue
        if len(scores.axes) != 4 or len(bias.axes) < 3 or not scores.axes[1].is_heads:
            continue
        if reshape.check_used(step, bias.axes, Use.POSITIONS):
            return
        heads = [axis for axis in bias.axes[-2:] if axis.born.op == "embedding"]
        is_by_pair = [axis.role for axis in bias.axes[-3:]].count(Role.RANGE) == 2
        if heads and is_by_pair and bias.axes[-3].size == heads[0].size > 1:
            step.flag(
                "axis-mismatch",
                f"add puts the heads of the bias {bias}, {label(bias, heads[0])}, on the positions "
                f"of the scores {scores}",
                "permute the bias to (heads, queries, keys)",
                axes=[heads[0], bias.axes[-3]],
            )
