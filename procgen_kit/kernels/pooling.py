"""IMPALA's max-pooling and its gradient, for a group of images that is still in the cache."""

import contextlib
import itertools
import math
from collections.abc import Iterator

from procgen_kit.kernels.jit import Kernel, Pointer, Value, inside
from procgen_kit.kernels.shapes import Convolution

_CENTRE = 4
"""A window's nine places are numbered row by row."""


def max_pool(
    kernel: Kernel,
    shape: Convolution,
    count: Value,
    images: Pointer,
    pooled: Pointer,
    places: Pointer | None,
) -> None:
    """Emit the maximum of each window, and into `places`, if given, where the first one was."""
    (height, width), (rows, columns) = shape.convolved_size, shape.output_size
    with _windows(kernel, shape, count) as (row, column, centre, output):
        best, place, middle = (
            kernel.vector(-math.inf),
            kernel.vector(_CENTRE),
            (images + centre).in_register(),
        )
        for number, (down, across) in enumerate(itertools.product((-1, 0, 1), repeat=2)):
            exists = inside(row, rows, 2, down, height) & inside(column, columns, 2, across, width)
            value = (middle + (down * width + across) * shape.filters).load(exists, -math.inf)
            is_better = value > best
            best, place = (
                value.where(is_better, best),
                kernel.vector(number).where(is_better, place),
            )
        (pooled + output).store(best + middle.load() * 0)  # The product passes a NaN on.
        if places:
            (places + output).store(place)


def max_unpool(
    kernel: Kernel,
    shape: Convolution,
    count: Value,
    pooled: Pointer,
    places: Pointer,
    images: Pointer,
) -> None:
    """Emit the gradient of `max_pool`: each pixel gathers from the windows whose maximum it was."""
    (height, width), (rows, columns) = shape.convolved_size, shape.output_size
    corners = list(itertools.product((0, 1), repeat=2))
    with _windows(kernel, shape, count) as (row, column, centre, output):
        windows = {}
        for down, across in corners:
            exists = inside(row, rows, 1, down, rows) & inside(column, columns, 1, across, columns)
            offset = (down * columns + across) * shape.filters
            windows[down, across] = [
                (each + output + offset).load(exists) for each in (pooled, places)
            ]
        for y, x in corners:
            total = kernel.vector(0)
            for (down, across), (gradient, place) in windows.items():
                if down <= y and across <= x:
                    number = _CENTRE + 3 * (y - 2 * down) + (x - 2 * across)
                    total = (total + gradient).where(place.compare("==", number), total)
            with kernel.when(
                inside(row, rows, 2, y, height) & inside(column, columns, 2, x, width)
            ):
                (images + centre + (y * width + x) * shape.filters).store(total)


@contextlib.contextmanager
def _windows(kernel: Kernel, shape: Convolution, count: Value) -> Iterator[tuple[Value, ...]]:
    """Loop over windows. Yield the row, the column, and the offsets of centre and output."""
    (height, width), (rows, columns) = shape.convolved_size, shape.output_size
    with (
        kernel.loop(count) as image,
        kernel.loop(rows) as row,
        kernel.loop(columns) as column,
        kernel.vectors(shape.filters) as channel,
    ):
        centre = ((image * height + 2 * row) * width + 2 * column) * shape.filters + channel
        output = ((image * rows + row) * columns + column) * shape.filters + channel
        yield row, column, centre, output
