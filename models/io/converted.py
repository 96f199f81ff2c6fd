"""The parts of a file that only a converted model has: its tree of containers, and its outputs."""

from __future__ import annotations

from collections import namedtuple
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...functional.trees.nodes import split
from ...graph import Model
from ...graph.submodules.container import Container
from ...shapes.errors import format_dtype
from ..conversion.outputs import Outputs
from . import limits
from .comparison import unsaved_buffers

# Starts the name in a file of a buffer that is not in the `state_dict`.
UNSAVED = "ranvier.buffer."

_DTYPES = {format_dtype(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


def describe_tensor(name: str, tensor: Tensor) -> list[Any]:
    kind = "parameter" if isinstance(tensor, nn.Parameter) else "buffer"
    return [name, kind, list(tensor.shape), format_dtype(tensor.dtype)]


def placeholder(kind: str, shape: list[int], dtype: str) -> Tensor:
    """A meta tensor for what `describe_tensor` described."""
    limits.at_most(len(shape), limits.RANK, "a rank")
    tensor = torch.empty(shape, dtype=_DTYPES[dtype], device="meta")
    return nn.Parameter(tensor, requires_grad=False) if kind == "parameter" else tensor


def describe_members(
    model: Model, refer: Callable[[nn.Module], Any], store: Callable[[str, Tensor], str]
) -> dict[str, Any]:
    """`refer` describes a layer. `store` adds a buffer to the file, and returns its name there."""
    numbers: dict[nn.Module, int] = {}

    def describe(module: nn.Module, prefix: str) -> Any:
        if module is not model and not isinstance(module, Container):
            return refer(module)
        if module in numbers:
            return {"same": numbers[module]}
        constants = model._graph.constants.values() if module is model else ()
        unsaved = unsaved_buffers(module)
        tensors = [
            [key, "unsaved", store(prefix + key, x)] if key in unsaved else describe_tensor(key, x)
            for key, x in (module._parameters | module._buffers).items()
            if x is not None and key not in constants
        ]
        children = module._modules.items()
        record = {
            "class": vars(module).get("_class_name", "Model"),
            "modules": [[k, describe(m, f"{prefix}{k}.")] for k, m in children if m is not None],
            "tensors": tensors,
        }
        numbers[module] = len(numbers)
        return record

    return describe(model, "")  # type: ignore[no-any-return]


def build_members(
    record: Mapping[str, Any], layer: Callable[[Any], nn.Module], read: Callable[[str], Tensor]
) -> nn.Module:
    """The inverse of `describe_members`, on the meta device but for the buffers that are `read`."""
    finished: list[tuple[nn.Module, int]] = []  # with the number of paths in each

    def build(item: Mapping[str, Any], depth: int) -> tuple[nn.Module, int]:
        if "same" in item:
            return finished[int(item["same"])]
        if "layer" in item:
            made = layer(item)
            return made, len([*made.named_modules(remove_duplicate=False)])
        limits.at_most(depth, limits.NESTING, "nesting")
        container, count = Container(str(item["class"])), 1 + len(item["tensors"])
        for key, child in item["modules"]:
            module, size = build(child, depth + 1)
            container.add_module(key, module)
            limits.at_most(count := count + size, limits.CALLS, "steps and layers")
        for key, kind, *details in item["tensors"]:
            tensor = read(*details).clone() if kind == "unsaved" else placeholder(kind, *details)
            if isinstance(tensor, nn.Parameter):
                container.register_parameter(key, tensor)
            else:
                container.register_buffer(key, tensor, persistent=kind != "unsaved")
        finished.append((container, count))
        return finished[-1]

    return build(record, 0)[0]


def saved_outputs(model: Model) -> Any:
    """The container of output slots. A converted model's needs no library's list or mapping."""
    return _portable(model._graph.outputs) if model._is_converted else model._graph.outputs


def _portable(outputs: Any) -> Any:
    parts = split(outputs)
    if parts is None or outputs is None:
        return outputs
    node, children = parts[0], [_portable(child) for child in parts[1]]
    if isinstance(outputs, Mapping) and type(outputs) is not dict:
        return Outputs(zip(node.keys, children, strict=True))
    return children if isinstance(outputs, list) else node.build(children)


def stand_ins(data: Any) -> dict[str, type]:
    """A named tuple for each class of named tuple or dataclass in a file's `outputs`."""
    children = data.values() if isinstance(data, dict) else data if isinstance(data, list) else ()
    found = {name: cls for child in children for name, cls in stand_ins(child).items()}
    if isinstance(data, dict) and "container" in data and data["container"][0].isidentifier():
        name, items = data["container"]
        found[name] = namedtuple(name, [field for field, _ in items])
    return found
