"""Splits a batch into inputs and targets, moves it to the device, and passes it to the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from ...functional.creation.conversion import moved
from ...functional.trees.containers import deep_flatten, format_path
from ...functional.trees.nodes import split
from ...shapes.errors import ShapeError, format_dtype, format_shape


class Batch(NamedTuple):
    """This process's part of a batch.

    When a batch has fewer samples than there are processes, the others must still join each
    collective. They run a copy of the batch with `samples=0`, so that its results are ignored.
    """

    inputs: Any
    targets: Any
    samples: int

    def feed(self, model: Callable[..., Any]) -> Any:
        """Call `model` with tuple inputs by position and dict inputs by keyword."""
        inputs = self.inputs
        if isinstance(inputs, (Tensor, PackedSequence)):
            return model(inputs)
        if isinstance(inputs, (tuple, list)):
            return model(*inputs)
        # A dict with a key that no module can take as a keyword is passed whole.
        if isinstance(inputs, Mapping) and all(isinstance(k, str) and k != "self" for k in inputs):
            return model(**inputs)
        return model(inputs)

    def __str__(self) -> str:
        return f"inputs {_outline(self.inputs)}, targets {_outline(self.targets)}"


def split_batch(batch: Any) -> tuple[Any, Any]:
    """Split what a loader gives into inputs and targets. A lone tensor or dict has no targets."""
    if not isinstance(batch, (tuple, list)) or isinstance(batch, PackedSequence):
        return batch, None
    if len(batch) in (1, 2):
        return batch[0], batch[1] if len(batch) == 2 else None
    raise ValueError(
        f"a batch is a pair (inputs, targets), but this one has {len(batch)} items\n"
        "  hint: group them, as in ((a, b), target)"
    )


def map_leaves(tree: Any, fn: Callable[[Any], Any]) -> Any:
    """`deep_new`, except that a `PackedSequence` is one leaf and not a tuple of four."""
    if isinstance(tree, (Tensor, PackedSequence)) or (parts := split(tree)) is None:
        return fn(tree)
    node, children = parts
    return node.build([map_leaves(child, fn) for child in children])


def map_tensors(tree: Any, fn: Callable[[Tensor], Any]) -> Any:
    """`map_leaves` for the tensors alone."""
    return map_leaves(tree, lambda leaf: fn(leaf) if isinstance(leaf, Tensor) else leaf)


def from_numpy(array: np.ndarray, dtype: torch.dtype) -> Any:
    """An array of numbers as a tensor on the CPU, with float64 as `dtype`. Others stay arrays."""
    if array.dtype.kind not in "biufc":
        return array
    tensor = torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    return tensor.to(dtype) if tensor.dtype is torch.float64 else tensor


def mover(device: torch.device, dtype: torch.dtype) -> Callable[[Any], Any]:
    """Make the function that puts a container on `device`. NumPy's float64 becomes `dtype`."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray):
            leaf = from_numpy(leaf, dtype)
        if isinstance(leaf, Tensor):
            return leaf if leaf.device == device else moved(leaf, device)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return lambda tree: map_leaves(tree, move)


def take_samples(tree: Any, rows: slice, samples: int) -> Any:
    """Keep `rows` of the `samples` in a batch."""
    if isinstance(tree, PackedSequence):
        return pack_sequence(unpack_sequence(tree)[rows], enforce_sorted=False)
    if isinstance(tree, (Tensor, np.ndarray)):
        return tree[rows].contiguous() if isinstance(tree, Tensor) else tree[rows]
    if (parts := split(tree)) is None:
        return tree
    node, children = parts
    plain = all(isinstance(child, (str, int, float)) for child in children)
    if plain and node.kind == "sequence" and len(children) == samples:
        return tree[rows]  # A text or a length for each sample.
    return node.build([take_samples(child, rows, samples) for child in children])


def array_shapes(inputs: Any, targets: Any) -> dict[str, tuple[int, ...]]:
    """The shape of each array by name. Packed and nested sequences have only their first axis."""

    def shape(leaf: Any) -> torch.Size | None:
        if isinstance(leaf, PackedSequence):
            return torch.Size(leaf.batch_sizes[:1].tolist())
        if isinstance(leaf, Tensor):
            return torch.Size([leaf.size(0)]) if leaf.is_nested else leaf.shape
        return torch.Size(leaf.shape) if isinstance(leaf, np.ndarray) else None

    return {
        f"{half}{format_path(path) if path else ''}": tuple(size)
        for half, tree in (("inputs", inputs), ("targets", targets))
        for path, size in deep_flatten(map_leaves(tree, shape))[0].items()
    }


def count_samples(inputs: Any, targets: Any, *, strict: bool) -> int:
    """The size of the first array's first axis. If `strict`, every array must agree with it."""
    shapes = array_shapes(inputs, targets)
    if not shapes:
        raise ValueError(f"the data holds no tensor or array: its inputs are {_outline(inputs)}")
    first, reference = next(iter(shapes.items()))
    for name, shape in shapes.items() if strict else [(first, reference)]:
        if not shape:
            raise ShapeError(f"{name} is a scalar, but needs a first axis that counts the samples")
        if shape[0] != reference[0]:
            raise ShapeError(
                f"{first} {format_shape(reference)} holds {reference[0]} samples, "
                f"but {name} {format_shape(shape)} holds {shape[0]}",
                hint="the first axis of every array counts the samples",
            )
    return int(reference[0])


class _Text(str):
    __repr__ = str.__str__


def _outline(tree: Any) -> str:
    def describe(leaf: Any) -> _Text:
        if isinstance(leaf, Tensor):
            return _Text(f"{format_dtype(leaf.dtype)} {format_shape(leaf.shape)}")
        return _Text(type(leaf).__name__)

    return repr(map_leaves(tree, describe))
