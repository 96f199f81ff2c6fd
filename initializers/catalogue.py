"""The built-in initializers. They are classes with lower-case names, used like functions."""

from __future__ import annotations

import math
import numbers
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, get_args

import torch
from torch import Tensor

from ..shapes.errors import ShapeError, format_dtype, format_shape, unknown_name
from .base import Initializer, Request

Mode = Literal["fan_in", "fan_out", "fan_avg"]
Distribution = Literal["uniform", "normal", "truncated_normal"]

# The standard deviation that is left when a standard normal is cut off at -2 and 2.
_TRUNCATED_STD = math.sqrt(1 - 4 * math.exp(-2) / math.sqrt(math.tau) / math.erf(math.sqrt(2)))


@dataclass(frozen=True, repr=False, eq=False)
class full(Initializer):
    """Fill with `value`.

    Examples:
        >>> initializers.full(0.5)((3,))
        tensor([0.5000, 0.5000, 0.5000])
    """

    value: int | float
    _needs_floats = False

    def __post_init__(self) -> None:
        if not isinstance(self.value, numbers.Real):
            raise TypeError(f"full: value must be a number, got {self.value!r}")
        plain = int if isinstance(self.value, numbers.Integral) else float
        object.__setattr__(self, "value", plain(self.value))

    def _draw(self, request: Request) -> Tensor:
        dtype = request.dtype
        if self.value % 1 and not (dtype.is_floating_point or dtype.is_complex):
            raise ValueError(f"{self!r}: {format_dtype(dtype)} cannot hold {self.value}")
        return torch.full(request.shape, self.value, dtype=dtype, device=request.device)


class zeros(Initializer):
    """Fill with 0."""

    _needs_floats = False

    def _draw(self, request: Request) -> Tensor:
        return full(0)._draw(request)


class ones(Initializer):
    """Fill with 1."""

    _needs_floats = False

    def _draw(self, request: Request) -> Tensor:
        return full(1)._draw(request)


