"""Apple, key, door, treasure: a small reward at hand, and a large one at the end of a detour."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray
from pydantic import PositiveInt

from envs.tasks.arrays import ArrayTask
from procgen_kit.api import Options, Rows, Tree, register_vector_env

_MAP = """
    ###########
    #K....#...#
    #.....#...#
    #.....D..T#
    #.....#...#
    #..A.S#...#
    ###########
"""
_CELLS = np.array([list(line) for line in _MAP.split()])
_GRID, _WIDTH = _CELLS.ravel(), _CELLS.shape[1]
_MOVES = np.array([-_WIDTH, 1, _WIDTH, -1])
_COLOURS = {
    "#": (70, 70, 70),
    "A": (220, 40, 40),
    "K": (240, 220, 0),
    "D": (140, 80, 20),
    "T": (0, 200, 90),
}


class TreasureOptions(Options):
    max_episode_steps: PositiveInt = 60
    """The shortest way to both rewards takes 18."""


@register_vector_env("apple_key_door_treasure", TreasureOptions)
class Treasure(ArrayTask):
    """A grid in which the apple pays 1, and the treasure, behind a locked door, pays 10."""

    frames_per_second = 5

    def __init__(self, options: TreasureOptions, seeds: Sequence[int]) -> None:
        observed = spaces.Box(0, 1, (len(_GRID) + 2,), np.float32)
        super().__init__(seeds, observed, spaces.Discrete(4), options.max_episode_steps)
        self.place = np.zeros(len(seeds), np.int64)
        self.has_apple, self.has_key = np.zeros((2, len(seeds)), bool)

    def start(self, row: int, generator: np.random.Generator) -> None:
        self.place[row] = np.argmax(_GRID == "S")
        self.has_apple[row] = self.has_key[row] = False

    def advance(self, actions: Tree, rows: Rows) -> tuple[Any, Any]:
        ahead = self.place[rows] + _MOVES[actions]
        cell = _GRID[ahead]
        is_blocked = (cell == "#") | ((cell == "D") & ~self.has_key[rows])
        self.place[rows] = np.where(is_blocked, self.place[rows], ahead)
        eats = (cell == "A") & ~self.has_apple[rows]
        self.has_apple[rows] |= eats
        self.has_key[rows] |= cell == "K"
        return eats + 10 * (cell == "T"), cell == "T"

    def observe(self, rows: Rows) -> Tree:
        here = np.arange(len(_GRID)) == self.place[rows, None]
        return np.column_stack([here, self.has_apple[rows], self.has_key[rows]]).astype(np.float32)

    def render(self, row: int) -> NDArray[np.uint8]:
        picture = np.full((len(_GRID), 3), 235, np.uint8)
        for cell in _COLOURS.keys() - (
            "A" * int(self.has_apple[row]) + "K" * int(self.has_key[row])
        ):
            picture[cell == _GRID] = _COLOURS[cell]
        picture[self.place[row]] = 40, 90, 230
        return picture.reshape(*_CELLS.shape, 3)
