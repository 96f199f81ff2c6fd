"""The fixed linear maps of Winograd's convolution, F(4x4, 3x3), as tables over pixels.

Lavin and Gray (2016) compute a 4x4 tile of outputs from 36 products, where the direct way takes
144. Each factor is a fixed mix of the tile's 6x6 inputs, or of the kernel, and each output a fixed
mix of the products. A channels-last map is a matrix with a row for each pixel, so a mix is a
weighted sum of rows, which `embedding_bag` computes in one pass, padding and reordering included.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .axes import even_share

Array: TypeAlias = NDArray[Any]

TILE, SPAN = 4, 6  # the side of a tile's outputs, and of its inputs
POINTS = SPAN * SPAN

# In hand at once. It bounds the memory between the steps, and keeps a table's rows within 16 bits.
MOST_TILES = 256

# Where polynomials are evaluated, besides infinity. The usual 0, ±1, ±2 round twice as badly.
_NODES = np.array([0, 5 / 8, -5 / 8, 3 / 2, -3 / 2])


def _evaluation(terms: int) -> Array:
    """The matrix that takes a polynomial's coefficients to its values."""
    return np.vstack([np.vander(_NODES, terms, increasing=True), np.eye(terms)[-1]])


def _vanishing() -> Array:
    """A row for each node: the polynomial that is zero at the others. Float32 holds it exactly."""
    finite = [np.append(np.poly(_NODES[node != _NODES])[::-1], 0) for node in _NODES]
    return np.vstack([*finite, np.poly(_NODES)[::-1]])


_OF_INPUTS, _OF_PRODUCTS = _vanishing(), _evaluation(TILE).T
_OF_KERNEL = _evaluation(3) / (_OF_INPUTS * _evaluation(SPAN)).sum(1, keepdims=True)


def kernel_mix() -> Tensor:
    """The matrix that takes a kernel's 9 weights to its 36 factors."""
    return torch.from_numpy(np.kron(_OF_KERNEL, _OF_KERNEL).astype(np.float32))


def output_sides(height: int, width: int, padding: int) -> tuple[int, int]:
    return height + 2 * padding - 2, width + 2 * padding - 2


def count_tiles(batch: int, height: int, width: int, padding: int) -> int:
    return batch * math.prod(map(_tiles_along, output_sides(height, width, padding)))


def _tiles_along(size: int) -> int:
    return -(-size // TILE)


class Piece(NamedTuple):
    """Some whole images, or a band of one. The slices are of a batch's pixels, all in a row."""

    tiling: Tiling
    inputs: slice
    outputs: slice


def pieces(batch: int, height: int, width: int, padding: int) -> Iterator[Piece]:
    """Cover the outputs of a batch of padded maps, with at most `MOST_TILES` in each piece."""
    rows, columns = output_sides(height, width, padding)
    down, across = _tiles_along(rows), _tiles_along(columns)
    images = even_share(batch, MOST_TILES // (down * across))
    band = TILE * even_share(down, MOST_TILES // across)
    for first in range(0, batch, images):
        last = min(first + images, batch) - 1
        for top in range(0, rows, band):
            bottom = min(top + band, rows)
            start, stop = max(top - padding, 0), min(bottom - padding + 2, height)
            vertical = _Axis(stop - start, bottom - top, start - top + padding)
            yield Piece(
                _tiling(last - first + 1, vertical, _Axis(width, columns, padding)),
                slice((first * height + start) * width, (last * height + stop) * width),
                slice((first * rows + top) * columns, (last * rows + bottom) * columns),
            )


class _Axis(NamedTuple):
    inputs: int
    outputs: int
    padding: int  # before the first input

    def inputs_to_factors(self) -> Array:
        tiles = _tiles_along(self.outputs)
        padded = np.zeros((tiles, SPAN, TILE * tiles + 2))
        for tile in range(tiles):
            padded[tile, :, TILE * tile : TILE * tile + SPAN] = _OF_INPUTS
        return padded.reshape(tiles * SPAN, -1)[:, self.padding : self.padding + self.inputs]

    def products_to_outputs(self) -> Array:
        return np.kron(np.eye(_tiles_along(self.outputs)), _OF_PRODUCTS)[: self.outputs]


class Tiling:
    """The mixes for a piece. Pixels are `(pixels, channels)`, factors `(36, tiles, channels)`."""

    def __init__(self, images: int, *axes: _Axis) -> None:
        self._images, self._axes = images, axes

    def factors(self, inputs: Tensor) -> Tensor:
        return _by_point(self._to_factors(inputs))

    def outputs(self, products: Tensor) -> Tensor:
        return self._to_outputs(products.flatten(0, 1))

    def product_gradients(self, output_gradients: Tensor) -> Tensor:
        """The transpose of `outputs`."""
        return _by_point(self._from_outputs(output_gradients))

    @cached_property
    def _to_factors(self) -> _Mix:
        matrices = [axis.inputs_to_factors() for axis in self._axes]
        return _Mix(self._points(by_tile=True), self._pixels("inputs"), *matrices)

    @cached_property
    def _to_outputs(self) -> _Mix:
        matrices = [axis.products_to_outputs() for axis in self._axes]
        return _Mix(self._pixels("outputs"), self._points(by_tile=False), *matrices)

    @cached_property
    def _from_outputs(self) -> _Mix:
        matrices = [axis.products_to_outputs().T for axis in self._axes]
        return _Mix(self._points(by_tile=True), self._pixels("outputs"), *matrices)

    def _pixels(self, side: str) -> Array:
        return _numbered(self._images, *[getattr(axis, side) for axis in self._axes])

    def _points(self, *, by_tile: bool) -> Array:
        """Writing a tile at a time keeps its pixels in the cache. Products come point by point."""
        down, across = [_tiles_along(axis.outputs) for axis in self._axes]
        if by_tile:
            rows = _numbered(self._images, down, across, SPAN, SPAN).transpose(0, 1, 3, 2, 4)
        else:
            rows = _numbered(SPAN, SPAN, self._images, down, across).transpose(2, 3, 0, 4, 1)
        return rows.reshape(self._images, down * SPAN, across * SPAN)


_tiling = lru_cache(64)(Tiling)  # each holds up to 2.5 MB


def _by_point(rows: Tensor) -> Tensor:
    return rows.view(-1, POINTS, rows.shape[1]).transpose(0, 1)


def _numbered(*shape: int) -> Array:
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


class _Mix:
    """Applies one matrix down and one across each image of a batch that is held as rows.

    `targets` and `sources` give the row of each `(image, down, across)`, in the result and in the
    argument.
    """

    def __init__(self, targets: Array, sources: Array, down: Array, across: Array) -> None:
        (to_y, from_y), (to_x, from_x) = down.nonzero(), across.nonzero()
        weights = np.outer(down[to_y, from_y], across[to_x, from_x]).astype(np.float32).ravel()
        rows = targets[:, to_y][:, :, to_x].ravel()
        order = rows.astype(np.uint16).argsort(kind="stable")  # 16 bits are sorted in linear time
        starts = np.append(0, np.bincount(rows, minlength=targets.size).cumsum()[:-1])
        self._sources = torch.from_numpy(sources[:, from_y][:, :, from_x].ravel()[order])
        self._starts = torch.from_numpy(starts.astype(np.int32))
        self._weights = torch.from_numpy(np.tile(weights, len(targets))[order])

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.embedding_bag(
            self._sources, rows, self._starts, mode="sum", per_sample_weights=self._weights
        )
