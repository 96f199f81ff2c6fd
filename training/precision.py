"""Mixed precision: autocast, with loss scaling for float16."""

from __future__ import annotations

import contextlib
from typing import Any, Literal

import torch

from ..shapes.errors import format_dtype
from .options import require_choice

PrecisionName = Literal["float32", "bfloat16", "float16"] | torch.dtype | None

_DTYPES = {"float32": None, "bfloat16": torch.bfloat16, "float16": torch.float16}


class Precision:
    """The dtype that forward passes run in. The weights keep theirs."""

    def __init__(self, name: PrecisionName, device: torch.device) -> None:
        key = "float32" if name is None else format_dtype(name)
        require_choice("precision", key, _DTYPES)
        self.dtype = _DTYPES[key]
        self.device = device

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self.dtype is None:
            return contextlib.nullcontext()
        return torch.autocast(self.device.type, self.dtype)

    def scaler(self) -> torch.amp.GradScaler:
        """A scaler that keeps float16's small gradients from vanishing, and else does nothing."""
        return torch.amp.GradScaler(self.device.type, enabled=self.dtype is torch.float16)
