"""A task that no policy without memory can do better than chance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from pydantic import Field, PositiveInt

from envs.tasks.arrays import ArrayTask
from procgen_kit.api import Options, Rows, Tree, register_vector_env


class RecallOptions(Options):
    cues: int = Field(4, ge=2, le=1000)
    """How many different ones there are."""
    delay: PositiveInt = 8
    """Steps between seeing the cue and being asked for it."""


@register_vector_env("recall", RecallOptions)
class Recall(ArrayTask):
    """Only the first observation shows a cue. Naming it at the last step pays 1."""

    def __init__(self, options: RecallOptions, seeds: Sequence[int]) -> None:
        observed = spaces.Box(0, 1, (options.cues + 1,), np.float32)
        super().__init__(seeds, observed, spaces.Discrete(options.cues), options.delay + 1)
        self.cues, self.cue = options.cues, np.zeros(len(seeds), np.int64)

    def start(self, row: int, generator: np.random.Generator) -> None:
        self.cue[row] = generator.integers(self.cues)

    def advance(self, actions: Tree, rows: Rows) -> tuple[Any, Any]:
        is_last = self.time[rows] == self.limit
        return is_last & (actions == self.cue[rows]), is_last

    def observe(self, rows: Rows) -> Tree:
        seen = np.zeros((len(rows), self.cues + 1), np.float32)
        seen[np.arange(len(rows)), self.cue[rows]] = self.time[rows] == 0
        seen[:, -1] = self.time[rows] == self.limit - 1
        return seen
