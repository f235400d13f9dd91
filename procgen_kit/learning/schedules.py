"""Values that follow the number of game steps."""

import itertools
import math
from typing import Annotated, Any, TypeAlias

import numpy as np
from pydantic import BeforeValidator

from procgen_kit.options import unquoted


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _check(value: Any) -> Any:
    value = unquoted(value)
    if _is_amount(value):
        return value
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("should be a number of at least 0, or a list [[step, value], ...]")
    for point in value:
        if (
            not isinstance(point, list | tuple)
            or len(point) != 2
            or not all(map(_is_amount, point))
        ):
            raise ValueError("should list pairs [step, value] of numbers of at least 0")
    if any(later[0] <= earlier[0] for earlier, later in itertools.pairwise(value)):
        raise ValueError("should list its steps in rising order")
    return value


Schedule: TypeAlias = Annotated[float | list[tuple[int, float]], BeforeValidator(_check)]
"""A constant, or `[step, value]` points joined by straight lines and level beyond the ends."""


def value_at(schedule: Schedule, step: int) -> float:
    if isinstance(schedule, int | float):
        return float(schedule)
    steps, values = zip(*schedule, strict=True)
    return float(np.interp(step, steps, values))
