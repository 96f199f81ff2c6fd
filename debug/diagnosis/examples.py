"""Makes example tensors for inputs that are given as patterns."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...functional.trees.containers import deep_flatten, deep_new, deep_unflatten
from ...functional.trees.nodes import Path
from ...graph.builder import symbolic_arguments
from ...graph.inputs import Input
from ...graph.model import Model
from ...layers.linear import Embedding
from ...shapes.dims import Dim, evaluate
from ..watcher.axes import means_batch
from .comparison import along
from .experiment import Axes

Arguments = tuple[Sequence[Any], Mapping[str, Any]]

_MOST_TOKENS = 6  # fewer than any length, so that an input of lengths is valid too


class Examples:
    """A call's arguments, some of which may be patterns.

    Attributes:
        patterns: Those that are, by path.
    """

    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if isinstance(module, Model) and not args and not kwargs:
            ports = [Input(port.pattern) for port in module._entry.ports]
            args = deep_new(module._entry.arguments, ports.__getitem__)
        args = [symbolic_arguments((x,), {})[0][0] if _has_text(x) else x for x in args]
        self.module = module
        self.leaves, self._structure = deep_flatten((tuple(args), dict(kwargs)))
        self.patterns = {path: x for path, x in self.leaves.items() if isinstance(x, Input)}
        sizes = [size for x in self.patterns.values() for size in x.shape if isinstance(size, Dim)]
        self._names = list(dict.fromkeys(name for size in sizes for name in sorted(size.names)))

    def named_axes(self) -> Axes:
        return {
            path: [axis for axis, size in enumerate(x.shape) if isinstance(size, Dim)]
            for path, x in self.patterns.items()
        }

    def batch_axes(self) -> Axes:
        """The batch axis of each input that has one, if all are patterns and one names it."""
        if any(map(torch.is_tensor, self.leaves.values())):
            return {}
        found = {
            path: [a for a, size in enumerate(x.shape) if means_batch(str(size), a)][:1]
            for path, x in self.patterns.items()
        }
        return {path: axes for path, axes in found.items() if axes}

    def attempts(self, mask: Path | None) -> Iterator[Arguments]:
        """Arguments with small sizes, and then with sizes that survive five halvings."""
        shapes = [x.shape for x in self.leaves.values() if isinstance(x, Input | Tensor)]
        shapes += [weight.shape for weight in self.module.parameters()]
        taken = {size for shape in shapes for size in shape if isinstance(size, int)}
        first = next((x.shape[0] for x in self.patterns.values() if x.ndim), None)
        batch = next((name for name in self._names if means_batch(name, 0)), str(first))
        others = [name for name in self._names if name != batch]
        samples = next(size for size in itertools.count(3, 2) if size not in taken)
        for start, step in [(7, 2), (32, 32), (128, 32)][: 3 if others else 1]:
            free = (n for n in itertools.count(start, step) if n not in taken and n != samples)
            sizes = dict(zip(others, free, strict=False)) | {batch: samples}
            generator = torch.Generator().manual_seed(0)
            made = {
                path: self._tensor(x, sizes, generator, batch if path == mask else None)
                for path, x in self.patterns.items()
            }
            yield deep_unflatten(self._structure, self.leaves | made)

    def _tensor(
        self, x: Input, sizes: dict[str, int], generator: torch.Generator, batch: str | None
    ) -> Tensor:
        """An example for `x`. It is a mask if `batch`, the name of the batch axis, is given."""
        shape = [evaluate(size, sizes) for size in x.shape]
        weights = [*self.module.parameters(), *self.module.buffers()]
        dtype = x.dtype
        if x.pattern.dtype == "float":
            dtype = next((w.dtype for w in weights if w.is_floating_point()), dtype)
        if batch is not None:
            values = _mask(shape, [str(size) == batch for size in x.shape])
        elif dtype == torch.bool:
            values = torch.ones(shape, device="cpu")
        elif dtype.is_floating_point or dtype.is_complex:
            values = torch.randn(shape, generator=generator, device="cpu")
        else:
            rows = _fewest_rows(self.module)  # token 0 is often the padding
            values = torch.randint(
                int(rows > 2), min(rows, _MOST_TOKENS), shape, generator=generator, device="cpu"
            )
        return values.to(weights[0].device if weights else None, dtype)


def _has_text(x: Any) -> bool:
    leaves = deep_flatten(x)[0].values()
    return any(isinstance(leaf, str) for leaf in leaves) and not any(map(torch.is_tensor, leaves))


def _mask(shape: list[int], is_batch: list[bool]) -> Tensor:
    """True where a position is kept. Each sample is a little shorter than the one before."""
    batch = is_batch.index(True) if any(is_batch) else 0
    axis = next((a for a in reversed(range(len(shape))) if a != batch and shape[a] > 1), None)
    if axis is None:
        return torch.ones(shape, device="cpu")
    samples, positions = (torch.arange(shape[each], device="cpu") for each in (batch, axis))
    lengths = (shape[axis] - samples).clamp(min=shape[axis] // 2 + 1)
    kept = along(positions, axis, len(shape)) < along(lengths, batch, len(shape))
    return kept.expand(shape).contiguous()


def _fewest_rows(module: nn.Module) -> int:
    """The size of the smallest embedding table. A table of one row is not for tokens."""
    tables = (
        m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag | Embedding)
    )
    return min((len(table.weight) for table in tables if len(table.weight) > 1), default=2)
