"""Axes that broadcasting lines up because their sizes agree, though they are different axes."""

from ....ops.signature import Role
from ..axes import Axis
from ..followers.elementwise import by_size
from ..records import Kind, Record
from ..step import Step
from .broadcast import suspect_outer
from .pairing import Pairs, alike, check_order, home_of, label
from .subscriptions import check, check_pairs

_ANY_VECTOR = ""
_PUTS_SCORES = frozenset({"add", "sub", "masked_fill", "where"})


@check_pairs("axis-mismatch keepdim mask-axis feature-axis broadcast")
def _elementwise(step: Step, first: Record, second: Record) -> None:
    if not suspect_outer(step, first, second, step.result):
        check_alignment(step, first, second)


@check("expand_as")
def _expanded_reduction(step: Step) -> None:
    if step.first.is_reduction and len(step.first.axes) < len(step.result.axes):
        check_alignment(step, *step.records)


def check_alignment(step: Step, first: Record, second: Record) -> bool:
    """Report a mistake among the axes that broadcasting pairs up."""
    small, large = by_size(first, second)
    pairs = list(zip(small.axes[::-1], large.axes[::-1], strict=False))
    return check_order(step, small, large, pairs) or _check_broadcast(step, small, large, pairs)


def _check_broadcast(step: Step, small: Record, large: Record, pairs: Pairs) -> bool:
    lower = len(small.axes) < len(large.axes)
    reduced = lower and small.is_reduction
    for axis, met in reversed(pairs):
        home = home_of(axis, met, large, pairs)
        # Rows and columns of `x @ x.T` are one axis, so only their order tells them apart.
        if reduced and small.over in large.axes and axis is not met and axis.size > 1:
            home = axis if axis in large.axes and met.size > 1 else home
        if home is None:
            continue
        if lower or _is_crossed(step, small, large, axis, met, home):
            _report_broadcast(step, small, large, axis, met, home, reduced)
            return True
    _note_vector(step, small, large, pairs)
    return lower and (
        _check_channel_vector(step, small, large) or _check_sample_vector(step, small, large)
    )


def _note_vector(step: Step, small: Record, large: Record, pairs: Pairs) -> None:
    """Remember a vector broadcast correctly on a square matrix. It may excuse a later one."""
    varying = [(axis, met) for axis, met in pairs if axis.varies]
    if len(varying) == 1 and large.shape.count(varying[0][0].size) > 1:
        ((axis, met),) = varying
        if alike(axis, met):
            axis.applied |= {(step.op, small.source.op)}
        if len(small.axes) == 1:
            met.applied |= {(step.op, _ANY_VECTOR)}


def _is_crossed(
    step: Step, small: Record, large: Record, axis: Axis, met: Axis, home: Axis
) -> bool:
    """Whether tensors of one rank disagree, though a transpose or a `None` was written by hand."""
    if all(each.among(large.axes) for each in small.axes):
        # A tensor may meet its own transpose, but not with the batch moved, nor as its mask.
        return (
            (len(small.axes) > 2 and axis.root.batch)
            or _masks(small, large)
            or _masks(large, small)
        )
    if axis.root.batch or met.root.batch or (axis.root.asserted and met.root.asserted):
        return len(small.axes) > 2 or met.is_feature
    facing = small.axes[large.axes.index(home)]
    if axis.is_feature or not met.is_feature:
        # Sequence-first against batch-first, with the features in place.
        swapped = len(small.axes) == 3 and {axis, facing} == set(small.axes[:2])
        return swapped and alike(facing, met) and met.role is Role.DATA
    # A layer may make one score for each position, and those are then masked by position.
    return facing.is_feature or met.is_heads or step.op not in _PUTS_SCORES


def _masks(mask: Record, values: Record) -> bool:
    from_data = mask.kind is Kind.MASK and not mask.learned
    return from_data and values.learned and values.kind not in (Kind.MASK, Kind.SCORES)


def _report_broadcast(
    step: Step, small: Record, large: Record, axis: Axis, met: Axis, home: Axis, reduced: bool
) -> None:
    source, op = small.source, step.op
    is_mask = not reduced and (small.kind is Kind.MASK or op in ("masked_fill", "where"))
    is_mask |= op == "scaled_dot_product_attention"
    fact = (
        f"{op} broadcasts {'the mask ' * is_mask}{small} against {large}: its {label(small, axis)} "
        f"belongs with {label(large, home)}, but lands on {label(large, met)}"
    )
    rule = "mask-axis" if is_mask else "axis-mismatch"
    if reduced:
        rule, hint = "keepdim", f"pass keepdim=True to {source}"
    elif small.shape == large.shape:
        hint = "transpose or permute one side, so that the axes agree"
    else:
        hint = "broadcasting starts from the last axis: unsqueeze until each axis meets its own"
        if home is large.axes[0]:
            hint += ", with the batch first"

    def is_meant_for_columns() -> bool:
        """Whether it scales both sides of an adjacency matrix, or iterates a product with it."""
        iterated = op in ("mul", "add") and (op, _ANY_VECTOR) in met.applied
        return iterated or (op, source.op) in axis.applied

    on_square = len(small.axes) == 1 and met.is_feature == home.is_feature
    unless = is_meant_for_columns if on_square else None
    step.flag(rule, fact, hint, causes=[source] * reduced, axes=[axis, met, home], unless=unless)


def _check_channel_vector(step: Step, small: Record, large: Record) -> bool:
    """Report a parameter, or a layer's output, with one value per channel on a map's width."""
    if len(large.axes) < 3 or large.arranged:
        return False
    vector, channels, last = small.axes[-1], large.axes[1], large.axes[-1]
    is_parameter = len(small.axes) == 1 and vector.role is Role.WEIGHT
    per_sample = len(small.axes) == 2 and small.shape[0] == large.shape[0] > 1
    if not (
        (is_parameter or (per_sample and vector.is_feature))
        and channels.is_feature
        and channels.born.op.startswith("conv")
        and not last.is_feature
        and vector.size == channels.size == last.size > 1
    ):
        return False
    ones = ["1"] * (len(large.axes) - 2)
    step.flag(
        "feature-axis",
        f"{step.op} broadcasts {'the parameter ' * is_parameter}{small} along the last axis of "
        f"{large}, whose channels are axis 1",
        f"unsqueeze it, with view({', '.join([*map(str, small.shape[:-1]), '-1', *ones])})",
        causes=[small.source],
    )
    return True


def _check_sample_vector(step: Step, small: Record, large: Record) -> bool:
    """Report values looked up for each sample, as from a noise schedule, on an image's width."""
    if len(small.axes) != 1 or len(large.axes) < 4 or small.shaped.op not in ("getitem", "gather"):
        return False
    (vector,), batch, last = small.axes, large.axes[0], large.axes[-1]
    looked_up = vector.born.time < small.shaped.time and len(vector.born.after) == 1
    if not looked_up or alike(vector, last) or large.arranged:
        return False
    if not all(a.role is Role.DATA and a.size == batch.size > 1 for a in (vector, batch, last)):
        return False
    step.flag(
        "axis-mismatch",
        f"{step.op} broadcasts {small}, one value for each sample, along the last axis of {large} "
        "and not along its batch",
        f"unsqueeze it, with view(-1{', 1' * (len(large.axes) - 1)})",
        causes=[small.shaped],
    )
    return True
