"""Procgen without the actions that do just what another one does in that game."""

import numpy as np
from gymnasium import spaces

from procgen_kit.api import Rows, Step, Tree, VectorEnv, VectorWrapper

_MOVES = tuple(range(9))  # Left, none and right, each with down, none and up.
_FIRE = 9
_KEPT = {
    **dict.fromkeys(("bossfight", "caveflyer", "dodgeball"), (*_MOVES, _FIRE)),
    **dict.fromkeys(("fruitbot", "plunder"), (1, 4, 7, _FIRE)),
    **dict.fromkeys(("leaper", "maze", "miner"), (1, 3, 4, 5, 7)),
    "ninja": tuple(range(15)),
    "starpilot": (*_MOVES, _FIRE, _FIRE + 1),
}


class ReducedActions(VectorWrapper):
    """Keeps each action that one of `games` needs."""

    def __init__(self, env: VectorEnv, *games: str) -> None:
        super().__init__(env)
        self.kept = np.unique([action for game in games for action in _KEPT.get(game, _MOVES)])
        self.action_space = spaces.Discrete(len(self.kept))

    def step(self, actions: Tree, rows: Rows) -> Step:
        return self.env.step(self.kept[actions], rows)
