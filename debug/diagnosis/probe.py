"""Runs a module on altered inputs, each time from the same state and the same random numbers."""

from __future__ import annotations

import random
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from ...functional.trees.containers import deep_flatten, deep_unflatten
from ...functional.trees.nodes import Path
from ...graph.module_state import preserved
from .comparison import Tolerance

Tensors: TypeAlias = dict[Path, Tensor]

_RANDOM_STATES = 8  # a rare random choice, such as dropping a sample's branch, shows in one of them


class Probe:
    """A module and its arguments, ready to be run with some of the tensors replaced.

    Attributes:
        inputs: The tensors among the arguments. A path starts with 0 and a position, or with 1
            and a keyword.
    """

    def __init__(
        self,
        module: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        tolerance: Tolerance,
        *,
        training: bool = False,
    ) -> None:
        self.module, self.tolerance, self.training = module, tolerance, training
        self.leaves, self._structure = deep_flatten((tuple(args), dict(kwargs)))
        self.inputs = {path: x for path, x in self.leaves.items() if isinstance(x, Tensor)}
        self._reads: dict[frozenset[Path], bool] = {}

    def call(self, inputs: Tensors, around: AbstractContextManager[Any] | None = None) -> Any:
        """What the module returns for `inputs`. It gets copies, since it may work in place."""
        copies = {path: _copy(x) for path, x in inputs.items()}
        args, kwargs = deep_unflatten(self._structure, self.leaves | copies)
        state = preserved(self.module, inputs, training=self.training)
        with state, torch.no_grad(), around or nullcontext():
            return self.module(*args, **kwargs)

    def run(self, inputs: Tensors, around: AbstractContextManager[Any] | None = None) -> Tensors:
        """Copies of the tensors that the module returns for `inputs`."""
        return {path: _copy(x) for path, x in tensors_by_path(self.call(inputs, around)).items()}

    @cached_property
    def outputs(self) -> Tensors:
        """The outputs for the inputs as given."""
        return self.run(self.inputs)

    @cached_property
    def repeats(self) -> bool:
        """Whether a second run from the same state gives the same outputs."""
        return self._is_as_before(self.run(self.inputs))

    @cached_property
    def is_random(self) -> bool:
        """Whether the outputs depend on the random state."""
        devices = {torch.device("cpu"), *(x.device for x in self.outputs.values())}
        with preserved(self.module, (self.inputs, self.outputs), copy_buffers=False):
            for _ in range(_RANDOM_STATES):
                random.random()
                np.random.random(101)
                for device in devices:
                    torch.rand(101, device=device)
                if not self._is_as_before(self.run(self.inputs)):
                    return True
        return False

    def reads(self, paths: Iterable[Path]) -> bool:
        """Whether the outputs depend on any of these arguments, which are not tensors."""
        key = frozenset(paths)
        if key not in self._reads:
            leaves = self.leaves | dict.fromkeys(key, object())
            args, kwargs = deep_unflatten(self._structure, leaves)
            other = Probe(self.module, args, kwargs, self.tolerance, training=self.training)
            try:
                self._reads[key] = not self._is_as_before(other.outputs)
            except Exception:
                self._reads[key] = True
        return self._reads[key]

    def _is_as_before(self, outputs: Tensors) -> bool:
        return outputs.keys() == self.outputs.keys() and not any(
            self.tolerance.differ(x, outputs[path]) for path, x in self.outputs.items()
        )


def tensors_by_path(tree: Any) -> Tensors:
    return {path: x for path, x in deep_flatten(tree)[0].items() if isinstance(x, Tensor)}


def is_dense(x: Tensor) -> bool:
    """Whether `x` has one shape, and values that can be read by index."""
    return x.layout == torch.strided and not (x.is_nested or x.is_quantized or x.is_meta)


def _copy(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format) if is_dense(x) else x


def other_values(x: Tensor, generator: torch.Generator) -> Tensor:
    """Values that differ from `x` everywhere, in a range that the module probably accepts."""
    if x.dtype == torch.bool:
        return ~x
    if x.is_complex():
        return torch.complex(other_values(x.real, generator), other_values(x.imag, generator))
    finite = x[x.isfinite()]
    low, high = (finite.min().item(), finite.max().item()) if finite.numel() else (0, 1)
    if not x.is_floating_point():  # tokens stay inside the vocabulary
        low, high = map(int, (min(low, 0), max(high, 1)) if low == high else (low, high))
        step = torch.randint(1, high - low + 1, x.shape, generator=generator, device="cpu").to(
            x.device
        )
        return (low + (x - low + step) % (high - low + 1)).to(x.dtype)
    # A wider range moves a maximum too. What was positive, or a probability, stays so.
    reach = 2 * max(-low, high)
    low, high = (-reach, reach) if low < 0 else (low / 2, 1 if high <= 1 else reach)
    return (low + (high - low) * torch.rand(x.shape, generator=generator, device="cpu")).to(x)
