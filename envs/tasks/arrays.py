"""The base of the kit's own small tasks, each of which steps all its envs as arrays."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space

from procgen_kit.api import Rows, Simulator, Step, Tree


class ArrayTask(Simulator):
    def __init__(
        self, seeds: Sequence[int], observed: Space[Any], actions: Space[Any], limit: int
    ) -> None:
        super().__init__(len(seeds), observed, actions)
        self.generators = [np.random.default_rng(seed) for seed in seeds]
        self.limit, self.time = limit, np.zeros(len(seeds), np.int64)

    @abstractmethod
    def start(self, row: int, generator: np.random.Generator) -> None: ...

    @abstractmethod
    def advance(self, actions: Tree, rows: Rows) -> tuple[Any, Any]:
        """Returns the rewards, and which episodes have truly ended."""

    @abstractmethod
    def observe(self, rows: Rows) -> Tree: ...

    def reset(self, rows: Rows) -> Tree:
        self.time[rows] = 0
        for row in rows.tolist():
            self.start(row, self.generators[row])
        return self.observe(rows)

    def simulate(self, actions: Tree, rows: Rows) -> Step:
        self.time[rows] += 1
        rewards, ended = self.advance(actions, rows)
        is_late = (self.time[rows] >= self.limit) & ~ended
        return Step(self.observe(rows), rewards.astype(np.float32), ended, is_late, {})
