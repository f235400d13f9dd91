"""Values that are drawn from a range, as in `lr: {loguniform: [1e-5, 1e-3]}`."""

import math
import random
from dataclasses import dataclass
from typing import Any

from procgen_kit.errors import InputError

KINDS = ("choice", "uniform", "loguniform", "randint", "lograndint", "quniform", "qrandint")
"""Tune's names, with Tune's arguments."""


@dataclass(frozen=True)
class Range:
    kind: str
    values: list[Any]

    @classmethod
    def of(cls, written: Any) -> "Range | None":
        """None if `written` is an ordinary value."""
        if not isinstance(written, dict) or len(written) != 1:
            return None
        ((kind, values),) = written.items()
        if kind not in KINDS or not isinstance(values, list):
            return None
        found = cls(kind, values)
        found._check()
        return found

    @property
    def extremes(self) -> list[Any]:
        """If these are valid for a key, so is any draw."""
        if self.kind == "choice":
            return self.values
        return [self.nearest(bound) for bound in self.values[:2]]

    def draw(self, generator: random.Random) -> Any:
        """Uses only `random()`, which Python keeps the same, so a sweep resumes after upgrades."""
        share = generator.random()
        if self.kind == "choice":
            return self.values[int(share * len(self.values))]
        low, high = self.values[:2]
        is_log = self.kind.startswith("log")
        value = low * (high / low) ** share if is_log else low + share * (high - low)
        return self.nearest(math.floor(value) if self._excludes_high else value)

    def nearest(self, value: float) -> float:
        """The closest number that could have been drawn."""
        low, high, *step = self.values
        if step:
            value = round(value / step[0]) * step[0]
        if self.kind.endswith("int"):
            return int(min(max(round(value), low), high - self._excludes_high))
        # Short enough for a label, and fine enough for a narrow range such as [0.999, 0.9999].
        scale = abs(value) if self.kind == "loguniform" else high - low
        scale = min(scale or high - low, high - low)
        decimals = 12 if step else 3 - math.floor(math.log10(scale))
        return float(min(max(round(value, decimals), low), high))

    @property
    def _excludes_high(self) -> bool:
        return self.kind in ("randint", "lograndint")

    def _check(self) -> None:
        kind, values = self.kind, self.values
        if kind == "choice":
            if not values:
                raise InputError("choice: should list at least one value.")
            return
        shape = "[low, high, step]" if kind.startswith("q") else "[low, high]"
        are_numbers = all(type(value) in (int, float) and abs(value) < 1e18 for value in values)
        if len(values) != shape.count(",") + 1 or not are_numbers or values[0] >= values[1]:
            raise InputError(f"{kind}: should be {shape}, with low below high, not {values!r:.60}.")
        if kind.endswith("int") and any(value != int(value) for value in values):
            raise InputError(f"{kind}: should list whole numbers, not {values}.")
        if (kind.startswith("log") and values[0] <= 0) or (values[2:] and values[2] <= 0):
            raise InputError(f"{kind}: its {'step' if values[2:] else 'low'} should be above 0.")
