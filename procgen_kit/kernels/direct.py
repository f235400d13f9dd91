"""Any convolution, as matrix products that read a padded copy of one image in place."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from procgen_kit.kernels.jit import Kernel, Pointer, Value
from procgen_kit.kernels.matmul import Axis, Rows, matmul
from procgen_kit.kernels.shapes import Convolution


class Direct:
    """Emits a direct convolution of one image at a time."""

    group_size = 1

    def __init__(self, kernel: Kernel, shape: Convolution) -> None:
        self._kernel, self._shape = kernel, shape
        height, width = shape.padded_size
        self._pitch = width * shape.channels
        """Floats in a row of the padded image."""
        self._span = shape.kernel[1] * shape.channels
        """Floats in a row of a patch, which are adjacent."""
        self._down, self._across = shape.stride[0] * self._pitch, shape.stride[1] * shape.channels
        self._floats = height * self._pitch
        self._padded = kernel.scratch(self._floats)
        self._clear(self._padded)

    @staticmethod
    def pack(shape: Convolution, weight: Tensor) -> Tensor:
        """Return `[filter, channel, height, width]` weights in the layout that `forward` reads."""
        return weight.permute(2, 3, 1, 0).contiguous()

    @staticmethod
    def pack_for_backward(shape: Convolution, weight: Tensor) -> Tensor:
        return weight.permute(0, 2, 3, 1).contiguous()

    @staticmethod
    def gradient_shape(shape: Convolution) -> tuple[int, ...]:
        return *shape.kernel, shape.channels, shape.filters

    @staticmethod
    def unpack(gradient: Tensor) -> Tensor:
        """Return what `backward` has summed, as `[filter, channel, height, width]`."""
        return gradient.permute(3, 2, 0, 1)

    def forward(
        self, count: Value, x: Pointer, weights: Pointer, bias: Pointer, skip: Pointer, y: Pointer
    ) -> None:
        shape, (height, width) = self._shape, self._shape.convolved_size
        filters = shape.filters
        axes = [
            Axis(shape.kernel[0], self._pitch, self._span * filters),
            Axis(self._span, 1, filters),
        ]
        self._pad(x)
        with self._kernel.loop(height) as row:
            result = Rows(y + row * (width * filters), filters)
            patches = Rows(self._padded + row * self._down, self._across)
            matmul(self._kernel, result, patches, weights, (width, filters), axes, bias=bias)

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
        kernel, shape, (height, width) = self._kernel, self._shape, self._shape.convolved_size
        filters, span = shape.filters, self._span
        axes = [Axis(height, self._down, width * filters), Axis(width, self._across, filters)]
        self._pad(x)
        with kernel.loop(shape.kernel[0]) as tap:
            result = Rows(dweights + tap * (span * filters), filters)
            patches = Rows(self._padded + tap * self._pitch, 1)
            matmul(kernel, result, patches, dy, (span, filters), axes, accumulate=True)
        if shape.pixels:
            return

        sums, axes = kernel.scratch(self._floats), [Axis(filters, 1, shape.kernel[0] * span)]
        self._clear(sums)
        with kernel.loop(shape.kernel[0]) as tap, kernel.loop(height) as row:
            result = Rows(sums + row * self._down + tap * self._pitch, self._across)
            left = Rows(dy + row * (width * filters), filters)
            matmul(kernel, result, left, weights + tap * span, (width, span), axes, accumulate=True)
        with self._image() as (plain, padded):
            gradient = (sums + padded).load()
            (dx + plain).store(
                gradient.where((x + plain).load() > 0, 0) if shape.relu else gradient
            )

    def _pad(self, x: Pointer) -> None:
        with self._image() as (plain, padded):
            value = (x + plain).load()
            if pixels := self._shape.pixels:
                value = value * pixels[0] + pixels[1]
            (self._padded + padded).store(value.relu() if self._shape.relu else value)

    def _clear(self, image: Pointer) -> None:
        with self._kernel.vectors(self._floats) as at:
            (image + at).store(self._kernel.vector(0))

    @contextlib.contextmanager
    def _image(self) -> Iterator[tuple[Value, Value]]:
        """Loop over an image's vectors, and yield their offsets without and with the padding."""
        kernel, shape = self._kernel, self._shape
        (left, _, top, _), length = shape.padding, shape.size[1] * shape.channels
        with kernel.loop(shape.size[0]) as row, kernel.vectors(length) as at:
            if length % kernel.lanes:  # The last vector of a row overlaps the one before.
                at = at.at_most(length - kernel.lanes)
            yield row * length + at, (row + top) * self._pitch + left * shape.channels + at
