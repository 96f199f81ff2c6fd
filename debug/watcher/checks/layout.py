"""Layers and losses that take positions for features or classes, because the sizes agree."""

from collections.abc import Iterable

import torch

from ....ops.signature import Role
from ..axes import Axis, Use, leaves
from ..history import oldest
from ..records import Record
from ..step import Step, is_readable
from . import reshape
from .pairing import label
from .subscriptions import check, check_pairs


def layer_features(axes: Iterable[Axis]) -> list[Axis]:
    """Those of `axes` that are all the features of a layer."""
    return [axis for axis in axes if axis.is_feature and axis.whole is None and axis.size > 1]


@check("linear recurrent multi_head_attention", "feature-axis")
def _last_axis(step: Step) -> None:
    check_features(step, step.first, len(step.first.axes) - 1)


@check("convolution")
def _channels(step: Step) -> None:
    x, kernel = step.first, step.operand("weight").shape[2:]
    # A kernel of one over the tokens is how mixers are written, so only wider ones are checked.
    check_features(step, x, len(x.axes) - len(kernel) - 1, anywhere=kernel == (1,))


@check("normalization")
def _normalized_axis(step: Step) -> None:
    x, shape = step.first, step.arguments.get("normalized_shape")
    # Without parameters or statistics, a norm may be meant for any axis.
    if len(step.records) > 1 and (shape is None or isinstance(shape, int) or len(shape) == 1):
        check_features(step, x, 1 if shape is None else len(x.axes) - 1)


@check("attention")
def _keys(step: Step) -> None:
    check_keys(step, step.operand("key"), step.operand("key").axes[-2])


def check_features(step: Step, x: Record, dim: int, *, anywhere: bool = False) -> None:
    """Check the axis that a layer takes for its input features.

    Args:
        anywhere: Whether this layer is also used to mix positions where they lie.
    """
    axis = x.axes[dim]
    if reshape.check_used(step, (axis,), Use.FEATURES) or axis.size == 1:
        return
    if axis.root.batch and len(x.axes) > 1 and not (axis.root.is_batch_by_letter and x.arranged):
        step.flag(
            "feature-axis",
            f"{step.op} takes the batch, axis {dim} of {x}, for its features or channels",
            "an axis is missing or out of place: unsqueeze, transpose or permute the input",
            axes=[axis],
        )
    # After a permutation, the layout is taken to be what the program wants.
    if axis.role is not Role.DATA or (axis.parts and any(p.is_feature for p in axis.parts)):
        return
    if x.arranged or anywhere:
        return
    for features in layer_features(x.axes):
        born = features.born
        # An axis that was made after the features, by a stack or an unfold, was put there to use.
        came_through = all(oldest(part).born.time < born.time for part in leaves([axis]))
        if features.size == axis.size and came_through and born.op != "one_hot":
            step.flag(
                "feature-axis",
                f"{step.op} takes axis {dim} of {x} for its features or channels, but {born.op} "
                f"at {born.place} put them on axis {x.axes.index(features)}",
                f"use transpose({x.axes.index(features)}, {dim}) or permute first",
                causes=[born],
                axes=[axis, features],
            )
            return


def check_class_axis(step: Step, logits: Record, target: Record, dim: int) -> bool:
    """Report a loss whose class axis holds positions, while a layer's units lie elsewhere."""
    classes = logits.axes[dim]
    if classes.role is not Role.DATA or any(part.is_feature for part in classes.parts):
        return False
    for units in layer_features(leaves(logits.axes)):
        # Otherwise each unit may rightly point at a position, as a span's start and end do.
        where = next(i for i, axis in enumerate(logits.axes) if units.among([axis]))
        soft = target.shape == logits.shape
        if (
            sums_to_one(step, target, where) and not sums_to_one(step, target, dim)
            if soft
            else units.size == classes.size
        ):
            step.flag(
                "class-axis",
                f"{step.op} reads the classes from axis {dim} of {logits}, but the {units.size} "
                f"units of {units.born} are in axis {where}",
                f"move the class axis to position {dim} with transpose or permute",
                causes=[units.born],
                axes=[classes, units],
            )
            return True
    return False


@check_pairs("class-axis")
def _one_hot(step: Step, first: Record, second: Record) -> None:
    """Report one-hot labels whose classes are last, against scores whose classes are not."""
    if first.shape != second.shape or len(first.axes) < 3:
        return
    for labels, scores in ((first, second), (second, first)):
        classes, channels = labels.axes[-1], scores.axes[1]
        crossed = channels.is_feature and not (
            scores.axes[-1].is_feature or labels.axes[1].is_feature
        )
        if classes.born.op == "one_hot" and classes.size == channels.size and crossed:
            step.flag(
                "class-axis",
                f"{step.op} pairs one-hot labels of {labels}, whose class axis is last, "
                f"with scores of {scores}, whose class axis is 1",
                "move the labels' class axis with permute or movedim(-1, 1)",
                causes=[classes.born],
            )


def sums_to_one(step: Step, target: Record, dim: int) -> bool:
    """Whether soft targets are distributions along `dim`."""
    if target not in step.records or not is_readable(tensor := step.tensor(target)):
        return False
    return bool(torch.all((tensor.detach().float().sum(dim) - 1).abs() < 1e-2))


def check_keys(step: Step, record: Record, keys: Axis) -> None:
    """Report attention that runs along the heads, with the sequence left among its batch axes."""
    if len(record.axes) != 4 or keys.size == 1:
        return
    split = keys.root
    if split.is_heads and record.axes[1].role is Role.DATA and len(split.born.after) == 4:
        step.flag(
            "axis-mismatch",
            f"{step.op} attends across the heads of {record}, which {split.born.op} split off at "
            f"{split.born.place}, and not along the sequence",
            "use transpose(1, 2) on the queries, keys and values",
            causes=[split.born],
            axes=[keys, record.axes[1]],
        )


@check("gather")
def _gather(step: Step) -> None:
    """Report a gather of one unit per sample that runs along the samples."""
    record, index = step.first, step.operand("index")
    if len(record.axes) != 2 or index.shape != (record.shape[0], 1) or step.dim() != 0:
        return
    units = record.axes[1]
    if (
        step.op == "gather"
        and units.is_feature
        and units.size > 1
        and not record.axes[0].is_feature
    ):
        step.flag(
            "class-axis",
            f"gather picks along the batch of {record}, and reads only the first of its "
            f"{label(record, units)}",
            "pass dim=1",
        )
