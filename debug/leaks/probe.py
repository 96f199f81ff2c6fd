"""Runs a module on altered inputs, each time from the same state and the same random numbers."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ...functional.trees.containers import deep_flatten, deep_new
from ...functional.trees.nodes import Path
from ...graph.module_state import preserved
from ...shapes.broadcasting import axis_index
from ..observer import submodule_calls


@dataclass
class ModuleCall:
    """One call of a module, with copies of the tensors that went in and came out."""

    module: nn.Module
    inputs: dict[Path, Tensor]
    outputs: dict[Path, Tensor] = field(default_factory=dict)
    children: list[ModuleCall] = field(default_factory=list)


class Probe:
    """A module and its inputs. The tensors in `x` that have `count` items along `dim` may vary."""

    def __init__(
        self, module: nn.Module, x: Any, dim: int, kwargs: Mapping[str, Any] | None, training: bool
    ) -> None:
        self.module, self.dim, self.training = module, dim, training
        self.given = dict(x) if isinstance(x, Mapping) else x if isinstance(x, tuple) else (x,)
        self.kwargs = dict(kwargs or {})
        tensors = list(_tensors(self.given).values())
        if not tensors:
            raise TypeError(f"expected a tensor, or a tuple or dict of inputs; got {x!r}")
        self.count = tensors[0].shape[axis_index(dim, tensors[0].shape)]
        generator = torch.Generator().manual_seed(0)
        self._others = {id(t): _other_values(t, generator) for t in tensors if self._varies(t)}

    def run(self, changed: Tensor | None = None, *, deep: bool = False) -> ModuleCall:
        """Run with other values at the `changed` indices. `deep` also records the submodules."""

        def alter(x: Tensor) -> Tensor:
            if changed is None:
                return x
            mask = changed.to(x.device).view(-1, *[1] * (x.ndim - 1 - self.dim % x.ndim))
            return torch.where(mask, self._others[id(x)], x)

        return self._call(deep_new(self.given, lambda x: alter(x) if self._varies(x) else x), deep)

    def run_shorter(self, *, deep: bool = False) -> ModuleCall | None:
        """Run on an input one shorter, to see which axes shrink. None if the module fails."""

        def shorten(x: Any) -> Any:
            return x.narrow(self.dim, 0, self.count - 1) if self._varies(x) else x

        try:
            return self._call(deep_new(self.given, shorten), deep)
        except Exception:
            return None

    def _varies(self, x: Any) -> bool:
        return (
            torch.is_tensor(x) and -x.ndim <= self.dim < x.ndim and x.size(self.dim) == self.count
        )

    def _call(self, given: Any, deep: bool) -> ModuleCall:
        given, kwargs = deep_new((given, self.kwargs), _copy)  # the module may work in place
        args, kwargs = ((), {**given, **kwargs}) if isinstance(given, dict) else (given, kwargs)
        stack = [ModuleCall(self.module, {})]

        def enter(module: nn.Module, arguments: Any) -> None:
            stack[-1].children.append(ModuleCall(module, deep_new(_tensors(arguments), _copy)))
            stack.append(stack[-1].children[-1])

        def leave(result: Any) -> None:
            stack.pop().outputs = deep_new(_tensors(result), _copy)

        calls = submodule_calls(self.module, enter, leave) if deep else nullcontext()
        with preserved(self.module, given, training=self.training), torch.no_grad(), calls:
            stack[0].outputs = deep_new(_tensors(self.module(*args, **kwargs)), _copy)
        return stack[0]


def _tensors(tree: Any) -> dict[Path, Tensor]:
    return {path: x for path, x in deep_flatten(tree)[0].items() if isinstance(x, Tensor)}


def _copy(x: Any) -> Any:
    return x.detach().clone(memory_format=torch.contiguous_format) if torch.is_tensor(x) else x


def _other_values(x: Tensor, generator: torch.Generator) -> Tensor:
    """Values that differ from `x` everywhere, in a range that the module probably accepts."""
    if x.dtype == torch.bool:
        return ~x
    if x.is_complex():
        return torch.complex(_other_values(x.real, generator), _other_values(x.imag, generator))
    finite = x[x.isfinite()]
    low, high = (finite.min().item(), finite.max().item()) if finite.numel() else (0, 1)
    if not x.is_floating_point():  # tokens stay inside the vocabulary
        low, high = map(int, (min(low, 0), max(high, 1)) if low == high else (low, high))
        step = torch.randint(1, high - low + 1, x.shape, generator=generator).to(x.device)
        return (low + (x - low + step) % (high - low + 1)).to(x.dtype)
    # A wider range moves a maximum too. What was positive, or a probability, stays so.
    reach = 2 * max(-low, high)
    low, high = (-reach, reach) if low < 0 else (low / 2, 1 if high <= 1 else reach)
    return (low + (high - low) * torch.rand(x.shape, generator=generator)).to(x)
