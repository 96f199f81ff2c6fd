"""The likely fix for a wrong size, worked out from the operation that produced it."""

from __future__ import annotations

from ....ops.signature import Role
from ....shapes.errors import format_shape
from ..axes import Axis, Event, leaves
from ..history import RECURRENT, is_joined, lineage, rounded
from ..records import Record

_SPLITS = frozenset({"chunk", "split", "split_with_sizes", "tensor_split"})
_BY_OPERATOR = {
    "getitem": "only one side was sliced: slice, or shift, both alike",
    "one_hot": "pass num_classes to one_hot, which otherwise stops at the largest label",
    "pad": "pad takes its amounts from the last axis backwards: check their order",
}


def for_mismatch(first: Record, second: Record, ours: Axis, theirs: Axis) -> str:
    """The hint for two axes whose sizes had to be equal."""
    small, large = sorted((ours, theirs), key=lambda axis: axis.size)
    ancestors = [each for axis in (ours, theirs) for each in lineage(axis) if each.source]
    lossy = rounded(ours) or rounded(theirs)
    if lossy and lossy.source and large.size - small.size < small.size / 2:
        return (
            f"{lossy.born.op} rounded {lossy.source.size} to {lossy.size}: pad or crop the input "
            "to a size that its strides divide, or interpolate to the other side's size"
        )
    if sorted(first.shape) == sorted(second.shape) or (
        (ours.is_heads and theirs.size in first.shape)
        or (theirs.is_heads and ours.size in second.shape)
    ):
        return "one side needs a transpose or permute"
    if hint := _reduced_away(first, theirs.size) or _reduced_away(second, ours.size):
        return hint
    if any(each.born.op.startswith("conv_transpose") for each in ancestors):
        return "set the transposed convolution's padding or output_padding, or interpolate"
    if any(each.born.op.startswith("conv") for each in ancestors):
        return "a convolution's padding or stride changed this size on one side only"
    if small.size == 1:
        return "this does not broadcast: expand or repeat the axis of size one"
    operators = [axis.born.op for axis in leaves((ours, theirs)) if axis.size > 1]
    if operator := next((op for op in operators if op in _BY_OPERATOR), None):
        return _BY_OPERATOR[operator]
    if ours.is_feature and theirs.is_feature:
        return "give both layers the same number of features, or project one side"
    table, other = (first, second) if large is ours else (second, first)
    is_shared = len(table.axes) < len(other.axes) or table.shape[0] == 1
    if is_shared and small.role is Role.DATA and not large.is_feature:
        return f"if {table} is made for the longest input, slice it to {small.size}"
    return "make the two sizes agree"


def _reduced_away(x: Record, size: int) -> str | None:
    if x.is_reduction and x.over and x.over.size == size:
        return f"{x.source} removed the axis of {size}: pass it another dim"
    return None


def for_lost_width(x: Record, axis: Axis, wanted: int) -> tuple[str, Event] | None:
    """The hint, and the operation to blame, if a reduction, split or pool changed the features."""
    if hint := _reduced_away(x, wanted):
        return hint, x.shaped
    for each in x.axes:
        was = each.source
        if was and each.born.op in _SPLITS and each is not axis:
            if was.size * wanted == each.size * axis.size:
                return f"{each.born} cut axis {x.axes.index(each)}: pass dim=-1", each.born
        elif was and each is axis and was.size == wanted and "pool" in each.born.op:
            return f"{each.born} pooled the features: transpose or permute before it", each.born
    return None


def for_other_width(x: Record, axis: Axis, wanted: int, option: str) -> str:
    """The hint to set a layer's `option` to the input's size, with the likely cause."""
    hint = f"set {option}={axis.size}"
    if axis.born.op in RECURRENT and axis.size == 2 * wanted:
        return f"{hint}: a bidirectional layer doubles its features"
    if len(x.axes) == 1 and len(axis.parts) > 1 and axis.size == axis.parts[0].size * wanted:
        return "the batch was flattened too: use flatten(1)"
    if axis.size == 1 and option == "in_channels":
        return f"{hint}, or repeat the one channel"
    if is_joined(axis) and axis.source and axis.source.size == wanted:
        return f"{hint}, or use stack or a sum instead of {axis.born.op}"
    return hint


def for_broadcast(first: Record, second: Record) -> str | None:
    """The hint to unsqueeze a tensor whose sizes all occur, in order, in the other."""
    small, large = sorted((first, second), key=lambda record: len(record.axes))
    wanted, index = [size for size in small.shape if size > 1], []
    for size in large.shape:
        index.append(":" if wanted[:1] == [size] else "None")
        wanted = wanted[index[-1] == ":" :]
    if wanted or len(small.axes) == len(large.axes):
        return None
    source = small.source
    if small.is_reduction and source.before == large.shape:
        return f"pass keepdim=True to {source}"
    squeezed = format_shape(size for size in small.shape if size > 1)
    return (
        "broadcasting starts from the last axis: unsqueeze, "
        f"by indexing {squeezed} with [{', '.join(index)}]"
    )
