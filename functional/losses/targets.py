"""Checks that a prediction and its target have matching shapes, for the losses and the metrics."""

from __future__ import annotations

from collections.abc import Mapping

from torch import Tensor

from ...shapes.errors import ShapeError, format_dtype, format_shape
from ..creation.conversion import converted


def require_tensors(who: str, **values: object) -> None:
    """Refuse anything but tensors, with a hint for containers and missing targets."""
    for name, value in values.items():
        if isinstance(value, Tensor):
            continue
        if value is None:
            hint = "a batch is a pair (inputs, targets)"
        elif isinstance(value, (Mapping, tuple)):
            hint = f"pick one entry, as in lambda outputs, targets: F.{who}(outputs[...], ...)"
        else:
            hint = f"convert it with torch.as_tensor({name})"
        raise TypeError(
            f"{who}: expected the {name} to be a tensor, got {type(value).__name__}\n  hint: {hint}"
        )


def scores(who: str, prediction: Tensor) -> Tensor:
    """Return a floating prediction in float32 or wider."""
    if not prediction.is_floating_point():
        raise ShapeError(
            f"expected a floating prediction, got {format_dtype(prediction.dtype)}",
            who=who,
            hint="pass the model's output first and the target second, with no argmax or rounding",
        )
    return prediction.float() if prediction.dtype.itemsize < 4 else prediction


def require_same_shape(
    who: str, prediction: Tensor, target: Tensor, names: tuple[str, str] = ("prediction", "target")
) -> None:
    """Refuse a pair whose shapes differ at all, and say which change would make them agree."""
    require_tensors(who, prediction=prediction, target=target)
    if prediction.shape != target.shape:
        raise ShapeError(
            f"{names[0]} {format_shape(prediction.shape)} and {names[1]} "
            f"{format_shape(target.shape)} must have the same shape",
            who=who,
            hint=_shape_hint(tuple(prediction.shape), tuple(target.shape), *names),
        )


def paired(who: str, prediction: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Return a prediction and a target of one shape, in one dtype of at least 32 bits."""
    require_same_shape(who, prediction, target)
    prediction = scores(who, prediction)
    return prediction, target if target.dtype == prediction.dtype else target.to(prediction.dtype)


def vector_axis(who: str, prediction: Tensor, dim: int | None, kind: str = "class") -> int:
    """The axis of `prediction` that holds classes or features, counted from the front."""
    rank = prediction.ndim
    if rank == 2 and dim is None:
        return 1
    if rank >= 2 and dim is not None and -rank <= dim < rank:
        return dim % rank
    shape = format_shape(prediction.shape)
    if rank < 2:
        fact = f"expected a prediction with a batch axis and a {kind} axis, got {shape}"
        hint = "for a single sample, use prediction.unsqueeze(0)"
        if kind == "class" and rank == 1:
            hint = f"for one yes-or-no logit per sample, use binary_cross_entropy; {hint}"
    elif dim is None:
        fact = f"cannot tell which is the {kind} axis of prediction {shape}"
        hint = f"pass dim=1 if it follows the batch, or dim=-1 if it is the last of the {rank}"
    else:
        fact = f"prediction {shape} has no axis {dim}"
        hint = f"pass a dim from {-rank} to {rank - 1}"
    raise ShapeError(fact, who=who, hint=hint)


def class_axis(who: str, prediction: Tensor, dim: int | None) -> int:
    """`vector_axis`, for an axis over which a softmax or an argmax will be taken."""
    axis = vector_axis(who, prediction, dim)
    if prediction.shape[axis] == 1:
        raise ShapeError(
            f"prediction {format_shape(prediction.shape)} has one class, which always wins",
            who=who,
            hint="give the model one output per class, or treat its one logit as a yes or no, "
            "as binary_cross_entropy does",
        )
    return axis


def holds_probabilities(who: str, prediction: Tensor, target: Tensor, axis: int) -> bool:
    """Check that `target` is either class indices or class probabilities, and say which."""
    full = tuple(prediction.shape)
    without = full[:axis] + full[axis + 1 :]
    floating = target.is_floating_point()
    shape = tuple(target.shape)
    if shape == (full if floating else without):
        return floating

    if shape == without:
        hint: str | None = "if these are class indices, use target.long()"
    elif shape == full:
        hint = "if these are one-hot rows, use target.float()"
    elif shape == (*full[:axis], 1, *full[axis + 1 :]):
        hint = f"use target.squeeze({axis}){'.long()' if floating else ''}"
    elif (other := _extra_axis(full, shape)) is not None:
        hint = f"if the classes are on axis {other}, pass dim={other}"
    else:
        hint = _shape_hint(full if floating else without, shape, "prediction", "target")
    raise ShapeError(
        f"prediction {format_shape(full)} needs integer class indices {format_shape(without)} or "
        f"floating probabilities {format_shape(full)}, "
        f"got {format_dtype(target.dtype)} {format_shape(shape)}",
        who=who,
        hint=hint,
    )


def as_weight(who: str, name: str, weight: Tensor | float, prediction: Tensor) -> Tensor:
    """Return a weight on `prediction`'s device, if there is no doubt which axes it belongs to."""
    weight = converted(weight, prediction)
    per_column = weight.ndim == 1 and prediction.ndim == 2
    wanted = prediction.shape[1:] if per_column else prediction.shape
    if weight.ndim == 0 or (
        weight.ndim == len(wanted)
        and all(have == 1 or have == size for have, size in zip(weight.shape, wanted, strict=True))
    ):
        return weight
    raise ShapeError(
        f"{name} {format_shape(weight.shape)} does not fit "
        f"prediction {format_shape(prediction.shape)}",
        who=who,
        hint=f"give {name} the prediction's rank, with size 1 on the axes that it repeats along",
    )


def _extra_axis(longer: tuple[int, ...], shorter: tuple[int, ...]) -> int | None:
    """The last axis whose removal turns `longer` into `shorter`."""
    for axis in reversed(range(len(longer))):
        if longer[:axis] + longer[axis + 1 :] == shorter:
            return axis
    return None


def _shape_hint(
    left: tuple[int, ...], right: tuple[int, ...], first: str, second: str
) -> str | None:
    for longer, shorter, long, short in (left, right, first, second), (right, left, second, first):
        axis = _extra_axis(longer, shorter)
        if axis is not None and longer[axis] == 1:
            return f"use {long}.squeeze({axis}) or {short}.unsqueeze({axis})"
    if _extra_axis(left, right) == len(right) > 0:
        return (
            f"if the {second} holds class indices, expand it with "
            f"torch.nn.functional.one_hot({second}, {left[-1]}), or use a function of classes "
            "such as cross_entropy or accuracy"
        )
    if len(left) == len(right) and sorted(left) == sorted(right):
        return "the sizes agree but their order does not: permute one of them"
    if left and right and left[0] != right[0]:
        return f"their first axes are {left[0]} and {right[0]}: check that both are the batch"
    return None
