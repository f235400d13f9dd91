"""3 by 3 convolutions by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

A tile of 4 by 4 outputs is `Aᵀ[(G g Gᵀ) ⊙ (Bᵀ d B)]A`, for the filter g and the 6 by 6 inputs d.
Summed over channels, that is 36 matrix products with a quarter of the direct multiplications.

The input's gradient is the same convolution of the output's gradient, with the filters flipped.
The weights' gradient is that of this second convolution, so the two share one input transform.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from procgen_kit.kernels.jit import CACHE_LINE, Condition, Kernel, Pointer, Value, inside
from procgen_kit.kernels.matmul import Axis, Rows, matmul
from procgen_kit.kernels.shapes import Convolution

Tile: TypeAlias = Sequence[Sequence[Any]]
_G = (
    torch.tensor(
        [[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]],
        dtype=torch.float32,
    )
    / 24
)
_FILTER_TRANSFORM = torch.kron(_G, _G)
_FLIPPED_TRANSFORM = _FILTER_TRANSFORM.flip(1)
_POINTS = 36
_BLOCK = 16
"""Tiles that are transformed and multiplied together, while they stay in the L2 cache."""
_STAGGER = 16
"""Floats between the 36 matrices, which would otherwise compete for the same cache sets."""


def _b_transposed(d: Sequence[Any]) -> list[Any]:
    even, odd, near, far = d[4] - 4 * d[2], d[3] - 4 * d[1], d[4] - d[2], d[3] - d[1]
    first, last = 4 * d[0] + (d[4] - 5 * d[2]), 4 * d[1] + (d[5] - 5 * d[3])
    return [first, even + odd, even - odd, near + 2 * far, near + -2 * far, last]


def _a_transposed(m: Sequence[Any]) -> list[Any]:
    even, odd, far_even, far_odd = m[1] + m[2], m[1] - m[2], m[3] + m[4], m[3] - m[4]
    return [
        m[0] + even + far_even,
        odd + 2 * far_odd,
        even + 4 * far_even,
        odd + 8 * far_odd + m[5],
    ]


def _a(y: Sequence[Any]) -> list[Any]:
    even, odd, far_even, far_odd = y[0] + y[2], y[1] + y[3], y[0] + 4 * y[2], y[1] + 4 * y[3]
    return [y[0], even + odd, even - odd, far_even + 2 * far_odd, far_even + -2 * far_odd, y[3]]


class Winograd:
    """Emits a padded 3 by 3 convolution with a stride of 1, for a block of tiles at a time."""

    def __init__(self, kernel: Kernel, shape: Convolution) -> None:
        self._kernel, self._shape = kernel, shape
        self._rows, self._columns = (-(-side // 4) for side in shape.size)
        self.group_size = max(1, _BLOCK // (self._rows * self._columns))

    @staticmethod
    def pack(shape: Convolution, weight: Tensor) -> Tensor:
        """Return `G g Gᵀ` for `[filter, channel, 3, 3]` weights, as `[36, channel * filter]`."""
        return _FILTER_TRANSFORM @ weight.permute(2, 3, 1, 0).reshape(9, -1)

    @staticmethod
    def pack_for_backward(shape: Convolution, weight: Tensor) -> Tensor:
        return _FLIPPED_TRANSFORM @ weight.permute(2, 3, 0, 1).reshape(9, -1)

    @staticmethod
    def gradient_shape(shape: Convolution) -> tuple[int, ...]:
        return _POINTS, shape.filters, shape.channels

    @staticmethod
    def unpack(gradient: Tensor) -> Tensor:
        """Return what `backward` has summed, as `[filter, channel, 3, 3]`."""
        taps = _FLIPPED_TRANSFORM.T @ gradient.flatten(1)
        return taps.view(3, 3, *gradient.shape[1:]).permute(2, 3, 0, 1)

    def forward(
        self, count: Value, x: Pointer, weights: Pointer, bias: Pointer, skip: Pointer, y: Pointer
    ) -> None:
        shape = self._shape
        inputs, products = self._matrices(shape.channels), self._matrices(shape.filters)

        def finish(value: Value, channel: Value, skip: Pointer, y: Pointer) -> None:
            value += (bias + channel).load()
            y.store(value + skip.load() if shape.closes_block else value)

        with self._blocks(count) as block:
            self._transform(block, x, shape.channels, shape.relu, inputs, halo=1)
            soon = [(x, 1, shape.channels)] + [(y, 0, shape.filters)] * (not shape.pool)
            soon += [(skip, 0, shape.filters)] * shape.closes_block
            self._multiply(block, inputs, weights, products, shape.channels, shape.filters, soon)
            self._transform_back(block, products, shape.filters, finish, [skip, y])

    def backward(
        self,
        count: Value,
        x: Pointer,
        weights: Pointer,
        dy: Pointer,
        skip: Pointer,
        dx: Pointer,
        dweights: Pointer,
    ) -> None:
        kernel, shape = self._kernel, self._shape
        filters, channels = shape.filters, shape.channels
        gradients, others = self._matrices(filters), self._matrices(channels)

        def finish(value: Value, channel: Value, x: Pointer, skip: Pointer, dx: Pointer) -> None:
            if shape.relu:
                value = value.where(x.load() > 0, 0)
            dx.store(value + skip.load() if shape.opens_block else value)

        with self._blocks(count) as block:
            self._transform(block, dy, filters, False, gradients, halo=1)
            self._transform(block, x, channels, shape.relu, others, halo=0)
            with kernel.loop(_POINTS) as point:
                matmul(
                    kernel,
                    Rows(dweights + point * (filters * channels), channels),
                    Rows(gradients.start + point * gradients.stride, 1),
                    others.start + point * others.stride,
                    (filters, channels),
                    [Axis(block[1], filters, channels)],
                    accumulate=True,
                )
            soon = [(x, 1, channels), (dx, 0, channels)] + [(dy, 1, filters)] * (not shape.pool)
            soon += [(skip, 0, channels)] * shape.opens_block
            self._multiply(block, gradients, weights, others, filters, channels, soon)
            self._transform_back(block, others, channels, finish, [x, skip, dx])

    def _matrices(self, channels: int) -> Rows:
        """Reserve `[36, tile, channel]` for a block."""
        stride = _BLOCK * channels + _STAGGER
        return Rows(self._kernel.scratch(_POINTS * stride), stride)

    @contextlib.contextmanager
    def _blocks(self, images: Value) -> Iterator[tuple[Value, Value]]:
        """Loop over blocks, and yield the number of the first tile and how many there are."""
        tiles = images * (self._rows * self._columns)
        with self._kernel.loop(tiles, _BLOCK) as first:
            yield first, (tiles - first).at_most(_BLOCK)

    @contextlib.contextmanager
    def _tiles(self, block: tuple[Value, Value], channels: int) -> Iterator[Any]:
        """Loop over a block's tiles and their vectors of channels.

        Yield the first channel, the offset in a matrix, the offset of the tile's corner in the
        images, and a function that says whether a pixel so far from that corner exists.
        """
        (height, width), rows, columns = self._shape.size, self._rows, self._columns
        with self._kernel.loop(block[1]) as tile, self._kernel.vectors(channels) as channel:
            above, column = divmod(block[0] + tile, columns)
            image, row = divmod(above, rows)
            corner = ((image * height + 4 * row) * width + 4 * column) * channels + channel
            has_row = {y: inside(row, rows, 4, y, height) for y in range(-1, 5)}
            has_column = {x: inside(column, columns, 4, x, width) for x in range(-1, 5)}

            def exists(y: int, x: int) -> Condition:
                return has_row[y] & has_column[x]

            yield channel, tile * channels + channel, corner, exists

    def _transform(
        self,
        block: tuple[Value, Value],
        images: Pointer,
        channels: int,
        relu: bool,
        matrices: Rows,
        halo: int,
    ) -> None:
        """Emit `Bᵀ d B` of each tile with its halo of one pixel, or without it `A d Aᵀ`."""
        transform, side = _b_transposed if halo else _a, range(-halo, 4 + halo)
        with self._tiles(block, channels) as (_, place, corner, exists):
            source, target = (images + corner).in_register(), (matrices.start + place).in_register()

            def pixel(y: int, x: int) -> Value | int:
                if (condition := exists(y, x)) is False:
                    return 0
                value: Value = (source + (y * self._shape.size[1] + x) * channels).load(condition)
                return value.relu() if relu else value

            rows = [transform([pixel(y, x) for x in side]) for y in side]
            for x, column in enumerate(zip(*rows, strict=True)):
                for y, value in enumerate(transform(column)):
                    (target + (6 * y + x) * matrices.stride).store(self._kernel.vector(value))

    def _multiply(
        self,
        block: tuple[Value, Value],
        inputs: Rows,
        weights: Pointer,
        products: Rows,
        depth: int,
        columns: int,
        soon: list[tuple[Pointer, int, int]],
    ) -> None:
        """Emit the 36 products, and meanwhile prefetch what the transforms will need `soon`.

        That is given as images, how many blocks ahead, and their channels.
        """
        with self._kernel.loop(_POINTS) as point:
            for images, ahead, channels in soon:
                lines = -(-_BLOCK * 16 * channels // (CACHE_LINE * _POINTS))
                start = images + (block[0] + ahead * _BLOCK) * (16 * channels)
                with self._kernel.loop(lines) as line:
                    (start + (point * lines + line) * CACHE_LINE).prefetch()
            matmul(
                self._kernel,
                Rows(products.start + point * products.stride, columns),
                Rows(inputs.start + point * inputs.stride, depth),
                weights + point * (depth * columns),
                (_BLOCK, columns),
                [Axis(depth, 1, columns)],
                needed_rows=block[1],
            )

    def _transform_back(
        self,
        block: tuple[Value, Value],
        products: Rows,
        channels: int,
        finish: Callable[..., None],
        images: Sequence[Pointer],
    ) -> None:
        """Emit `Aᵀ m A`, and call `finish` with each value, its channel and its pixel."""
        with self._tiles(block, channels) as (channel, place, corner, exists):
            source = (products.start + place).in_register()
            corners = [(each + corner).in_register() for each in images]
            columns = [
                _a_transposed([(source + (6 * y + x) * products.stride).load() for y in range(6)])
                for x in range(6)
            ]
            for y, row in enumerate(zip(*columns, strict=True)):
                for x, value in enumerate(_a_transposed(row)):
                    offset = (y * self._shape.size[1] + x) * channels
                    with self._kernel.when(exists(y, x)):
                        finish(value, channel, *(each + offset for each in corners))
