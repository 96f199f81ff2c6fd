"""One batch: its two halves, its way onto the device, and its way into the model."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..functional.containers import deep_flatten, deep_new, format_path
from ..shapes.errors import ShapeError, format_dtype, format_shape


class Batch(NamedTuple):
    """This process's part of a batch.

    `samples` is 0 for a stand-in. When a batch has fewer samples than there are processes, the idle
    ones must still join each collective, so they work on a copy that counts for nothing.
    """

    inputs: Any
    targets: Any
    samples: int

    def feed(self, model: Callable[..., Any]) -> Any:
        """Call `model` with tuple inputs by position and dict inputs by keyword."""
        inputs = self.inputs
        if isinstance(inputs, Tensor):
            return model(inputs)
        if isinstance(inputs, (tuple, list)):
            return model(*inputs)
        # A dict with a key that no module can take as a keyword is passed whole.
        if isinstance(inputs, Mapping) and all(isinstance(k, str) and k != "self" for k in inputs):
            return model(**inputs)
        return model(inputs)

    def __str__(self) -> str:
        return f"inputs {_outline(self.inputs)}, targets {_outline(self.targets)}"


def halves(batch: Any) -> tuple[Any, Any]:
    """Split what a loader gives into inputs and targets. A lone tensor or dict has no targets."""
    if not isinstance(batch, (tuple, list)):
        return batch, None
    if len(batch) in (1, 2):
        return batch[0], batch[1] if len(batch) == 2 else None
    raise ValueError(
        f"a batch is a pair (inputs, targets), but this one has {len(batch)} items\n"
        "  hint: group them, as in ((a, b), target)"
    )


def mover(device: torch.device, dtype: torch.dtype) -> Callable[[Any], Any]:
    """Make the function that puts a container on `device`. NumPy's float64 becomes `dtype`."""
    asynchronous = device.type != "cpu"

    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc":
            native = np.require(leaf, leaf.dtype.newbyteorder("="), ["C", "W"])
            leaf = torch.as_tensor(native, dtype=dtype if native.dtype == np.float64 else None)
        if isinstance(leaf, Tensor):
            return leaf if leaf.device == device else leaf.to(device, non_blocking=asynchronous)
        return leaf.to(device) if hasattr(leaf, "to") else leaf

    return lambda tree: move(tree) if isinstance(tree, Tensor) else deep_new(tree, move)


def count_samples(inputs: Any, targets: Any, *, strict: bool) -> int:
    """The size of the first array's first axis. If `strict`, every array must agree with it."""
    shapes = {
        f"{half}{format_path(path) if path else ''}": tuple(leaf.shape)
        for half, tree in (("inputs", inputs), ("targets", targets))
        for path, leaf in deep_flatten(tree)[0].items()
        if isinstance(leaf, (Tensor, np.ndarray))
    }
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

    return repr(deep_new(tree, describe))
