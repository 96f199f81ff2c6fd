"""The base class of initializers, and the checks on their arguments."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..functional.creation.constants import checked_shape
from ..functional.creation.conversion import Device, DType, as_dtype
from ..shapes.errors import format_dtype


class Request(NamedTuple):
    """A call's arguments, checked and with defaults filled in. `device` is where to draw."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    generator: torch.Generator | None
    fans: tuple[float, float]

    @property
    def working_dtype(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def noise(self, sample: Callable[..., Tensor]) -> Tensor:
        """Draw with `torch.rand` or `torch.randn`."""
        # Always drawing float32 makes a seed give the same weights in every dtype.
        noise = sample(
            self.shape, dtype=torch.float32, device=self.device, generator=self.generator
        )
        return noise.to(self.working_dtype)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Initializer:
    """Makes a new tensor of a given shape at each call. `get` turns any callable into one.

    A built-in initializer is plain data: `get(init.name, **init.arguments) == init`.

    Examples:
        >>> init = initializers.normal(0.02)
        >>> init, init.name, init.arguments
        (normal(std=0.02), 'normal', {'std': 0.02, 'mean': 0.0})
        >>> init((3, 4)).shape
        torch.Size([3, 4])
    """

    _needs_floats: ClassVar[bool] = True

    def __call__(
        self,
        shape: Sequence[int] | int,
        *,
        dtype: DType = None,
        device: Device = None,
        generator: torch.Generator | None = None,
        fans: tuple[float, float] | None = None,
    ) -> Tensor:
        """Draw a tensor.

        Args:
            shape: For a weight, `(out, in, *kernel)`.
            dtype: By default, torch's default float.
            device: By default, torch's default device. On `"meta"` nothing is drawn.
            generator: The source of randomness, in place of the global one. Values are drawn on
                its device and then moved, so a seed gives the same values everywhere.
            fans: How many inputs feed each output, and how many outputs each input feeds.
                By default they are read from `shape`.
        """
        if isinstance(shape, Tensor):
            raise TypeError(f"{self!r}: expected a shape, got a tensor; pass its .shape")
        size = torch.Size(checked_shape(repr(self), shape))
        dtype = as_dtype(dtype) or torch.get_default_dtype()
        device = torch.get_default_device() if device is None else torch.device(device)
        if self._needs_floats and not dtype.is_floating_point:
            raise ValueError(f"{self!r}: expected a floating dtype, got {format_dtype(dtype)}")
        if device.type == "meta" or size.numel() == 0:
            return torch.empty(size, dtype=dtype, device=device)

        fans = _fans_of(size) if fans is None else fans
        if len(fans) != 2 or min(fans) <= 0:
            raise ValueError(f"{self!r}: expected two positive fans (in, out), got {fans}")
        source = device if generator is None else generator.device
        values = self._draw(Request(size, dtype, source, generator, fans))
        return values.to(device, dtype).contiguous()

    @property
    def name(self) -> str:
        """The name that `get` knows this initializer by."""
        return type(self).__name__

    @property
    def arguments(self) -> dict[str, Any]:
        """Every argument, defaults included."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *self.arguments.values()))

    def __repr__(self) -> str:
        fields = [(field, getattr(self, field.name)) for field in dataclasses.fields(self)]
        given = [f"{field.name}={value!r}" for field, value in fields if value != field.default]
        return f"{self.name}({', '.join(given)})"

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type != "float":
                continue
            if not isinstance(value, numbers.Real):
                # Most often this is a shape: `he_normal((3, 4))`.
                raise TypeError(
                    f"{self.name}: {field.name} must be a number, got {value!r}; "
                    f"to draw a tensor, write {self.name}(...)(shape)"
                )
            if not math.isfinite(value):
                raise ValueError(f"{self.name}: {field.name} must be finite, got {value}")
            if field.name in ("scale", "std") and value < 0:
                raise ValueError(f"{self.name}: {field.name} must not be negative, got {value}")
            object.__setattr__(self, field.name, float(value))

    def _draw(self, request: Request) -> Tensor:
        raise NotImplementedError


def _fans_of(shape: torch.Size) -> tuple[int, int]:
    if len(shape) < 2:
        return shape.numel(), shape.numel()
    kernel = shape[2:].numel()
    return shape[1] * kernel, shape[0] * kernel
