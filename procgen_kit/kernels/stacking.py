"""Joining frames along the channel axis, which NumPy does three bytes at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from procgen_kit import cpu

_PIXELS = 16
"""How many are shuffled together."""
_MOST_FRAMES, _MOST_CHANNELS = 32, 128
"""In a stack. The time to compile grows with their product, and is seconds at these limits."""


def concatenate_channels(frames: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """Return `np.concatenate(frames, -1)`, for `uint8` arrays of one shape."""
    shape, kinds = frames[0].shape, {(each.shape, each.dtype.char) for each in frames}
    if kinds != {(shape, "B")} or not _suits(shape, len(frames)):
        return np.concatenate(frames, -1)
    frames = [np.ascontiguousarray(each) for each in frames]
    return _join(np.array([each.ctypes.data for each in frames], np.int64), shape)


def gather_stacks(frames: NDArray[np.uint8], indices: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Return stacks of `frames[indices]`, for `indices` `[..., frame]`, without copying twice."""
    shape, count = frames.shape[1:], indices.shape[-1]
    is_packed = frames.dtype == np.uint8 and frames.flags.c_contiguous
    is_inside = indices.size and indices.min() >= 0 and indices.max() < len(frames)
    if not (is_packed and is_inside and _suits(shape, count)):
        return np.concatenate([frames[indices[..., at]] for at in range(count)], -1)
    return _join(frames.ctypes.data + indices.astype(np.int64) * math.prod(shape), shape)


def _suits(shape: tuple[int, ...], count: int) -> bool:
    """Return whether the kernel can join `count` frames of this shape."""
    is_whole = math.prod(shape) > 0 and math.prod(shape[:-1]) % _PIXELS == 0
    is_small = count <= _MOST_FRAMES and count * shape[-1] <= _MOST_CHANNELS
    return is_whole and is_small and cpu.has_avx2()


def _join(addresses: NDArray[np.int64], shape: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return stacks of the contiguous frames of this shape at `addresses`, `[..., frame]`."""
    (*leading, count), (*size, channels) = addresses.shape, shape
    stacks = np.empty((*leading, *size, count * channels), np.uint8)
    table = np.concatenate([[math.prod(size)], addresses.ravel()])
    _kernel(count, channels)(math.prod(leading), torch.from_numpy(table), torch.from_numpy(stacks))
    return stacks


@functools.cache
def _kernel(frames: int, channels: int) -> Any:
    """Compile the kernel. Its table holds the pixels in a frame, and then each frame's address."""
    from llvmlite import ir  # Only envs that stack frames pay for loading LLVM.

    from procgen_kit.kernels.jit import BYTE, Compiled, Kernel, Pointer, Value, host

    size, width = _PIXELS * channels, frames * channels
    places = [(at // width, *divmod(at % width, channels)) for at in range(_PIXELS * width)]

    def emit(kernel: Kernel, count: Value, table: Pointer, stacks: Pointer) -> None:
        builder = kernel.builder

        def entry(number: Value | int, kind: Any) -> Any:
            return builder.load((table.as_bytes() + 8 * number).address, typ=kind)

        def shuffle(first: Any, second: Any, order: list[int]) -> Any:
            mask = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
            return builder.shuffle_vector(first, second, mask)

        pixels = Value(builder, entry(0, ir.IntType(64)))
        with kernel.loop(count) as stack:
            starts = [entry(1 + stack * frames + at, ir.PointerType()) for at in range(frames)]
            target = stacks.as_bytes() + stack * pixels * width
            with kernel.loop(pixels, _PIXELS) as first:
                joined = None
                for number, start in enumerate(starts):
                    address = (Pointer(kernel, start, BYTE) + first * channels).address
                    frame = builder.load(address, typ=ir.VectorType(BYTE, size), align=1)
                    spread = shuffle(frame, frame, [p * channels + c for p, _, c in places])
                    kept = [at + len(places) * (f == number) for at, (_, f, _) in enumerate(places)]
                    joined = shuffle(joined or spread, spread, kept)
                builder.store(joined, (target + first * width).address, align=1)

    return Compiled(emit, host())
