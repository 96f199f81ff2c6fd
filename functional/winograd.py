"""A 3x3 convolution and its gradients, in a quarter of the multiplications.

cuDNN has this algorithm, and oneDNN for x86 does not. `tiling.py` holds its mathematics.

A forward pass that will be differentiated keeps the direct kernel. This one turns exact zeros and
ties into rounding noise, and a ReLU or a max pool would then send the gradient another way.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .eager import are_plain_float32, has_full_float32, is_eager_on_cpu, needs_gradient
from .tiling import MOST_TILES, POINTS, TILE, Piece, count_tiles, kernel_mix, output_sides, pieces

# Costs, counted in multiplications of the direct kernel. They are fitted to timings with AVX2.
_PRODUCT, _MIX, _CALL = 1.25, 44, 2**24
_KERNEL_TILES = 20  # mixing the kernels costs as much as the products of this many tiles

# How many kernels are mixed at once. A training step's memory peaks in its backward pass.
_FORWARD_KERNELS, _BACKWARD_KERNELS = 2**15, 2**14
_FEWEST_FILTERS = 64
_MOST_THREADS = 16  # a piece has too little work for more

_KERNEL_MIX = kernel_mix()


def is_faster(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> bool:
    """Whether `conv2d` here can stand for torch's, and gains, on channels-last `x` at stride 1.

    Timing the two would choose better, but a program would then not repeat bit for bit.
    """
    if not _can_run(x, weight, bias):
        return False
    (batch, channels, height, width), filters = x.shape, len(weight)
    rows, columns = output_sides(height, width, padding)
    tiles = count_tiles(batch, height, width, padding)
    mixings = len(_parts(filters, channels, tiles, _FORWARD_KERNELS)) if tiles > MOST_TILES else 1
    products = _PRODUCT * (tiles + _KERNEL_TILES) * channels * filters
    cost = POINTS * (products + _MIX * tiles * (mixings * channels + filters)) + _CALL
    return (
        cost < _worthwhile_share() * 9 * batch * rows * columns * channels * filters
        and columns <= TILE * MOST_TILES
        and torch.get_num_threads() <= _MOST_THREADS
    )


@torch.overrides.wrap_torch_function(lambda x, weight, *_: (x, weight))
def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Sequence[int], *_: Any
) -> Tensor:
    """An ungrouped 3x3 convolution at stride and dilation 1, padded by 0 or 1 on every side.

    It takes `torch.conv2d`'s arguments so that a torch function mode can treat it as that call.
    """
    if not needs_gradient(x, weight, bias):
        return _convolve(x, weight, bias, padding[0])
    y: Tensor = _Convolution.apply(x, weight, bias, padding[0])  # type: ignore[no-untyped-call]
    return y


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        return torch.conv2d(x, weight, bias, 1, padding)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        padding, wanted = ctx.padding, ctx.needs_input_grad[:3]
        if torch.is_grad_enabled() or not _can_run(dy):
            # Torch's own can be differentiated again, mapped and traced.
            options = [len(weight)], [1, 1], [padding] * 2, [1, 1], False, [0, 0], 1, wanted
            dx, dw, db = torch.ops.aten.convolution_backward(dy, x, weight, *options)
            return dx, None if dw is None else dw.contiguous(), db, None

        dy = dy.contiguous(memory_format=torch.channels_last)
        dw = _weight_gradient(x, dy, padding) if wanted[1] else None
        dx = _convolve(dy, weight, None, 2 - padding, transposed=True) if wanted[0] else None
        return dx, dw, _pixels(dy).sum(0) if wanted[2] else None, None


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, *, transposed: bool = False
) -> Tensor:
    mix, at_once = _KERNEL_MIX, _FORWARD_KERNELS
    if transposed:  # the input's gradient is a convolution with each kernel turned half round
        weight, mix, at_once = weight.transpose(0, 1), mix.flip(1), _BACKWARD_KERNELS
    (batch, channels, height, width), filters = x.shape, len(weight)
    shape = batch, filters, *output_sides(height, width, padding)
    y = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=torch.channels_last)
    inputs, outputs = _MixedInputs(x, padding), _pixels(y)
    for part in _parts(filters, channels, inputs.tiles, at_once):
        kernels = weight[part].flatten(2).mT
        kernels = torch.bmm(mix.expand(len(kernels), -1, -1), kernels).permute(1, 2, 0)
        for piece, factors in inputs:
            sums = piece.tiling.outputs(torch.bmm(factors, kernels))
            torch.add(sums, 0 if bias is None else bias[part], out=outputs[piece.outputs, part])
        del kernels  # before the next are made
    return y


def _weight_gradient(x: Tensor, dy: Tensor, padding: int) -> Tensor:
    channels, filters = x.shape[1], dy.shape[1]
    dw = x.new_empty(filters, channels, 3, 3)
    inputs, outputs = _MixedInputs(x, padding), _pixels(dy)
    for part in _parts(filters, channels, inputs.tiles, _BACKWARD_KERNELS):
        total = x.new_empty(POINTS, len(dw[part]), channels)
        for index, (piece, factors) in enumerate(inputs):
            gradients = piece.tiling.product_gradients(outputs[piece.outputs, part].contiguous())
            total.baddbmm_(gradients.mT, factors, beta=min(index, 1))
            del gradients
        total = torch.bmm(_KERNEL_MIX.T.expand(total.shape[1], -1, -1), total.transpose(0, 1))
        dw[part] = total.mT.unflatten(2, (3, 3))
    return dw


class _MixedInputs:
    """Each piece of `x` with its factors. They are mixed anew each time, unless there is one."""

    def __init__(self, x: Tensor, padding: int) -> None:
        batch, _, height, width = x.shape
        self.tiles = count_tiles(batch, height, width, padding)
        self._pixels, self._pieces = _pixels(x), list(pieces(batch, height, width, padding))
        self._kept = list(self._mix()) if len(self._pieces) == 1 else None

    def __iter__(self) -> Iterator[tuple[Piece, Tensor]]:
        return iter(self._kept or self._mix())

    def _mix(self) -> Iterator[tuple[Piece, Tensor]]:
        return ((p, p.tiling.factors(self._pixels[p.inputs])) for p in self._pieces)


def _pixels(x: Tensor) -> Tensor:
    """`(batch * height * width, channels)`, which is a view if `x` is channels-last."""
    return x.detach().permute(0, 2, 3, 1).contiguous().view(-1, x.shape[1])


def _parts(filters: int, channels: int, tiles: int, kernels: int) -> list[slice]:
    """Runs of filters with that many kernels, or more while they take less room than the input."""
    step = max(kernels // max(channels, 1), tiles // 2, _FEWEST_FILTERS)
    return [slice(first, first + step) for first in range(0, filters, step)]


def _can_run(x: Tensor, *others: Tensor | None) -> bool:
    """Whether this is eager code on plain tensors, with no tangent and full float32 products."""
    return (
        is_eager_on_cpu(x)
        and are_plain_float32(x, *others)
        and forward_ad._current_level < 0
        and bool(torch.backends.mkldnn.enabled)
        and has_full_float32()
    )


@functools.cache
def _worthwhile_share() -> float:
    """The most that the estimate may be of the direct kernel's cost. It is 0 off x86."""
    # Wider vectors help the direct kernel more than the mixes, which wait on memory.
    shares = {"AVX2": 0.8, "AVX512": 0.6} if torch.backends.mkl.is_available() else {}
    return shares.get(torch.backends.cpu.get_cpu_capability(), 0.0)
