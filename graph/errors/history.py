"""Adds to a shape error which layer raised it, and where the sizes at fault came from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from ...ops.table import operation_name
from ...shapes.errors import ShapeError, format_shape
from ..layer import Layer, describe, name_layers
from ..symbol import Node, Symbol, ancestry

# Constructor arguments that set the width of a layer's output, and a layer that changes it.
_WIDTHS = {"filters": "Conv({}, 1)", "units": "Dense({})", "features": "Dense({})"}


def locate(error: ShapeError, stack: Sequence[Node]) -> None:
    """Complete `error`, raised while inferring the last of the nested calls in `stack`."""
    names = _names(stack)
    # Blame the layer for a function that it calls with none of the user's code in between.
    calls = [
        node
        for depth, node in enumerate(stack)
        if depth == 0 or isinstance(node.target, Layer) or node.made_at != stack[depth - 1].made_at
    ]
    *outer, culprit = calls
    history = [f"at {culprit.site}"] if outer and culprit.made_at != outer[-1].made_at else []
    history += [f"inside {label_of(node, names)} at {node.site}" for node in reversed(outer)]

    origins = [
        (value.shape[axis], *_origin(value, axis))
        for value, axis in error.blame
        if isinstance(value, Symbol)
    ]
    origins = [(size, node, option) for size, node, option in origins if not _is_weight(node)]
    for size, node, option in origins:
        given = node.inputs[:1] if option is None else []
        source = "".join(f", given {format_shape(symbol.shape)}" for symbol in given)
        history.append(f"{size} comes from {label_of(node, names)} at {node.site}{source}")
    if any(str(size).startswith("_") for size, _, _ in origins):
        error.hint = 'an unnamed axis agrees with no other; name it in rv.Input, as in "batch 4"'
    if len(origins) == 2 and error.hint is None:
        (wanted, *_), (_, node, option) = sorted(origins, key=lambda o: (bool(o[2]), o[1].serial))
        if option is not None and isinstance(wanted, int):
            projection = _WIDTHS[option].format(wanted)
            name = names.get(node.target, "it")
            error.hint = f"give {name} {wanted} {option}, or project one side with {projection}"
    if earlier := _earlier_call(culprit, stack):
        shapes = " and ".join(format_shape(symbol.shape) for symbol in earlier.inputs)
        history.append(
            f"this layer is shared, and was already called on {shapes} at {earlier.site}"
        )
        error.hint = error.hint or "make a new layer for each place; [layer] * n repeats one"
    if not origins and (recurrent := _last_step_only(culprit)):
        error.hint = f"{names.get(recurrent, 'a layer before')} gives only its last step; " + (
            "for all of them, leave its return_sequences=True"
        )
    error.within(label_of(culprit, names), *history).located = True


def _earlier_call(culprit: Node, stack: Sequence[Node]) -> Node | None:
    """A call of the same layer, on other shapes, that sized its weights."""
    if not getattr(culprit.target, "_weights", None):
        return None
    calls = [*ancestry(stack[:1]), *(inner for node in stack for inner in node.inner)]
    first = next((node for node in calls if node.target is culprit.target), culprit)
    is_alike = [x.shape for x in first.inputs] == [x.shape for x in culprit.inputs]
    return None if is_alike else first


def _last_step_only(node: Node) -> Any:
    """The recurrent layer before `node` that returns only its last step, if there is one."""
    while node.inputs and node.inputs[0].ndim == 2:
        node = node.inputs[0].node
        layers = node.target.modules() if isinstance(node.target, Layer) else ()
        if any(getattr(layer, "return_sequences", True) is False for layer in layers):
            return node.target
    return None


def _names(stack: Sequence[Node]) -> dict[nn.Module, str]:
    """The names that the layers so far would have in a model, with paths to those inside them."""
    names: dict[nn.Module, str] = {}
    for layer, name in name_layers(node.target for node in ancestry(stack[:1])).items():
        for path, module in layer.named_modules(prefix=name):
            names.setdefault(module, path)
    return names


def label_of(node: Node, names: dict[Any, str]) -> str:
    if node.target is None:
        name = node.kwargs.get("name")
        return f"the input {name}" if name else "the input"
    if isinstance(node.target, Layer):
        return describe(node.target, names.get(node.target))
    return operation_name(node.target)


def _is_weight(node: Node) -> bool:
    return node.target is None and "name" not in node.kwargs


def _origin(symbol: Symbol, axis: int) -> tuple[Node, str | None]:
    """The call that first gave an axis its size, and the constructor argument that chose it."""
    size = symbol.shape[axis]
    axis %= symbol.ndim
    while True:
        node = symbol.node
        source = _source(symbol, axis)
        for option in _WIDTHS if isinstance(node.target, Layer) else ():
            chosen = vars(node.target).get(option)
            is_width = axis == (1 if option == "filters" else symbol.ndim - 1)
            if isinstance(chosen, int) and chosen == size and (is_width or source is None):
                return node, option
        if source is None:
            return node, None
        symbol, axis = source


def _source(symbol: Symbol, axis: int) -> tuple[Symbol, int] | None:
    """An axis of the same size among a call's inputs, as near to `axis` as there is."""
    candidates = [
        (given, index)
        for given in symbol.node.inputs
        for index, size in enumerate(given.shape)
        if size == symbol.shape[axis]
    ]
    return min(candidates, key=lambda candidate: abs(candidate[1] - axis), default=None)
