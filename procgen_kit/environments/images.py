"""Recognising images by their space, in the layouts that Gymnasium's wrappers give."""

import math
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from procgen_kit.environments.spaces import FrameStackSpace

SMALLEST_SIDE, LARGE_SIDE = 8, 36
"""A smaller array is taken for a table of numbers. A large one fits the Nature CNN."""
_FLOAT_RANGES = ((0, 1), (-1, 1), (0, 255))


def image_axes(space: spaces.Box) -> tuple[int, ...]:
    """Return the axes of a Box with 2 to 4 of them, in the order height, width, frame, channel."""
    if len(space.shape) == 2:
        return (0, 1)
    first, middle, last = space.shape[-3:]
    side = min(middle, last)
    is_few = middle == last or first <= 4 or (first <= 16 and side >= LARGE_SIDE)
    is_first = first < side and last > 4 and is_few and not isinstance(space, FrameStackSpace)
    if len(space.shape) == 3:
        return (1, 2, 0) if is_first else (0, 1, 2)
    return (2, 3, 0, 1) if is_first else (1, 2, 0, 3)


def image_shape(space: spaces.Box) -> tuple[int, int, int]:
    """Return the height, the width, and the number of channels over all stacked frames."""
    height, width, *channels = (space.shape[axis] for axis in image_axes(space))
    return height, width, math.prod(channels)


def has_range(space: spaces.Box, low: float, high: float) -> bool:
    """Return whether every entry has exactly these bounds."""
    return bool((space.low == low).all() and (space.high == high).all())


def holds_pixels(space: Space[Any]) -> bool:
    """Return whether the space is of grey, colour or stacked frames, with channels on any axis."""
    if not isinstance(space, spaces.Box) or not 2 <= len(space.shape) <= 4:
        return False
    side, is_grey = min(image_shape(space)[:2]), len(space.shape) == 2
    if space.dtype == np.uint8:
        if has_range(space, 0, 255):
            return not is_grey or side >= SMALLEST_SIDE
        return not is_grey and side >= LARGE_SIDE
    is_scaled = space.low.dtype.kind == "f" and any(has_range(space, *r) for r in _FLOAT_RANGES)
    return is_scaled and side >= (LARGE_SIDE if is_grey else SMALLEST_SIDE)
