"""Lets any torch module be used in a model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

from .layer import Layer


class Wrap(Layer):
    """Use a plain `torch.nn.Module` as a layer. Its weights are kept, under `module.`.

    Args:
        module: It is traced with fake tensors, which neither computes nor changes anything.
        output_shape: For a module that cannot be traced. It takes the call's arguments and returns
            the output's shape, or `rv.Spec`s.

    Examples:
        >>> L.Wrap(nn.Linear(4, 2))(rv.Input("batch 4")).shape
        (batch, 2)
    """

    def __init__(
        self,
        module: nn.Module,
        *,
        output_shape: Callable[..., Any] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        if not isinstance(module, nn.Module):
            raise TypeError(
                f"Wrap takes an nn.Module, not {module!r}; for a function, see L.Lambda"
            )
        self.module = module
        self.output_shape = output_shape

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)
