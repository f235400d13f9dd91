"""The register-blocked matrix product that every convolution here is made of."""

import contextlib
from collections.abc import Sequence
from typing import NamedTuple

from procgen_kit.kernels.jit import Index, Kernel, Pointer, Value


class Rows(NamedTuple):
    """A matrix, as its first element and the distance from one row to the next."""

    start: Pointer
    stride: int


class Axis(NamedTuple):
    """An axis that a product sums over, with its stride in each factor."""

    length: Index
    left: int
    right: int


def matmul(
    kernel: Kernel,
    result: Rows,
    left: Rows,
    right: Pointer,
    shape: tuple[int, int],
    axes: Sequence[Axis],
    *,
    bias: Pointer | None = None,
    accumulate: bool = False,
    needed_rows: Value | None = None,
    of_bytes: bool = False,
) -> None:
    """Emit `result[row, column] = sum of left[row, axes] * right[axes, column]`.

    Columns are adjacent in memory, and fill whole vectors. With `accumulate` the product is added
    to `result`, whose rows may then overlap. Blocks past `needed_rows` are skipped. With
    `of_bytes` each element of the factors is four bytes, and the result holds integers.
    """
    rows, columns = shape
    height, width = _block_shape(kernel, rows, columns // kernel.lanes)
    offsets = range(0, width * kernel.lanes, kernel.lanes)
    with (
        kernel.loop(columns, offsets.stop) as column,
        kernel.loop(needed_rows or rows, height) as row,
    ):
        initial = [(bias + column + at).load() if bias else kernel.vector(0) for at in offsets]
        sums = [[kernel.accumulator(each) for each in initial] for _ in range(height)]
        with contextlib.ExitStack() as loops:
            scalars, vectors = left.start + row * left.stride, right + column
            for axis in axes:
                step = loops.enter_context(kernel.loop(axis.length))
                scalars, vectors = scalars + step * axis.left, vectors + step * axis.right
            scalars = scalars.in_register()
            factors = [(vectors + at).load() for at in offsets]
            for at, sums_of_row in enumerate(sums):
                scalar = (scalars + at * left.stride).broadcast()
                for total, factor in zip(sums_of_row, factors, strict=True):
                    if of_bytes:
                        total.store(total.load().plus_dot_of_bytes(scalar, factor))
                    else:
                        total.add(scalar * factor)
        corner = (result.start + row * result.stride + column).in_register()
        write = Pointer.add if accumulate else Pointer.store
        for at, sums_of_row in enumerate(sums):
            for offset, total in zip(offsets, sums_of_row, strict=True):
                write(corner + (at * result.stride + offset), total.load())


def _block_shape(kernel: Kernel, rows: int, vectors: int) -> tuple[int, int]:
    """Return the rows and vectors of the fastest block that divides the result.

    A cycle does two multiply-adds and two loads, and a multiply-add takes four cycles.
    """

    def cycles_per_product(block: tuple[int, int]) -> tuple[float, float]:
        products, loads = block[0] * block[1], block[0] + block[1]
        return (max(products, loads, 8) + 2) / products, loads / products

    blocks = [
        (height, width)
        for height in range(1, rows + 1)
        for width in range(1, vectors + 1)
        if rows % height == vectors % width == 0 and (height + 1) * width < kernel.registers
    ]
    return min(blocks, key=cycles_per_product)