@dataclass(frozen=True, repr=False, eq=False)
class identity(Initializer):
    """Make a layer pass its input on, times `gain`.

    A matrix gets `gain` on its diagonal. A convolution gets that matrix at the centre of its
    kernel, once for each group.

    Examples:
        >>> initializers.identity()((2, 3))
        tensor([[1., 0., 0.],
                [0., 1., 0.]])
    """

    gain: float = 1.0

    def _draw(self, request: Request) -> Tensor:
        kernel, groups = _matrix_shape(self, request)[2:], _groups(request)
        weight = torch.zeros(request.shape, dtype=request.dtype, device=request.device)
        centre = weight
        for size in kernel:
            centre = centre.select(2, (size - 1) // 2)  # "same" pads less before than after
        centre.unflatten(0, (groups, -1)).diagonal(dim1=1, dim2=2).fill_(self.gain)
        return weight


@dataclass(frozen=True, repr=False, eq=False)
class uniform(Initializer):
    """Draw uniformly from `-scale` to `scale`."""

    scale: float = 0.01

    def _draw(self, request: Request) -> Tensor:
        return request.noise(torch.rand).sub_(0.5).mul_(2 * self.scale)


@dataclass(frozen=True, repr=False, eq=False)
class normal(Initializer):
    """Draw from a normal distribution."""

    std: float = 0.01
    _: KW_ONLY
    mean: float = 0.0

    def _draw(self, request: Request) -> Tensor:
        return request.noise(torch.randn).mul_(self.std).add_(self.mean)


@dataclass(frozen=True, repr=False, eq=False)
class truncated_normal(Initializer):
    """Draw from a normal distribution with its tails cut off.

    Args:
        std: The standard deviation before the cut. The default bounds leave 0.88 of it.
        mean: The mean before the cut.
        lower: The lower bound, in standard deviations from the mean. (torch's are absolute.)
        upper: The upper bound, likewise.

    Examples:
        >>> bool(initializers.truncated_normal(0.02)((1000,)).abs().max() <= 0.04)
        True
    """

    std: float = 0.01
    _: KW_ONLY
    mean: float = 0.0
    lower: float = -2.0
    upper: float = 2.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.lower >= self.upper:
            raise ValueError(f"{self!r}: lower must be less than upper")
        if self.lower > 10 or self.upper < -10:
            raise ValueError(f"{self!r}: the bounds must come within 10 standard deviations of 0")

    def _draw(self, request: Request) -> Tensor:
        # Probabilities are finer near 0 than near 1, so the upper tail is drawn as its mirror.
        sign = -1 if self.lower > 0 else 1
        lower, upper = sorted((sign * self.lower, sign * self.upper))
        start, stop = (math.erfc(-bound / math.sqrt(2)) / 2 for bound in (lower, upper))
        # The minimum is half of `rand`'s step, so that 0 does not map to a very distant bound.
        quantile = request.noise(torch.rand).clamp_(min=2**-25).mul_(stop - start).add_(start)
        values: Tensor = torch.special.ndtri(quantile.clamp_(max=1 - 2**-24), out=quantile)
        return values.clamp_(lower, upper).mul_(sign * self.std).add_(self.mean)


@dataclass(frozen=True, repr=False, eq=False)
class variance_scaling(Initializer):
    """Draw with mean 0 and variance `scale / fan`.

    Args:
        scale: The variance for a fan of 1.
        mode: Which fan to use: `"fan_in"`, `"fan_out"` or their mean, `"fan_avg"`.
        distribution: `"uniform"`, `"normal"`, or `"truncated_normal"`, which is cut at two
            standard deviations and widened to keep the variance.

    Examples:
        >>> weight = initializers.variance_scaling(4.0, mode="fan_out")((400, 300))
        >>> round(weight.std().item(), 2)
        0.1
    """

    scale: float = 1.0
    _: KW_ONLY
    mode: Mode = "fan_in"
    distribution: Distribution = "truncated_normal"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.mode not in get_args(Mode):
            raise unknown_name("mode", self.mode, get_args(Mode))
        if self.distribution not in get_args(Distribution):
            raise unknown_name("distribution", self.distribution, get_args(Distribution))

    def _draw(self, request: Request) -> Tensor:
        fan_in, fan_out = request.fans
        fan = {"fan_in": fan_in, "fan_out": fan_out, "fan_avg": (fan_in + fan_out) / 2}[self.mode]
        std = math.sqrt(self.scale / fan)
        if self.distribution == "uniform":
            return uniform(math.sqrt(3) * std)._draw(request)
        if self.distribution == "normal":
            return normal(std)._draw(request)
        return truncated_normal(std / _TRUNCATED_STD)._draw(request)


@dataclass(frozen=True, repr=False, eq=False)
class _Preset(Initializer):
    """`variance_scaling` with its mode and distribution chosen."""

    scale: float = 1.0
    _mode: ClassVar[Mode]
    _distribution: ClassVar[Distribution]

    def _draw(self, request: Request) -> Tensor:
        scaling = variance_scaling(self.scale, mode=self._mode, distribution=self._distribution)
        return scaling._draw(request)


class lecun_uniform(_Preset):
    """Draw uniformly, with variance `scale / fan_in`."""

    _mode, _distribution = "fan_in", "uniform"


class lecun_normal(_Preset):
    """Draw from a truncated normal with variance `scale / fan_in`. It suits SELU."""

    _mode, _distribution = "fan_in", "truncated_normal"


class glorot_uniform(_Preset):
    """Draw uniformly, with variance `scale / mean(fan_in, fan_out)`: torch's `xavier_uniform_`."""

    _mode, _distribution = "fan_avg", "uniform"


class glorot_normal(_Preset):
    """Draw from a truncated normal with variance `scale / mean(fan_in, fan_out)`."""

    _mode, _distribution = "fan_avg", "truncated_normal"


@dataclass(frozen=True, repr=False, eq=False)
class _He(_Preset):
    """ReLU halves the variance, so these double it."""

    scale: float = 2.0


class he_uniform(_He):
    """Draw uniformly, with variance `scale / fan_in`: torch's `kaiming_uniform_`. It suits ReLU."""

    _mode, _distribution = "fan_in", "uniform"


class he_normal(_He):
    """Draw from a truncated normal with variance `scale / fan_in`. It suits ReLU."""

    _mode, _distribution = "fan_in", "truncated_normal"


@dataclass(frozen=True, repr=False, eq=False)
class orthogonal(Initializer):
    """Draw a matrix with orthonormal rows, or columns if those are fewer, times `gain`.

    Axes after the first are flattened into the columns. Each group of a convolution gets a matrix
    of its own.

    Examples:
        >>> weight = initializers.orthogonal()((2, 5))
        >>> torch.allclose(weight @ weight.T, torch.eye(2), atol=1e-5)
        True
    """

    gain: float = 1.0

    def _draw(self, request: Request) -> Tensor:
        shape = _matrix_shape(self, request)
        noise = request.noise(torch.randn).flatten(1).unflatten(0, (_groups(request), -1))
        wide = noise.shape[1] < noise.shape[2]
        q, r = torch.linalg.qr(noise.mT if wide else noise)
        # QR chooses its signs by a rule; undoing that makes every rotation equally likely.
        weight: Tensor = torch.where(r.diagonal(0, 1, 2)[:, None] < 0, -q, q) * self.gain
        return (weight.mT if wide else weight).reshape(shape)


def _groups(request: Request) -> int:
    """The number of groups of a convolution's weight, worked out from its fans."""
    rows, columns, *kernel = request.shape
    # Conv and ConvTranspose order their axes differently, but in both the fans multiply to the
    # size of one group's block, times the kernel's size squared.
    per_group = int(math.prod(request.fans)) // (columns * math.prod(kernel) ** 2)
    return rows // per_group if kernel and per_group and rows % per_group == 0 else 1


def _matrix_shape(initializer: Initializer, request: Request) -> torch.Size:
    if len(request.shape) < 2:
        fact = f"expected at least 2 axes, got {format_shape(request.shape)}"
        raise ShapeError(fact, who=repr(initializer))
    return request.shape
