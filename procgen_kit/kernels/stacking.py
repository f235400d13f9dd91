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


def concatenate_channels(frames: Sequence[NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """Return `np.concatenate(frames, -1)`, for `uint8` arrays of one shape."""
    *size, channels = frames[0].shape
    pixels, kinds = math.prod(size), {(each.shape, each.dtype.name) for each in frames}
    if kinds != {(frames[0].shape, "uint8")} or pixels % _PIXELS or not (pixels and cpu.has_avx2()):
        return np.concatenate(frames, -1)
    frames = [np.ascontiguousarray(each) for each in frames]
    sources = torch.tensor([each.ctypes.data for each in frames], device="cpu")
    stacks = np.empty((*size, len(frames) * channels), np.uint8)
    _kernel(len(frames), channels)(pixels, sources, torch.from_numpy(stacks))
    return stacks


def gather_stacks(frames: NDArray[np.uint8], indices: NDArray[np.int64]) -> NDArray[np.uint8]:
    """Return stacks of `frames[indices]`, for `indices` `[..., frame]`, without copying twice."""
    (*size, channels), count = frames.shape[1:], indices.shape[-1]
    pixels, is_packed = math.prod(size), frames.dtype == np.uint8 and frames.flags.c_contiguous
    is_inside = indices.size and indices.min() >= 0 and indices.max() < len(frames)
    if pixels % _PIXELS or not (pixels and is_packed and is_inside and cpu.has_avx2()):
        return np.concatenate([frames[indices[..., at]] for at in range(count)], -1)
    addresses = frames.ctypes.data + np.ascontiguousarray(indices, np.int64) * (pixels * channels)
    stacks = np.empty((*indices.shape[:-1], *size, count * channels), np.uint8)
    kernel = _kernel(count, channels, pixels)
    kernel(indices.size // count, torch.from_numpy(addresses), torch.from_numpy(stacks))
    return stacks


@functools.cache
def _kernel(frames: int, channels: int, pixels_each: int | None = None) -> Any:
    """It counts the pixels of one stack, or with `pixels_each` stacks, each with its sources."""
    from llvmlite import ir  # Only envs that stack frames pay for loading LLVM.

    from procgen_kit.kernels.jit import BYTE, Compiled, Kernel, Pointer, Value, host

    size, width = _PIXELS * channels, frames * channels
    places = [(at // width, *divmod(at % width, channels)) for at in range(_PIXELS * width)]

    def emit(kernel: Kernel, pixels: Value, sources: Pointer, stacks: Pointer) -> None:
        builder = kernel.builder

        def shuffle(first: Any, second: Any, order: list[int]) -> Any:
            mask = ir.Constant(ir.VectorType(ir.IntType(32), len(order)), order)
            return builder.shuffle_vector(first, second, mask)

        addresses = [(sources.as_bytes() + 8 * at).address for at in range(frames)]
        starts = [Pointer(kernel, builder.load(at, typ=ir.PointerType()), BYTE) for at in addresses]
        with kernel.loop(pixels, _PIXELS) as first:
            joined = None
            for number, start in enumerate(starts):
                address = (start + first * channels).address
                frame = builder.load(address, typ=ir.VectorType(BYTE, size), align=1)
                spread = shuffle(frame, frame, [pixel * channels + c for pixel, _, c in places])
                order = [at + len(places) * (f == number) for at, (_, f, _) in enumerate(places)]
                joined = shuffle(joined or spread, spread, order)
            builder.store(joined, (stacks.as_bytes() + first * width).address, align=1)

    def emit_each(kernel: Kernel, count: Value, sources: Pointer, stacks: Pointer) -> None:
        assert pixels_each
        with kernel.loop(count) as at:
            own = sources.as_bytes() + at * (8 * frames)
            stack = stacks.as_bytes() + at * (pixels_each * width)
            emit(kernel, kernel.index(pixels_each), own, stack)

    return Compiled(emit_each if pixels_each else emit, host())
