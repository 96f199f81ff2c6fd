"""When a scalar is read from its device, and how several are read in one transfer."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from ...optimizers.leaves import Scalar


def reads_later(device: torch.device) -> bool:
    """Whether scalars stay on `device` until they are needed, since a read would wait for it."""
    return device.type not in ("cpu", "mps")  # MPS has no float64 to keep sums in.


def kept(value: Scalar) -> Scalar:
    """`value` as a number, or as a float64 tensor if its device is read later."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().double() if reads_later(value.device) else value.item()


def stacked(values: Sequence[Scalar], device: torch.device) -> Tensor:
    """`values` as one vector on `device`, with no wait for it."""
    dtype = torch.float32 if device.type == "mps" else torch.float64
    return torch.stack(
        [
            x.detach().to(device, dtype)
            if isinstance(x, Tensor)
            else torch.full((), x, dtype=dtype, device=device)
            for x in values
        ]
    )


def read(values: Sequence[Scalar]) -> list[float]:
    """`values` as floats, in one transfer."""
    if not (tensors := [value for value in values if isinstance(value, Tensor)]):
        return list(map(float, values))
    numbers = iter(torch.stack([x.to(tensors[0].device, torch.float64) for x in tensors]).tolist())
    return [next(numbers) if isinstance(value, Tensor) else float(value) for value in values]
