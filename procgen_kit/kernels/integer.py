"""The first convolution in integers, since its input is `uint8`."""

import torch
from torch import Tensor, nn

from procgen_kit.kernels.jit import Kernel, Pointer, Target, Value
from procgen_kit.kernels.matmul import Axis, Rows, matmul
from procgen_kit.kernels.shapes import Convolution

_LARGEST_WEIGHT = 127 * 256
_MOST_PRODUCTS = 2**31 // (255 * 128)
"""A sum of more products of a pixel and a signed byte could overflow."""
_MOST_COPIED = 512
"""Bytes in one unrolled copy. The time to compile one grows with the square of its size."""


def _zero_point(shape: Convolution) -> float:
    """Return the pixel value that the input's scale and shift turn into 0, which pads the image."""
    scale, shift = shape.pixels or (1, 0)
    return round(-shift / scale, 6)


class IntegerForward:
    """Emits the forward pass with VNNI, which multiplies four pairs of bytes in each lane.

    The pixels are used as they are. Each weight is rounded to 16 bits, as a high and a low byte, so
    it is within 1 / 65,000 of its filter's largest. Acting and learning round in the same way.
    """

    group_size = 1

    def __init__(self, kernel: Kernel, shape: Convolution) -> None:
        self._kernel, self._shape = kernel, shape
        self._pitch = shape.padded_size[1] * shape.channels
        size = shape.padded_size[0] * self._pitch + kernel.lanes  # A patch is read in whole words.
        self._padded = kernel.scratch(size // 4 + kernel.lanes).as_bytes()
        with kernel.vectors(size) as at:
            (self._padded + at).store(kernel.vector(_zero_point(shape)))

    @staticmethod
    def suits(shape: Convolution, target: Target) -> bool:
        fits = shape.kernel[0] * shape.kernel[1] * shape.channels <= _MOST_PRODUCTS
        return bool(target.has_vnni and shape.pixels and fits and _zero_point(shape) in range(256))

    @staticmethod
    def pack(shape: Convolution, weight: Tensor) -> Tensor:
        """Return each filter's scale, then its offset, and then words of four weights' bytes."""
        scale, shift = shape.pixels or (1, 0)
        rows = weight.permute(2, 0, 3, 1).flatten(2)
        unit = rows.abs().amax((0, 2)).clamp(min=1e-30) / _LARGEST_WEIGHT
        whole = nn.functional.pad((rows / unit[:, None]).round(), (0, -rows.shape[2] % 4))
        high = ((whole + 128) / 256).floor()
        halves = torch.cat([high, whole - 256 * high], 1).unflatten(2, (-1, 4)).transpose(1, 2)
        words = halves.to(torch.int8).flatten().view(torch.float32)
        return torch.cat([unit * scale, unit * shift * whole.sum((0, 2)), words])

    def forward(
        self, count: Value, x: Pointer, weights: Pointer, bias: Pointer, skip: Pointer, y: Pointer
    ) -> None:
        kernel, shape, pitch = self._kernel, self._shape, self._pitch
        (height, width), filters = shape.convolved_size, shape.filters
        (left, _, top, _), length = shape.padding, shape.size[1] * shape.channels
        piece = min(length, _MOST_COPIED)
        with kernel.loop(shape.size[0]) as row, kernel.loop(length, piece) as byte:
            byte = byte.at_most(length - piece)  # The last piece overlaps the one before.
            start = self._padded + (row + top) * pitch + left * shape.channels
            (start + byte).copy(x + row * length + byte, piece)

        words, columns = -(-shape.kernel[1] * shape.channels // 4), 2 * filters
        axes = [Axis(shape.kernel[0], pitch, words * columns), Axis(words, 4, columns)]
        sums = Rows(kernel.scratch(width * columns), columns)
        with kernel.loop(height) as row:
            start = self._padded + row * (shape.stride[0] * pitch)
            patches = Rows(start, shape.stride[1] * shape.channels)
            matmul(kernel, sums, patches, weights + columns, (width, columns), axes, of_bytes=True)
            with kernel.vectors(filters) as channel:
                scale = (weights + channel).load()
                offset = (weights + filters + channel).load() + (bias + channel).load()
                with kernel.loop(width) as pixel:
                    at = sums.start + pixel * columns + channel
                    total = at.load().from_integers() * 256 + (at + filters).load().from_integers()
                    (y + (row * width + pixel) * filters + channel).store(total * scale + offset)
