"""Bit flipping (Andrychowicz et al., 2017): a reward too sparse to find without hindsight."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from pydantic import Field

from envs.tasks.arrays import ArrayTask
from procgen_kit.api import Options, Rows, Tree, register_vector_env


class BitFlipOptions(Options):
    bits: int = Field(20, ge=1, le=1000)
    """How many there are, and how many steps an episode may take."""


@register_vector_env("bit_flip", BitFlipOptions)
class BitFlip(ArrayTask):
    """Flip one bit a step. Matching the goal pays 1 and ends the episode."""

    def __init__(self, options: BitFlipOptions, seeds: Sequence[int]) -> None:
        signs = spaces.Box(-1, 1, (options.bits,), np.float32)
        observed = spaces.Dict(achieved_goal=signs, desired_goal=signs)
        super().__init__(seeds, observed, spaces.Discrete(options.bits), options.bits)
        self.state, self.goal = np.ones((2, len(seeds), options.bits), np.float32)

    def start(self, row: int, generator: np.random.Generator) -> None:
        self.state[row] = self.goal[row]
        while (self.state[row] == self.goal[row]).all():
            self.state[row], self.goal[row] = 2 * generator.integers(2, size=(2, self.limit)) - 1

    def advance(self, actions: Tree, rows: Rows) -> tuple[Any, Any]:
        self.state[rows, actions] *= -1
        matches = (self.state[rows] == self.goal[rows]).all(1)
        return matches, matches

    def observe(self, rows: Rows) -> Tree:
        return {"achieved_goal": self.state[rows], "desired_goal": self.goal[rows]}
