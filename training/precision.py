"""Mixed precision: autocast, with loss scaling for float16."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch import nn

from ..shapes.errors import format_dtype
from .options import require_choice

PrecisionName = Literal["float32", "bfloat16", "float16"] | torch.dtype | None

_DTYPES = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Precision:
    """The dtype that forward passes run in. The weights keep theirs.

    Without a `name`, it is that of the caller's own autocast.
    """

    def __init__(self, name: PrecisionName, device: torch.device) -> None:
        key = "float32" if name is None else format_dtype(name)
        require_choice("precision", key, _DTYPES)
        self._inherited = name is None and torch.is_autocast_enabled(device.type)
        self.dtype = torch.get_autocast_dtype(device.type) if self._inherited else _DTYPES[key]
        self.device = device

    def suspended(self) -> contextlib.AbstractContextManager[Any]:
        """Turn off the caller's autocast, for backward passes, the optimizer and the metrics."""
        return _clearing_cache(torch.autocast(self.device.type, enabled=False, cache_enabled=False))

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """The context of one forward pass."""
        if self.dtype is None:
            return contextlib.nullcontext()
        return _clearing_cache(torch.autocast(self.device.type, self.dtype, cache_enabled=True))

    def scaler(self, model: nn.Module) -> torch.amp.GradScaler:
        """A `GradScaler` that is enabled only for float16."""
        enabled = self.dtype is torch.float16
        if enabled and self._inherited:
            # `GradScaler` refuses float16 weights, and the caller did not ask for loss scaling.
            enabled = not any(p.requires_grad and p.dtype is self.dtype for p in model.parameters())
        return torch.amp.GradScaler(self.device.type, enabled=enabled)


@contextlib.contextmanager
def _clearing_cache(autocast: torch.autocast) -> Iterator[None]:
    """torch clears its cache of cast weights only on leaving the outermost autocast: too late."""
    torch.clear_autocast_cache()
    try:
        with autocast:
            yield
    finally:
        torch.clear_autocast_cache()
