"""Values that follow the number of game steps."""

import itertools
import math
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator

from procgen_kit.options import unquoted


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


def _check(value: Any) -> Any:
    value = unquoted(value)
    if isinstance(value, dict) and list(value) == ["cosine"] and isinstance(value["cosine"], list):
        return {"cosine": _check(value["cosine"])}
    if _is_amount(value):
        return value
    if not isinstance(value, list | tuple) or not value:
        raise ValueError(
            "should be a number of at least 0, a list [[step, value], ...], or {cosine: list}"
        )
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


_Points: TypeAlias = list[tuple[int, float]]
Schedule: TypeAlias = Annotated[float | _Points | dict[str, _Points], BeforeValidator(_check)]
"""A constant, or `[step, value]` points. The first and last values hold outside their range.

Interpolation is linear, or by cosine annealing under the key `cosine`.
"""


def value_at(schedule: Schedule, step: int) -> float:
    if isinstance(schedule, int | float):
        return float(schedule)
    points = schedule["cosine"] if isinstance(schedule, dict) else schedule
    if step <= points[0][0]:
        return float(points[0][1])
    for (begin, first), (end, last) in itertools.pairwise(points):
        if step < end:
            share = (step - begin) / (end - begin)
            if isinstance(schedule, dict):
                share = (1 - math.cos(math.pi * share)) / 2
            return first + share * (last - first)
    return float(points[-1][1])


def lowest_value(schedule: Schedule) -> float:
    """Return the least value that the schedule takes at any step."""
    if isinstance(schedule, int | float):
        return schedule
    points = schedule["cosine"] if isinstance(schedule, dict) else schedule
    return min(value for _, value in points)


class Plateau:
    """A factor that falls each time that a score has set no record for `patience` steps."""

    def __init__(self) -> None:
        self.factor, self._best, self._since = 1.0, -math.inf, 0

    def note(self, score: float, step: int, patience: int, factor: float, least: float) -> None:
        if score > self._best:
            self._best, self._since = score, step
        elif step - self._since >= patience:
            self.factor, self._since = max(least, self.factor * factor), step

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
